-- name: read
-- The rows are the records that exist, each with its index. If none does, one row gives the time.
WITH clock AS MATERIALIZED (SELECT postroad.now() AS now)
SELECT now, found.* FROM clock LEFT JOIN LATERAL (
    SELECT at - 1, version, convert_to(value, 'UTF8')
    FROM json_array_elements_text($1::text::json) WITH ORDINALITY AS wanted (name, at),
    LATERAL (SELECT version, value FROM postroad.records
             WHERE name = wanted.name AND coalesce(expires_at > now, true) LIMIT 1) AS r
) AS found ON true;

-- name: versions
SELECT wanted, (SELECT version FROM postroad.records WHERE name = wanted)
FROM json_array_elements_text($1::text::json) AS wanted;

-- name: names
SELECT name FROM postroad.records
WHERE queue = $1 AND name > $2 AND expires_at IS NULL ORDER BY name LIMIT $3;

-- name: write_in_session
SELECT postroad.write_records_waiting(?);
