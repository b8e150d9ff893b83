-- name: read
SELECT version, r.value FROM json_each(:names) AS wanted
LEFT JOIN postroad_records AS r ON name = wanted.value AND coalesce(expires_at > :now, true)
ORDER BY wanted.key;

-- name: versions
SELECT name, version FROM postroad_records WHERE name IN (SELECT value FROM json_each(?));

-- name: conflicts
SELECT expected.key, version, r.value FROM json_each(:expected) AS expected
LEFT JOIN postroad_records AS r ON name = expected.key AND coalesce(expires_at > :now, true)
WHERE version IS NOT expected.value;

-- name: save
-- The records' values are joined in :values, and each row says where its own lies.
INSERT INTO postroad_records (name, version, app, queue, expires_at, due, value)
SELECT key, json_extract(value, '$[0]'), json_extract(value, '$[1]'), json_extract(value, '$[2]'),
       :now + json_extract(value, '$[3]'), json_extract(value, '$[4]'),
       substr(:values, json_extract(value, '$[5]'), json_extract(value, '$[6]'))
FROM json_each(:rows) WHERE true
ON CONFLICT (name) DO UPDATE
SET version = excluded.version, app = excluded.app, queue = excluded.queue,
    expires_at = excluded.expires_at, due = excluded.due, value = excluded.value;

-- name: delete
DELETE FROM postroad_records WHERE name IN (SELECT value FROM json_each(:names));

-- name: due
SELECT name FROM postroad_records WHERE app = :app AND due <= :now ORDER BY due LIMIT :limit;

-- name: next_due
SELECT min(due) FROM postroad_records WHERE app = :app AND due > :now;

-- name: names
SELECT name FROM postroad_records
WHERE queue = ? AND name > ? AND expires_at IS NULL ORDER BY name LIMIT ?;
