-- name: find_queue
SELECT spec, copied FROM postroad_queues WHERE name = ?;

-- name: add_queue
INSERT INTO postroad_queues (name, spec, ordered) VALUES (?, ?, ?) ON CONFLICT DO NOTHING;

-- name: save_queue
INSERT OR REPLACE INTO postroad_queues (name, spec, ordered, copied) VALUES (?, ?, ?, ?);

-- name: change_order
UPDATE postroad_queues SET ordered = :ordered WHERE name = :queue AND ordered <> :ordered;

-- name: add_lanes
UPDATE postroad_messages SET lane = key WHERE queue = ? AND state = 0 AND lane IS NULL;

-- name: park_backlog
UPDATE postroad_messages AS m SET state = 2
WHERE queue = ? AND state = 0 AND EXISTS (
    SELECT 1 FROM postroad_messages WHERE queue = m.queue AND lane = m.lane AND seq < m.seq
);

-- name: save_event
INSERT INTO postroad_events (name, spec) VALUES (?, ?)
ON CONFLICT (name) DO UPDATE SET spec = excluded.spec WHERE spec <> excluded.spec;

-- name: subscribe
INSERT INTO postroad_subscriptions (event, queue) VALUES (?, ?) ON CONFLICT DO NOTHING;

-- name: enqueue
INSERT INTO postroad_messages
    (queue, lane, due, tenant, id, name, key, tid, parent_id, published_at, headers, body)
VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?);

-- name: enqueue_if_declared
INSERT INTO postroad_messages
    (queue, lane, due, tenant, id, name, key, tid, parent_id, published_at, headers, body)
SELECT ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ? FROM postroad_queues WHERE name = ?;

-- name: append_to_log
INSERT INTO postroad_log (expires_at, id, name, key, tid, parent_id, published_at, headers, body)
VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?);

-- name: log_end
SELECT coalesce(max(seq), 0) FROM postroad_log;

-- name: fan_out
-- Copies the events that were just logged into every queue that subscribes to them.
INSERT INTO postroad_messages
    (queue, lane, due, id, name, key, tid, parent_id, published_at, headers, body)
SELECT q.name, iif(q.ordered, l.key, NULL), :now,
       l.id, l.name, l.key, l.tid, l.parent_id, l.published_at, l.headers, l.body
FROM postroad_log l
CROSS JOIN postroad_subscriptions s ON s.event = l.name
CROSS JOIN postroad_queues q ON q.name = s.queue
WHERE l.seq > (SELECT max(seq) FROM postroad_log) - :count
ORDER BY l.seq;

-- name: log_window
-- The last seq of the next batch of the log, or NULL if no rows are left.
SELECT max(seq) FROM (SELECT seq FROM postroad_log WHERE seq > ? ORDER BY seq LIMIT 2000);

-- name: copy_log
INSERT INTO postroad_messages
    (queue, lane, due, id, name, key, tid, parent_id, published_at, headers, body)
SELECT :queue, iif(:ordered, key, NULL), :now,
       id, name, key, tid, parent_id, published_at, headers, body
FROM postroad_log
WHERE seq > :after AND seq <= :until AND published_at >= :start AND +expires_at > :now
  AND name IN (SELECT value FROM json_each(:events))
ORDER BY seq;

-- name: expire_log
DELETE FROM postroad_log
WHERE seq IN (SELECT seq FROM postroad_log WHERE expires_at <= ? LIMIT 2000);

-- name: expire_consumers
DELETE FROM postroad_consumers WHERE expires_at <= ?;
