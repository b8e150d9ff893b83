-- name: marks
SELECT postroad.now(), coalesce(json_object_agg(name, value), '{}')::text
FROM postroad.marks WHERE kind = $1 AND expires_at > postroad.now();

-- name: identity
-- Two connections get the same value only if they use the same database on the same running server.
SELECT extract(epoch FROM pg_postmaster_start_time())::text || ' ' || current_database();

-- name: record
SELECT postroad.record(?);

-- name: store
SELECT postroad.store(?);

-- name: add_to_outbox
SELECT postroad.add_to_outbox(?);

-- name: read_outbox
SELECT seq, content FROM (
    SELECT seq, content, sum(octet_length(content)) OVER (ORDER BY seq) - octet_length(content) AS at
    FROM (
        SELECT * FROM postroad.outbox
        WHERE backend = $1 AND seq NOT IN (SELECT json_array_elements_text($2::text::json)::bigint)
        ORDER BY seq LIMIT 1000
    ) AS page
) AS measured
WHERE at < $3 ORDER BY seq;

-- name: has_outbox_entries
SELECT seq FROM postroad.outbox
WHERE backend = $1 AND seq NOT IN (SELECT json_array_elements_text($2::text::json)::bigint)
ORDER BY seq LIMIT 1;

-- name: count_outbox
SELECT count(*), min(seq) FROM postroad.outbox WHERE backend = $1;

-- name: find_history
-- Without MATERIALIZED, the planner might scan every page, newest first, to find a rare label.
WITH found AS MATERIALIZED (
    SELECT seq FROM postroad.history
    WHERE buckets && ARRAY[hashtext($1::text) & 262143, -1] AND labels @> ARRAY[$1::text]
      AND expires_at > postroad.now()
)
SELECT content FROM postroad.history
WHERE seq = ANY (ARRAY(SELECT seq FROM found ORDER BY seq DESC LIMIT $2))
ORDER BY seq DESC;
