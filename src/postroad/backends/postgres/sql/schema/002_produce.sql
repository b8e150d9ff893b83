-- Turns a JSON array of messages into rows. Each message is an array itself:
-- [delay, id, name, key, tid, parent_id, published_at, headers, body].
CREATE FUNCTION postroad.unpack(messages jsonb)
RETURNS TABLE (n bigint, delay float8, id text, name text, key text, tid text, parent_id text,
               published_at float8, headers text, body bytea)
LANGUAGE sql IMMUTABLE AS $$
    SELECT n, (m -> 0)::float8, m ->> 1, m ->> 2, m ->> 3, m ->> 4, m ->> 5, (m -> 6)::float8,
           m ->> 7, decode(m ->> 8, 'base64')
    FROM jsonb_array_elements(messages) WITH ORDINALITY AS given (m, n)
$$;

-- Stores runs of messages, each run for one destination. Returns the queues that got messages. This
-- may be part of a user's long transaction, at any isolation level. So it only inserts, and it
-- reads nothing that other senders write.
CREATE FUNCTION postroad.send(runs jsonb) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    run record;
    sent_at float8 := postroad.now();
    reached text[] := '{}';
BEGIN
    FOR run IN
        SELECT * FROM jsonb_to_recordset(runs) AS given (
            queue text, ordered boolean, event text, retention float8, spec text, messages jsonb)
    LOOP
        IF run.queue IS NOT NULL THEN
            IF NOT EXISTS (SELECT FROM postroad.queues WHERE name = run.queue) THEN
                INSERT INTO postroad.mentions (is_event, name, spec)
                VALUES (false, run.queue, run.spec);
            END IF;
            INSERT INTO postroad.messages
                (queue, lane, due, id, name, key, tid, parent_id, published_at, headers, body)
            SELECT run.queue, CASE WHEN run.ordered THEN key END, sent_at + delay,
                   id, name, key, tid, parent_id, published_at, headers, body
            FROM postroad.unpack(run.messages) ORDER BY n;
            reached := reached || run.queue;
        ELSE
            IF NOT EXISTS (SELECT FROM postroad.events WHERE name = run.event AND spec = run.spec)
            THEN
                INSERT INTO postroad.mentions (is_event, name, spec)
                VALUES (true, run.event, run.spec);
            END IF;
            -- This is one statement, so the generation that it records matches the subscriptions
            -- that it copies the events to.
            WITH logged AS (
                INSERT INTO postroad.log
                    (expires_at, id, name, key, tid, parent_id, published_at, headers, body)
                SELECT sent_at + run.retention,
                       id, name, key, tid, parent_id, published_at, headers, body
                FROM postroad.unpack(run.messages) ORDER BY n
                RETURNING *
            ), subscribers AS (
                SELECT q.name, q.ordered
                FROM postroad.subscriptions s JOIN postroad.queues q ON q.name = s.queue
                WHERE s.event = run.event
            ), fanned_out AS (
                INSERT INTO postroad.messages (queue, lane, due, log_seq,
                    id, name, key, tid, parent_id, published_at, headers, body)
                SELECT q.name, CASE WHEN q.ordered THEN l.key END, sent_at, l.seq,
                       l.id, l.name, l.key, l.tid, l.parent_id, l.published_at, l.headers, l.body
                FROM logged l, subscribers q ORDER BY l.seq
            ), noted AS (
                INSERT INTO postroad.fan_outs (generation, log_seqs)
                SELECT coalesce(max(generation), 0), ARRAY(SELECT seq FROM logged)
                FROM postroad.subscriptions
            )
            SELECT reached || ARRAY(SELECT name FROM subscribers) INTO reached;
        END IF;
    END LOOP;
    RETURN to_json(reached);
END $$;

-- Like postroad.send, but takes text, so that any driver can call it in the user's transaction.
CREATE FUNCTION postroad.store(batch text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM postroad.send(batch::jsonb);
END $$;

-- Notifies workers that these queues have new messages. NOTIFY holds a server-wide lock during its
-- commit, so it gets a transaction of its own and never delays the commit of a message.
CREATE FUNCTION postroad.ring(queues jsonb) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM set_config('lock_timeout', '20ms', true), set_config('synchronous_commit', 'off', true);
    PERFORM pg_notify('postroad', queue) FROM jsonb_array_elements_text(queues) AS queue;
END $$;

-- Moves the rows of postroad.mentions into the catalog. The latest spec of an event wins.
CREATE FUNCTION postroad.absorb_mentions(jsonb DEFAULT NULL) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM postroad.mentions) THEN
        RETURN;
    END IF;
    PERFORM postroad.lock_catalog();
    WITH mentioned AS (
        DELETE FROM postroad.mentions RETURNING *
    ), new_queues AS (
        INSERT INTO postroad.queues (name, spec, ordered)
        SELECT DISTINCT ON (name) name, spec, (spec::jsonb -> 'ordered')::boolean
        FROM mentioned WHERE NOT is_event ORDER BY name, seq
        ON CONFLICT DO NOTHING
    )
    INSERT INTO postroad.events (name, spec)
    SELECT DISTINCT ON (name) name, spec FROM mentioned WHERE is_event ORDER BY name, seq DESC
    ON CONFLICT (name) DO UPDATE SET spec = excluded.spec;
END $$;

