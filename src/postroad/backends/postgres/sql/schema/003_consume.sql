-- The head of a lane is its first message. Key order rests on one rule: the head is never parked,
-- and only the head can be claimed. Senders insert ready rows, which cannot break that rule.
-- Whoever claims, parks or deletes a row of a lane holds lock_lanes. Whoever deletes one also makes
-- the new head ready before committing.
CREATE FUNCTION postroad.head_of(of_queue text, of_lane text)
RETURNS TABLE (seq bigint, state postroad.state) LANGUAGE sql STABLE AS $$
    SELECT seq, state FROM postroad.messages WHERE queue = of_queue AND lane = of_lane
    ORDER BY started DESC, coalesce(log_seq, seq) LIMIT 1
$$;

-- Deletes messages and returns how many. Given a lease token, it deletes only those that have it.
CREATE FUNCTION postroad.delete_messages(of_queue text, seqs bigint[], under_lease bigint)
RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    deleted integer;
    lanes text[];
BEGIN
    WITH gone AS (
        DELETE FROM postroad.messages
        WHERE seq = ANY (seqs) AND (under_lease IS NULL OR lease = under_lease)
        RETURNING lane
    )
    SELECT count(*), array_agg(DISTINCT lane) FILTER (WHERE lane IS NOT NULL)
    INTO deleted, lanes FROM gone;
    IF lanes IS NOT NULL THEN
        UPDATE postroad.messages SET state = 'ready' WHERE seq = ANY (ARRAY(
            SELECT head.seq FROM unnest(lanes) AS lane, postroad.head_of(of_queue, lane) AS head
            WHERE head.state = 'parked'));
    END IF;
    RETURN deleted;
END $$;

-- When a queue's next message is due, and when its next lease ends.
CREATE FUNCTION postroad.survey(of_queue text)
RETURNS TABLE (next_due float8, next_lease_end float8) LANGUAGE sql STABLE AS $$
    SELECT (SELECT due FROM postroad.messages WHERE queue = of_queue AND state = 'ready'
            ORDER BY due LIMIT 1),
           (SELECT due FROM postroad.messages WHERE queue = of_queue AND state = 'leased'
            ORDER BY due LIMIT 1)
$$;

-- Applies a worker's outcomes. Each one counts only if its rows still have its lease token.
CREATE FUNCTION postroad.settle(of_queue text, outcomes jsonb) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    outcome record;
    moment float8 := postroad.now();
BEGIN
    FOR outcome IN
        SELECT * FROM jsonb_to_recordset(outcomes) AS given (
            kind text, lease bigint, until_lease bigint, seqs bigint[], delay float8,
            error text, traceback text, attempts integer, messages jsonb)
    LOOP
        CASE outcome.kind
        WHEN 'ack' THEN
            PERFORM postroad.delete_messages(of_queue, outcome.seqs, outcome.lease);
        WHEN 'again' THEN
            UPDATE postroad.messages
            SET state = 'ready', lease = NULL, due = moment + outcome.delay,
                attempt = attempt + 1, crashes = 0, redelivered = false
            WHERE seq = ANY (outcome.seqs) AND lease = outcome.lease;
        WHEN 'release' THEN
            -- A message released with no delay returns to the front of the queue.
            UPDATE postroad.messages
            SET state = 'ready', lease = NULL, redelivered = true,
                due = CASE WHEN outcome.delay > 0 THEN moment + outcome.delay
                           ELSE least(published_at, moment) END
            WHERE seq = ANY (outcome.seqs) AND lease = outcome.lease;
        WHEN 'dead' THEN
            INSERT INTO postroad.dead (queue, error, traceback, attempts,
                id, name, key, tid, parent_id, published_at, headers, body)
            SELECT queue, outcome.error, outcome.traceback, outcome.attempts,
                   id, name, key, tid, parent_id, published_at, headers, body
            FROM postroad.messages
            WHERE seq = ANY (outcome.seqs) AND lease = outcome.lease FOR UPDATE;
            PERFORM postroad.delete_messages(of_queue, outcome.seqs, outcome.lease);
        WHEN 'dead_after_ack' THEN
            INSERT INTO postroad.dead (queue, error, traceback, attempts,
                id, name, key, tid, parent_id, published_at, headers, body)
            SELECT of_queue, outcome.error, outcome.traceback, outcome.attempts,
                   id, name, key, tid, parent_id, published_at, headers, body
            FROM postroad.unpack(outcome.messages);
        WHEN 'unanswered' THEN
            -- The consumer never got the reply to these claims, so release them at once.
            UPDATE postroad.messages
            SET state = 'ready', lease = NULL, due = least(published_at, moment)
            WHERE queue = of_queue AND state = 'leased'
              AND lease BETWEEN outcome.lease AND outcome.until_lease;
        END CASE;
    END LOOP;
