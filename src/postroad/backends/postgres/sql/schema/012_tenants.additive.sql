-- A row with a negative due is filed under its tenant: see backends/shared/turns.py.
ALTER TABLE postroad.messages ADD COLUMN tenant text COLLATE "C";
-- Such a row is never leased. Its queries say "not parked" instead of "ready", so that they can use
-- no other index than this one.
CREATE INDEX messages_filed ON postroad.messages (queue, tenant, due, seq)
WHERE due < 0 AND state <> 'parked';

-- The next claim on a queue starts with the first tenant whose name is not below this one.
CREATE TABLE postroad.turns (
    queue       text COLLATE "C" PRIMARY KEY,
    next_tenant text COLLATE "C" NOT NULL
);

CREATE FUNCTION postroad.next_unfiled(of_queue text) RETURNS float8 LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT due FROM postroad.messages WHERE queue = of_queue AND state = 'ready' AND due >= 0
            ORDER BY due LIMIT 1);
END $$;

-- A page of the rows that have become ready, for a consumer to find out their tenants.
CREATE FUNCTION postroad.unfiled(of_queue text, most_bytes bigint)
RETURNS TABLE (seq bigint, id text, name text, key text, tid text, parent_id text,
               published_at float8, headers text, body bytea)
LANGUAGE sql SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
    SELECT seq, id, name, key, tid, parent_id, published_at, headers, body FROM (
        SELECT *, sum(octet_length(body)) OVER (ORDER BY due, seq) - octet_length(body) AS before
        FROM postroad.messages
        WHERE queue = of_queue AND state = 'ready' AND due >= 0 AND due <= (SELECT postroad.now())
        ORDER BY due, seq LIMIT 1000
    ) AS page WHERE before < most_bytes
$$;

-- Files each row of `seqs` under the name at the same place in `tenants`. A row that another worker
-- has filed, claimed or delayed since it was read is left as it is.
CREATE FUNCTION postroad.file_messages(filings jsonb) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    seqs bigint[] := ARRAY(SELECT jsonb_array_elements(filings -> 'seqs')::bigint);
    tenants text[] := ARRAY(SELECT jsonb_array_elements_text(filings -> 'tenants'));
    moment float8 := postroad.now();
BEGIN
    -- "lease IS NULL" and "+ 0" keep the planner from using another index than the one on seq.
    WITH locked AS MATERIALIZED (
        SELECT m.seq, given.tenant FROM unnest(seqs, tenants) AS given (seq, tenant), LATERAL (
            SELECT seq FROM postroad.messages
            WHERE seq = given.seq AND lease IS NULL AND due + 0 BETWEEN 0 AND moment
            FOR UPDATE SKIP LOCKED) AS m
    )
    UPDATE postroad.messages m SET tenant = locked.tenant, due = due - 2 ^ 32
    FROM locked WHERE m.seq = locked.seq AND m.seq = ANY (seqs);
END $$;

-- The tenants with filed rows, from `first` to before `stop`. It takes one index search for each.
CREATE FUNCTION postroad.tenants_between(
    of_queue text, first text, stop text, skip jsonb, most integer)
RETURNS SETOF text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    WITH RECURSIVE found (name) AS (
        SELECT (SELECT tenant FROM postroad.messages
                WHERE queue = of_queue AND due < 0 AND state <> 'parked' AND tenant >= first
                ORDER BY tenant LIMIT 1)
        UNION ALL
        SELECT (SELECT tenant FROM postroad.messages
                WHERE queue = of_queue AND due < 0 AND state <> 'parked' AND tenant > found.name
                ORDER BY tenant LIMIT 1)
        FROM found WHERE name IS NOT NULL AND (stop IS NULL OR name < stop)
    )
    SELECT name FROM found
    WHERE name IS NOT NULL AND (stop IS NULL OR name < stop)
      AND name NOT IN (SELECT jsonb_array_elements_text(skip))
    LIMIT most;
END $$;

-- Like postroad.pick, but returns the first row of each tenant in turn, then the second, and so on.
CREATE FUNCTION postroad.pick_in_turn(of_queue text, most integer, most_bytes bigint, turns jsonb)
RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    first text := coalesce((SELECT next_tenant FROM postroad.turns WHERE queue = of_queue), '');
    tenants text[] := ARRAY(
        SELECT postroad.tenants_between(of_queue, first, NULL, turns -> 'skip', most));
    share integer;
    reach integer;
    picked bigint[];
    blocked bigint[];
