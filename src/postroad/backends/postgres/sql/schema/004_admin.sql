-- Deletes dead letters. Returns how many were still there.
CREATE FUNCTION postroad.discard(request jsonb) RETURNS bigint LANGUAGE sql AS $$
    WITH gone AS (
        DELETE FROM postroad.dead
        WHERE seq = ANY (ARRAY(SELECT jsonb_array_elements(request -> 'seqs')::bigint))
        RETURNING seq
    )
    SELECT count(*) FROM gone
$$;

-- Moves dead letters to the end of their queue. Returns how many were still there.
CREATE FUNCTION postroad.redrive(request jsonb) RETURNS bigint LANGUAGE sql AS $$
    WITH gone AS (
        DELETE FROM postroad.dead
        WHERE seq = ANY (ARRAY(SELECT jsonb_array_elements(request -> 'seqs')::bigint))
        RETURNING *
    ), revived AS (
        INSERT INTO postroad.messages
            (queue, lane, due, id, name, key, tid, parent_id, published_at, headers, body)
        SELECT queue, CASE WHEN (request -> 'ordered')::boolean THEN key END,
               (SELECT postroad.now()), id, name, key, tid, parent_id, published_at, headers, body
        FROM gone ORDER BY seq
    )
    SELECT count(*) FROM gone
$$;

-- Deletes a batch of waiting messages whose seq is at most `end`. Returns how many.
CREATE FUNCTION postroad.purge(request jsonb) RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    of_queue text := request ->> 'queue';
    last bigint := request -> 'end';
    seqs bigint[];
BEGIN
    PERFORM postroad.lock_lanes(of_queue);
    -- Parked messages go first. Otherwise each call would delete only the head of a lane. The "+ 0"
    -- keeps the planner from using the primary key, which covers every queue.
    seqs := ARRAY(
        SELECT seq FROM postroad.messages
        WHERE queue = of_queue AND lane IS NOT NULL AND state = 'parked' AND seq + 0 <= last
        LIMIT 5000);
    IF seqs = '{}' THEN
        seqs := ARRAY(
            SELECT seq FROM postroad.messages
            WHERE queue = of_queue AND state = 'ready' AND seq + 0 <= last
            LIMIT 5000 FOR UPDATE);
    END IF;
    RETURN postroad.delete_messages(of_queue, seqs, NULL);
END $$;

CREATE FUNCTION postroad.remove(request jsonb) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    of_queue text := request ->> 'queue';
BEGIN
    PERFORM postroad.lock_catalog();
    PERFORM postroad.absorb_mentions();
    PERFORM postroad.lock_lanes(of_queue);
    DELETE FROM postroad.queues WHERE name = of_queue;
    DELETE FROM postroad.subscriptions WHERE queue = of_queue;
    DELETE FROM postroad.messages WHERE seq = ANY (ARRAY(
        SELECT seq FROM postroad.messages WHERE queue = of_queue AND state = 'ready'
        UNION ALL
        SELECT seq FROM postroad.messages WHERE queue = of_queue AND state = 'leased'
        UNION ALL
        SELECT seq FROM postroad.messages WHERE queue = of_queue AND lane IS NOT NULL));
    DELETE FROM postroad.dead WHERE queue = of_queue;
END $$;