-- Finishes the fan-outs whose generation is less than `below`, and deletes their records. Their
-- events are copied to the subscriptions that the publisher could not see.
CREATE FUNCTION postroad.complete_fan_outs(below bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM postroad.lock_catalog();
    WITH committed AS (
        DELETE FROM postroad.fan_outs WHERE generation < below RETURNING *
    ), owed AS MATERIALIZED (
        SELECT s.event, q.name AS queue, q.ordered, c.log_seqs
        FROM committed c
        JOIN postroad.subscriptions s ON s.generation > c.generation
        JOIN postroad.queues q ON q.name = s.queue
    )
    INSERT INTO postroad.messages
        (queue, lane, due, log_seq, id, name, key, tid, parent_id, published_at, headers, body)
    SELECT o.queue, CASE WHEN o.ordered THEN l.key END, (SELECT postroad.now()), l.seq,
           l.id, l.name, l.key, l.tid, l.parent_id, l.published_at, l.headers, l.body
    -- OFFSET keeps the planner from starting with the log, which it may believe to be empty.
    FROM owed o, LATERAL (SELECT * FROM postroad.log WHERE seq = ANY (o.log_seqs) OFFSET 0) AS l
    WHERE l.name = o.event
    ORDER BY l.seq;
END $$;

CREATE FUNCTION postroad.complete_all_fan_outs() RETURNS void LANGUAGE sql
AS $$ SELECT postroad.complete_fan_outs(9223372036854775807) $$;

-- Saves queues, and returns the names of those that must copy past events from the log. If a
-- queue's stored spec is no longer the one given as `known`, it saves nothing and returns null.
CREATE FUNCTION postroad.declare_queues(declared jsonb) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    given record;
    event record;
BEGIN
    PERFORM postroad.lock_catalog();
    PERFORM postroad.absorb_mentions();
    IF EXISTS (
        SELECT FROM jsonb_to_recordset(declared) AS d (name text, known text)
        WHERE d.known IS DISTINCT FROM (SELECT spec FROM postroad.queues q WHERE q.name = d.name)
    ) THEN
        RETURN 'null';
    END IF;
    -- For a new subscription, events committed up to here are past events. Any that commit later
    -- are live events, which it receives whatever its start.
    PERFORM postroad.complete_all_fan_outs();
    FOR given IN
        SELECT * FROM jsonb_to_recordset(declared)
            AS d (name text, spec text, ordered boolean, replays boolean, events jsonb)
    LOOP
        INSERT INTO postroad.queues AS q (name, spec, ordered, copied, copy_until)
        VALUES (given.name, given.spec, given.ordered, CASE WHEN given.replays THEN 0 END,
                CASE WHEN given.replays THEN (SELECT max(seq) FROM postroad.log) END)
        ON CONFLICT (name) DO UPDATE SET spec = excluded.spec, ordered = excluded.ordered
        WHERE q.spec <> excluded.spec;
        FOR event IN SELECT key AS name, value AS spec FROM jsonb_each_text(given.events) LOOP
            INSERT INTO postroad.events AS e (name, spec) VALUES (event.name, event.spec)
            ON CONFLICT (name) DO UPDATE SET spec = excluded.spec WHERE e.spec <> excluded.spec;
            INSERT INTO postroad.subscriptions (event, queue) VALUES (event.name, given.name)
            ON CONFLICT DO NOTHING;
        END LOOP;
    END LOOP;
    RETURN to_json(ARRAY(
        SELECT q.name FROM jsonb_to_recordset(declared) AS d (name text)
        JOIN postroad.queues q ON q.name = d.name WHERE q.copied IS NOT NULL));
END $$;

-- Copies the next batch of the log into a new subscription. Returns whether there is more.
CREATE FUNCTION postroad.copy_history(request jsonb) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    target postroad.queues;
    reached bigint;
BEGIN
    SELECT * INTO target FROM postroad.queues WHERE name = request ->> 'queue' FOR UPDATE;
    IF target.copied IS NULL THEN
        RETURN false;
    END IF;
    SELECT max(seq) INTO reached FROM (
        SELECT seq, sum(size) OVER (ORDER BY seq) - size AS bytes_before FROM (
            SELECT seq, octet_length(body) AS size FROM postroad.log
            WHERE seq > target.copied AND seq <= target.copy_until ORDER BY seq LIMIT 2000
        ) AS stretch
    ) AS measured WHERE bytes_before < 16 * 2 ^ 20;
    INSERT INTO postroad.messages
        (queue, lane, due, log_seq, id, name, key, tid, parent_id, published_at, headers, body)
    SELECT target.name, CASE WHEN target.ordered THEN key END, target.created_at, seq,
           id, name, key, tid, parent_id, published_at, headers, body
    FROM postroad.log
    WHERE seq > target.copied AND seq <= reached AND expires_at > postroad.now()
      AND published_at >= (SELECT (target.spec::jsonb -> 'start')::float8)
      AND name = ANY (ARRAY(SELECT event FROM postroad.subscriptions WHERE queue = target.name))
    ORDER BY seq;
    UPDATE postroad.queues SET copied = reached WHERE name = target.name;
    RETURN reached IS NOT NULL;
END $$;

-- Prunes a batch of expired consumers and log entries. Returns whether there is more to do.
CREATE FUNCTION postroad.tidy(jsonb) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    moment float8 := postroad.now();
BEGIN
    PERFORM postroad.absorb_mentions();
    PERFORM postroad.complete_all_fan_outs();
    DELETE FROM postroad.consumers WHERE id = ANY (ARRAY(
        SELECT id FROM postroad.consumers WHERE expires_at <= moment FOR UPDATE SKIP LOCKED));
    -- Keep the entries that an unfinished fan-out may still have to copy to a subscription.
    DELETE FROM postroad.log
    WHERE seq = ANY (ARRAY(
              SELECT seq FROM postroad.log WHERE expires_at <= moment
              ORDER BY expires_at LIMIT 2000))
      AND seq <> ALL (ARRAY(SELECT unnest(log_seqs) FROM postroad.fan_outs));
    RETURN FOUND;
END $$;