BEGIN
    tenants := tenants || ARRAY(SELECT postroad.tenants_between(
        of_queue, '', first, turns -> 'skip', most - cardinality(tenants)));
    IF tenants = '{}' THEN
        RETURN '{}';
    END IF;
    share := least(ceil(most::float8 / cardinality(tenants)), (turns ->> 'per_tenant')::integer);
    reach := share;
    LOOP
        WITH judged AS MATERIALIZED (
            SELECT c.*, t.place,
                   lane IS NULL OR c.seq = (SELECT seq FROM postroad.head_of(of_queue, c.lane))
                   AS may_run
            FROM unnest(tenants) WITH ORDINALITY AS t (name, place), LATERAL (
                SELECT seq, due, lane, octet_length(body) AS size FROM postroad.messages
                WHERE queue = of_queue AND due < 0 AND state <> 'parked' AND tenant = t.name
                ORDER BY due, seq LIMIT reach FOR UPDATE SKIP LOCKED) AS c
            -- The events of an unfinished fan-out may belong before these messages.
            WHERE (SELECT min(generation) FROM postroad.fan_outs)
                  < (SELECT max(generation) FROM postroad.subscriptions WHERE queue = of_queue)
                  IS NOT TRUE
        ), ranked AS (
            SELECT *, row_number() OVER (PARTITION BY place ORDER BY due, seq) AS round
            FROM judged WHERE may_run
        ), runnable AS (
            SELECT seq, round, place,
                   sum(size) OVER (ORDER BY round, place ROWS UNBOUNDED PRECEDING) - size AS before
            FROM ranked WHERE round <= share ORDER BY round, place LIMIT most
        )
        SELECT ARRAY(SELECT seq FROM runnable WHERE before < most_bytes ORDER BY round, place),
               ARRAY(SELECT seq FROM judged WHERE NOT may_run)
        INTO picked, blocked;
        EXIT WHEN blocked = '{}';
        UPDATE postroad.messages SET state = 'parked' WHERE seq = ANY (blocked);
        -- Bound the work of one call. A long run of one key is parked over several calls.
        EXIT WHEN cardinality(picked) = most OR reach * cardinality(tenants) >= 1000;
        reach := reach * 4;
    END LOOP;
    -- Names are printable, so no name lies between one and the same with a space added.
    INSERT INTO postroad.turns (queue, next_tenant)
    SELECT of_queue, tenant || ' ' FROM postroad.messages WHERE seq = picked[cardinality(picked)]
    ON CONFLICT (queue) DO UPDATE SET next_tenant = excluded.next_tenant;
    RETURN picked;
END $$;

-- A run of tasks may have `tenants`, with the name to file each message under. The rest of the
-- function is as in step 2.
CREATE OR REPLACE FUNCTION postroad.send(runs jsonb) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    run record;
    sent_at float8 := postroad.now();
    reached text[] := '{}';
BEGIN
    FOR run IN
        SELECT * FROM jsonb_to_recordset(runs) AS given (
            queue text, ordered boolean, event text, retention float8, spec text, messages jsonb,
            tenants jsonb)
    LOOP
        IF run.queue IS NOT NULL THEN
            IF NOT EXISTS (SELECT FROM postroad.queues WHERE name = run.queue) THEN
                INSERT INTO postroad.mentions (is_event, name, spec)
                VALUES (false, run.queue, run.spec);
            END IF;
            INSERT INTO postroad.messages (queue, lane, due, tenant,
                id, name, key, tid, parent_id, published_at, headers, body)
            SELECT run.queue, CASE WHEN run.ordered THEN key END,
                   sent_at + CASE WHEN tenant IS NULL THEN delay ELSE -(2 ^ 32) END, tenant,
                   id, name, key, tid, parent_id, published_at, headers, body
            FROM (SELECT *, run.tenants ->> (n - 1)::integer AS tenant
                  FROM postroad.unpack(run.messages)) AS given
            ORDER BY n;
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

-- A source may have `turns`, with the rows to file, the tenants to skip, and the most rows to claim
-- for each tenant. With a cursor, `after`, the claim starts behind that row (step 15). It then
-- skips postroad.survey, which reads from the front, and so takes over no expired lease. With
-- `may_park` false, the claim parks nothing (step 14). The rest of the function is as in step 3.
CREATE OR REPLACE FUNCTION postroad.exchange(request jsonb, OUT answer json, OUT bodies bytea)
LANGUAGE plpgsql AS $$
DECLARE
    sources jsonb := request -> 'sources';
    moment float8 := postroad.now();
    newest bigint := (SELECT max(generation) FROM postroad.subscriptions);
    -- After a server restart, the holders of expired leases get a grace period to renew them.
    may_reclaim boolean := (request -> 'may_reclaim')::boolean
        AND moment > date_part('epoch', pg_postmaster_start_time()) + (request -> 'grace')::float8;
    missing text;
    source record;
    with_lanes boolean;
    seqs bigint[];
    taken record;
    claims json[] := '{}';
    in_turn bigint[] := '{}';
    reached jsonb := '{}';
    room bigint := 128 * 2 ^ 20;