END $$;

-- Makes messages with an expired lease ready again. Each counts as a crash of its holder.
CREATE FUNCTION postroad.reclaim(of_queue text, moment float8) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE postroad.messages
    SET state = 'ready', lease = NULL, redelivered = true, crashes = crashes + 1,
        due = least(published_at, due)
    WHERE seq = ANY (ARRAY(
        SELECT seq FROM postroad.messages
        WHERE queue = of_queue AND state = 'leased' AND due <= moment FOR UPDATE SKIP LOCKED));
END $$;

-- Locks and returns the next messages that may run. A message that it finds on the way, but that is
-- not the head of its lane, is parked so that later claims need not read it again.
CREATE FUNCTION postroad.pick(of_queue text, most integer, most_bytes bigint, with_lanes boolean)
RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    moment float8 := postroad.now();
    reach integer := most;
    picked bigint[];
    blocked bigint[];
BEGIN
    LOOP
        WITH candidates AS MATERIALIZED (
            SELECT seq, due, lane, octet_length(body) AS size FROM postroad.messages
            WHERE queue = of_queue AND state = 'ready' AND due <= moment
              AND (with_lanes OR lane IS NULL)
              -- Claim nothing while a fan-out to this queue is unfinished, because its events may
              -- belong before these messages.
              AND (SELECT min(generation) FROM postroad.fan_outs)
                  < (SELECT max(generation) FROM postroad.subscriptions WHERE queue = of_queue)
                  IS NOT TRUE
            ORDER BY due, seq LIMIT reach FOR UPDATE SKIP LOCKED
        ), judged AS MATERIALIZED (
            SELECT *, lane IS NULL OR c.seq = (SELECT seq FROM postroad.head_of(of_queue, c.lane))
                   AS may_run
            FROM candidates c
        ), runnable AS (
            SELECT seq, sum(size) OVER (ORDER BY due, seq ROWS UNBOUNDED PRECEDING) - size AS before
            FROM judged WHERE may_run ORDER BY due, seq LIMIT most
        )
        SELECT ARRAY(SELECT seq FROM runnable WHERE before < most_bytes),
               ARRAY(SELECT seq FROM judged WHERE NOT may_run)
        INTO picked, blocked;
        EXIT WHEN blocked = '{}';
        UPDATE postroad.messages SET state = 'parked' WHERE seq = ANY (blocked);
        -- Bound the work of one call. A long run of one key is parked over several calls.
        EXIT WHEN cardinality(picked) = most OR reach >= 2000;
        reach := least(reach * 8, 2000);
    END LOOP;
    RETURN picked;
END $$;

-- Leases messages. Returns them as a JSON array for each column, and their bodies concatenated.
-- Writing a JSON row for each message, with its body in base64, would double the cost of a claim.
CREATE FUNCTION postroad.lease(seqs bigint[], token bigint, until float8,
                               OUT claim json, OUT bodies bytea)
