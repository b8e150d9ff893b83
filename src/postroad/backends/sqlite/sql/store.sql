-- name: find_done
SELECT name FROM postroad_done
WHERE name IN (SELECT value FROM json_each(:names)) AND +expires_at > :now;

-- name: lock
INSERT INTO postroad_locks (name, owner, expires_at)
SELECT key, :owner, :now + value FROM json_each(:leases) WHERE true
ON CONFLICT (name) DO UPDATE SET owner = excluded.owner, expires_at = excluded.expires_at
WHERE owner = excluded.owner OR expires_at <= :ended_by
RETURNING name;

-- name: unlock
DELETE FROM postroad_locks WHERE name IN (SELECT key FROM json_each(:names)) AND owner = :owner;

-- name: record_all
INSERT INTO postroad_done (name, expires_at)
SELECT key, :now + value FROM json_each(:names) WHERE value IS NOT NULL
ON CONFLICT (name) DO UPDATE SET token = NULL, expires_at = excluded.expires_at
WHERE expires_at <= :now;

-- name: read_rate
SELECT next_at FROM postroad_rates WHERE name = ?;

-- name: save_rate
INSERT OR REPLACE INTO postroad_rates (name, next_at) VALUES (?, ?);

-- name: marks
SELECT name, value FROM postroad_marks WHERE kind = ? AND coalesce(expires_at > ?, true);

-- name: mark
INSERT OR REPLACE INTO postroad_marks (kind, name, value, expires_at) VALUES (?, ?, ?, ?);

-- name: unmark
DELETE FROM postroad_marks WHERE kind = ? AND name = ?;

-- name: expire_done
DELETE FROM postroad_done
WHERE name IN (SELECT name FROM postroad_done WHERE expires_at <= :now LIMIT 2000);

-- name: expire_locks
-- Wait an hour, because a live holder may be blocked by someone's long transaction.
DELETE FROM postroad_locks WHERE expires_at <= :now - 3600;

-- name: expire_marks
DELETE FROM postroad_marks WHERE expires_at <= :now;

-- name: expire_records
DELETE FROM postroad_records
WHERE rowid IN (SELECT rowid FROM postroad_records WHERE expires_at <= :now LIMIT 2000);

-- name: take_write_lock
DELETE FROM postroad_version WHERE false;

-- name: record
INSERT INTO postroad_done (name, token, expires_at) VALUES (:name, :token, :now + :keep)
ON CONFLICT (name) DO UPDATE SET token = excluded.token, expires_at = excluded.expires_at
WHERE expires_at <= :now OR token = excluded.token
RETURNING 1;

-- name: add_subscription_queue
INSERT INTO postroad_queues (name, spec, ordered, copied) VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING;

-- name: subscribe_unless_copying
-- A subscription that is still copying the log will find the event there.
INSERT INTO postroad_subscriptions (event, queue)
SELECT ?, name FROM postroad_queues WHERE name = ? AND copied IS NULL
ON CONFLICT DO NOTHING;

-- name: add_to_outbox
INSERT INTO postroad_outbox (backend, content) VALUES (?, ?);

-- name: read_outbox
SELECT seq, content FROM postroad_outbox
WHERE backend = ? AND seq NOT IN (SELECT value FROM json_each(?)) ORDER BY seq LIMIT 1000;

-- name: delete_from_outbox
DELETE FROM postroad_outbox WHERE seq IN (SELECT value FROM json_each(?));

-- name: has_outbox_entries
SELECT 1 FROM postroad_outbox
WHERE backend = ? AND seq NOT IN (SELECT value FROM json_each(?)) LIMIT 1;

-- name: count_outbox
SELECT count(*), min(seq) FROM postroad_outbox WHERE backend = ?;

-- name: add_history
INSERT INTO postroad_history (expires_at, labels, content) VALUES (?, ?, ?);

-- name: label_history
INSERT INTO postroad_history_labels (label, page) SELECT value, ? FROM json_each(?);

-- name: find_history
SELECT content FROM postroad_history_labels JOIN postroad_history ON seq = page
WHERE label = ? AND +expires_at > ?
ORDER BY page DESC LIMIT ?;

-- name: expire_history
DELETE FROM postroad_history
WHERE seq IN (SELECT seq FROM postroad_history WHERE expires_at <= ? LIMIT 10)
RETURNING seq, labels;

-- name: unlabel_history
DELETE FROM postroad_history_labels WHERE page = ? AND label IN (SELECT value FROM json_each(?));
