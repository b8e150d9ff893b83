-- Like postroad.pick for a queue without lanes, but starts after the row with this [due, seq].
-- See backends/postgres/cursor.py.
CREATE FUNCTION postroad.pick_after(of_queue text, most integer, most_bytes bigint, after jsonb)
RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    moment float8 := postroad.now();
    after_due float8 := after ->> 0;
    after_seq bigint := after ->> 1;
BEGIN
    RETURN ARRAY(
        WITH candidates AS MATERIALIZED (
            SELECT seq, due, octet_length(body) AS size FROM postroad.messages
            WHERE queue = of_queue AND state = 'ready' AND lane IS NULL
              AND (due, seq) > (after_due, after_seq) AND due <= moment
            ORDER BY due, seq LIMIT most FOR UPDATE SKIP LOCKED
        )
        SELECT seq FROM (
            SELECT seq, sum(size) OVER (ORDER BY due, seq ROWS UNBOUNDED PRECEDING) - size AS before
            FROM candidates
        ) AS sized WHERE before < most_bytes);
END $$;
