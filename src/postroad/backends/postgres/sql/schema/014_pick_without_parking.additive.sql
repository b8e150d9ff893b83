-- Like postroad.pick, but a row that is not the head of its lane stays ready instead of being
-- parked. Every claim has to read such rows again, so this stops once it has skipped 50 more rows
-- than it has picked. The caller holds lock_lanes. See backends/postgres/parking.py.
CREATE FUNCTION postroad.pick_without_parking(of_queue text, most integer, most_bytes bigint)
RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    moment float8 := postroad.now();
    candidate record;
    picked bigint[] := '{}';
    blocked integer := 0;
BEGIN
    FOR candidate IN
        SELECT *, lane IS NULL OR c.seq = (SELECT seq FROM postroad.head_of(of_queue, c.lane))
               AS may_run
        FROM (
            SELECT seq, lane, octet_length(body) AS size FROM postroad.messages
            WHERE queue = of_queue AND state = 'ready' AND due <= moment
              -- The events of an unfinished fan-out may belong before these messages.
              AND (SELECT min(generation) FROM postroad.fan_outs)
                  < (SELECT max(generation) FROM postroad.subscriptions WHERE queue = of_queue)
                  IS NOT TRUE
            ORDER BY due, seq LIMIT most FOR UPDATE SKIP LOCKED
        ) AS c
    LOOP
        EXIT WHEN most_bytes <= 0 OR blocked >= cardinality(picked) + 50;
        IF candidate.may_run THEN
            picked := array_append(picked, candidate.seq);
            most_bytes := most_bytes - candidate.size;
        ELSE
            blocked := blocked + 1;
        END IF;
    END LOOP;
    RETURN picked;
END $$;

CREATE INDEX messages_parked ON postroad.messages (queue) WHERE state = 'parked';

-- This does not look up each lane's new head if the queue has no parked row. That cannot change
-- meanwhile, because parking needs lock_lanes. The rest of the function is as in step 3.
CREATE OR REPLACE FUNCTION postroad.delete_messages(
    of_queue text, seqs bigint[], under_lease bigint)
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
    IF lanes IS NOT NULL
       AND EXISTS (SELECT FROM postroad.messages WHERE queue = of_queue AND state = 'parked')
    THEN
        UPDATE postroad.messages SET state = 'ready' WHERE seq = ANY (ARRAY(
            SELECT head.seq FROM unnest(lanes) AS lane, postroad.head_of(of_queue, lane) AS head
            WHERE head.state = 'parked'));
    END IF;
    RETURN deleted;
END $$;