BEGIN
    bodies := '';
    IF (SELECT min(generation) FROM postroad.fan_outs) < newest THEN
        PERFORM postroad.complete_fan_outs(newest);
    END IF;
    -- A queue that is copying the log has been removed and declared again, so it counts as missing.
    SELECT s.queue INTO missing FROM jsonb_to_recordset(sources) AS s (queue text)
    WHERE (SELECT copied IS NULL FROM postroad.queues WHERE name = s.queue) IS NOT TRUE;

    FOR source IN
        SELECT s.*, may_reclaim AND s.after IS NULL AND next_lease_end <= moment AS has_lapsed
        FROM jsonb_to_recordset(sources) AS s (
                 queue text, lease float8, ack_first boolean, count integer, bytes bigint,
                 outcomes jsonb, turns jsonb, after jsonb, may_park boolean),
             postroad.survey(s.queue)
        WHERE s.outcomes <> '[]' OR s.after IS NOT NULL OR s.count > 0 AND next_due <= moment
           OR may_reclaim AND next_lease_end <= moment OR s.turns -> 'seqs' <> '[]'
        ORDER BY s.queue COLLATE "C"
    LOOP
        -- Check the rows as well as the spec, because senders and workers from different deploys
        -- may disagree on whether the queue is ordered.
        with_lanes := EXISTS (SELECT FROM postroad.queues WHERE name = source.queue AND ordered)
            OR EXISTS (SELECT FROM postroad.messages
                       WHERE queue = source.queue AND lane IS NOT NULL);
        -- With this lock, claims also take their turns one after another.
        IF with_lanes OR source.turns IS NOT NULL THEN
            PERFORM postroad.lock_lanes(source.queue);
        END IF;
        PERFORM postroad.settle(source.queue, source.outcomes);
        IF source.has_lapsed THEN
            PERFORM postroad.reclaim(source.queue, moment);
        END IF;
        IF source.turns -> 'seqs' <> '[]' THEN
            PERFORM postroad.file_messages(source.turns);
        END IF;
        CONTINUE WHEN source.count = 0 OR room <= 0 OR missing IS NOT NULL;
        IF source.after IS NOT NULL AND NOT with_lanes THEN
            seqs := postroad.pick_after(
                source.queue, source.count, least(source.bytes, room), source.after);
        ELSIF source.turns IS NULL AND with_lanes AND source.may_park IS FALSE THEN
            seqs := postroad.pick_without_parking(
                source.queue, source.count, least(source.bytes, room));
        ELSIF source.turns IS NULL THEN
            seqs := postroad.pick(source.queue, source.count, least(source.bytes, room), with_lanes);
        ELSE
            seqs := postroad.pick_in_turn(
                source.queue, source.count, least(source.bytes, room), source.turns);
            in_turn := in_turn || seqs;
        END IF;
        CONTINUE WHEN seqs = '{}';
        IF cardinality(seqs) = source.count AND source.turns IS NULL AND NOT with_lanes THEN
            SELECT reached || jsonb_build_object(queue, jsonb_build_array(due, seq)) INTO reached
            FROM postroad.messages WHERE seq = seqs[source.count];
        END IF;
        taken := postroad.lease(seqs, (request -> 'lease')::bigint, postroad.now() + source.lease);
        IF source.ack_first THEN
            PERFORM postroad.delete_messages(source.queue, seqs, NULL);
        END IF;
        claims := claims || taken.claim;
        bodies := bodies || taken.bodies;
        room := room - octet_length(taken.bodies);
    END LOOP;

    IF request ->> 'present_for' IS NOT NULL THEN
        INSERT INTO postroad.consumers (id, queues, expires_at)
        SELECT (request -> 'consumer')::bigint, array_agg(queue),
               moment + (request -> 'present_for')::float8
        FROM jsonb_to_recordset(sources) AS s (queue text)
        ON CONFLICT (id) DO UPDATE SET expires_at = excluded.expires_at;
    END IF;
    answer := json_build_object('claims', claims, 'missing', missing, 'in_turn', in_turn,
        'reached', reached, 'next_due_in', (
            SELECT min(CASE WHEN s.turns IS NULL THEN next_due
                            WHEN EXISTS (SELECT FROM postroad.tenants_between(
                                s.queue, '', NULL, s.turns -> 'skip', 1)) THEN moment
                            ELSE postroad.next_unfiled(s.queue) END) - postroad.now()
            FROM jsonb_to_recordset(sources) AS s (queue text, count integer, turns jsonb),
                 postroad.survey(s.queue)
            WHERE s.count > 0 AND cardinality(claims) = 0),
        'unfiled', ARRAY(
            SELECT s.queue FROM jsonb_to_recordset(sources) AS s (queue text, turns jsonb)
            WHERE s.turns IS NOT NULL AND postroad.next_unfiled(s.queue) <= postroad.now()));
END $$;