LANGUAGE plpgsql AS $$
BEGIN
    WITH leased AS (
        UPDATE postroad.messages SET state = 'leased', started = true, lease = token, due = until
        WHERE seq = ANY (seqs)
        RETURNING *
    )
    SELECT json_build_array(
               min(queue), array_agg(seq), array_agg(attempt), array_agg(crashes),
               array_agg(redelivered), array_agg(id), array_agg(name), array_agg(key),
               array_agg(tid), array_agg(parent_id), array_agg(published_at), array_agg(headers),
               array_agg(octet_length(body))),
           string_agg(body, '')
    INTO claim, bodies FROM leased;
END $$;

-- A worker's one round trip. For all its queues, this settles outcomes, reclaims expired leases and
-- claims new messages. It also records that the consumer is alive, if the request asks for that.
CREATE FUNCTION postroad.exchange(request jsonb, OUT answer json, OUT bodies bytea)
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
        SELECT s.*, may_reclaim AND next_lease_end <= moment AS has_lapsed
        FROM jsonb_to_recordset(sources) AS s (
                 queue text, lease float8, ack_first boolean, count integer, bytes bigint,
                 outcomes jsonb),
             postroad.survey(s.queue)
        WHERE s.outcomes <> '[]' OR s.count > 0 AND next_due <= moment
           OR may_reclaim AND next_lease_end <= moment
        ORDER BY s.queue COLLATE "C"
    LOOP
        -- Check the rows as well as the spec, because senders and workers from different deploys
        -- may disagree on whether the queue is ordered.
        with_lanes := EXISTS (SELECT FROM postroad.queues WHERE name = source.queue AND ordered)
            OR EXISTS (SELECT FROM postroad.messages
                       WHERE queue = source.queue AND lane IS NOT NULL);
        IF with_lanes THEN
            PERFORM postroad.lock_lanes(source.queue);
        END IF;
        PERFORM postroad.settle(source.queue, source.outcomes);
        IF source.has_lapsed THEN
            PERFORM postroad.reclaim(source.queue, moment);
        END IF;
        CONTINUE WHEN source.count = 0 OR room <= 0 OR missing IS NOT NULL;
        seqs := postroad.pick(source.queue, source.count, least(source.bytes, room), with_lanes);
        CONTINUE WHEN seqs = '{}';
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
    answer := json_build_object('claims', claims, 'missing', missing, 'next_due_in', (
        SELECT min(next_due) - postroad.now()
        FROM jsonb_to_recordset(sources) AS s (queue text, count integer), postroad.survey(s.queue)
        WHERE s.count > 0 AND cardinality(claims) = 0));
END $$;

-- Renews leases. Returns the [seq, lease] of each message that the consumer no longer holds.
CREATE FUNCTION postroad.extend(claims jsonb) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    claim record;
    lost json[] := '{}';
BEGIN
    FOR claim IN
        SELECT * FROM jsonb_to_recordset(claims)
            AS given (lease bigint, seqs bigint[], seconds float8)
    LOOP
        WITH kept AS (
            UPDATE postroad.messages SET due = postroad.now() + claim.seconds
            WHERE seq = ANY (claim.seqs) AND lease = claim.lease
            RETURNING seq
        )
        SELECT lost || ARRAY(
            SELECT json_build_array(seq, claim.lease)
            FROM (SELECT unnest(claim.seqs) AS seq EXCEPT SELECT seq FROM kept) AS gone)
        INTO lost;
    END LOOP;
    RETURN to_json(lost);
END $$;

CREATE FUNCTION postroad.is_drained(request jsonb) RETURNS boolean LANGUAGE sql AS $$
    SELECT NOT EXISTS (
        SELECT FROM jsonb_array_elements_text(request -> 'queues') AS queue, postroad.survey(queue)
        WHERE next_lease_end IS NOT NULL
           OR next_due <= postroad.now() + (request -> 'horizon')::float8
    ) AND (SELECT min(generation) FROM postroad.fan_outs)
          < (SELECT max(generation) FROM postroad.subscriptions) IS NOT TRUE
$$;

CREATE FUNCTION postroad.leave(consumer jsonb) RETURNS void LANGUAGE sql
AS $$ DELETE FROM postroad.consumers WHERE id = consumer::bigint $$;
