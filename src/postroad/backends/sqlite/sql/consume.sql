-- Claiming and settling. The state of a row is 0 (ready), 1 (leased) or 2 (parked): see schema/.

-- name: queue_times
-- For each queue: whether it exists, when a message is next due, and when a lease next ends.
SELECT q.value,
       EXISTS (SELECT 1 FROM postroad_queues WHERE name = q.value),
       (SELECT min(due) FROM postroad_messages WHERE queue = q.value AND state = 0),
       (SELECT min(due) FROM postroad_messages WHERE queue = q.value AND state = 1)
FROM json_each(?) q;

-- name: due
SELECT seq, attempt, crashes, redelivered,
       id, name, key, tid, parent_id, published_at, headers, body
FROM postroad_messages
WHERE queue = ? AND state = 0 AND due <= ?
ORDER BY due, seq
LIMIT ?;

-- name: lease
UPDATE postroad_messages SET state = 1, due = :until, lease = :lease
WHERE seq IN (SELECT value FROM json_each(:seqs));

-- name: ack_first
DELETE FROM postroad_messages WHERE seq IN (SELECT value FROM json_each(?));

-- name: extend
UPDATE postroad_messages SET due = :until
WHERE seq IN (SELECT value FROM json_each(:seqs)) AND lease = :lease
RETURNING seq;

-- name: ack
DELETE FROM postroad_messages WHERE seq IN (SELECT value FROM json_each(:seqs)) AND lease = :lease;

-- name: retry
UPDATE postroad_messages
SET state = 0, lease = NULL, due = :now + :delay,
    attempt = :attempt, crashes = 0, redelivered = 0
WHERE seq = :seq AND lease = :lease;

-- name: release
-- A message released with no delay returns to the front of the queue.
UPDATE postroad_messages
SET state = 0, lease = NULL, redelivered = 1,
    due = iif(:delay > 0, :now + :delay, min(published_at, :now))
WHERE seq = :seq AND lease = :lease;

-- name: add_dead_letter
INSERT INTO postroad_dead (queue, error, traceback, attempts, failed_at,
                           id, name, key, tid, parent_id, published_at, headers, body)
VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?);

-- name: reclaim
UPDATE postroad_messages
-- An expired lease counts as a crash of its holder.
SET state = 0, lease = NULL, redelivered = 1, crashes = crashes + 1, due = min(published_at, due)
WHERE queue IN (SELECT value FROM json_each(:queues)) AND state = 1 AND due <= :ended_by;

-- name: announce
INSERT OR REPLACE INTO postroad_consumers (id, queue, expires_at)
SELECT :id, value, :until FROM json_each(:queues);

-- name: leave
DELETE FROM postroad_consumers WHERE id = ?;
