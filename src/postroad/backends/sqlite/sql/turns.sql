-- Filing messages under their tenants, and taking turns: see backends/shared/turns.py.

-- name: next_unfiled
SELECT min(due) FROM postroad_messages WHERE queue = ? AND state = 0 AND due >= 0;

-- name: unfiled
SELECT seq, id, name, key, tid, parent_id, published_at, headers, body
FROM postroad_messages
WHERE queue = ? AND state = 0 AND due >= 0 AND due <= ?
ORDER BY due, seq
LIMIT 1000;

-- name: file
UPDATE postroad_messages SET tenant = :tenant, due = due - :offset
WHERE seq IN (SELECT value FROM json_each(:seqs));

-- name: next_tenant
SELECT next_tenant FROM postroad_turns WHERE queue = ?;

-- name: end_turn
-- Names are printable, so no name lies between one and the same with a space added.
INSERT OR REPLACE INTO postroad_turns (queue, next_tenant) VALUES (?, ? || ' ');

-- name: tenants
-- The tenants with filed rows, from :first to before :end. It takes one index search for each.
WITH RECURSIVE found (name) AS (
    SELECT min(tenant) FROM postroad_messages INDEXED BY postroad_messages_filed
    WHERE queue = :queue AND state = 0 AND due < 0 AND tenant >= :first
    UNION ALL
    SELECT (SELECT min(tenant) FROM postroad_messages INDEXED BY postroad_messages_filed
            WHERE queue = :queue AND state = 0 AND due < 0 AND tenant > found.name)
    FROM found WHERE name IS NOT NULL AND (:end IS NULL OR name < :end)
)
SELECT json_group_array(name) FROM (
    SELECT name FROM found
    WHERE name IS NOT NULL AND (:end IS NULL OR name < :end)
      AND name NOT IN (SELECT value FROM json_each(:skip))
    LIMIT :limit
);

-- name: first_of_each
-- For each tenant, a JSON array with the seqs of its first rows.
SELECT json_group_array(json((
    SELECT json_group_array(seq) FROM (
        SELECT seq FROM postroad_messages INDEXED BY postroad_messages_filed
        WHERE queue = :queue AND state = 0 AND due < 0 AND tenant = t.value
        ORDER BY due, seq
        LIMIT :share
    )
)))
FROM json_each(:tenants) t;

-- name: rows
SELECT seq, attempt, crashes, redelivered,
       m.id, name, m.key, tid, parent_id, published_at, headers, body
FROM json_each(?) wanted CROSS JOIN postroad_messages m ON m.seq = wanted.value;
