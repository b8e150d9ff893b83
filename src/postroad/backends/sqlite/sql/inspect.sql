-- The state of a message is 0 (ready), 1 (leased) or 2 (parked): see schema/.
-- A "+" before a column keeps the planner from using that column's index.

-- name: queues
SELECT spec FROM postroad_queues;

-- name: events
SELECT spec FROM postroad_events;

-- name: stats
-- For each queue: its name, ready, unacked, delayed, dead, consumers, and the oldest one's age.
SELECT q.value,
       (SELECT count(*) FROM postroad_messages WHERE queue = q.value AND state = 0 AND due <= :now)
     + (SELECT count(*) FROM postroad_messages WHERE queue = q.value AND state = 2),
       (SELECT count(*) FROM postroad_messages WHERE queue = q.value AND state = 1),
       (SELECT count(*) FROM postroad_messages WHERE queue = q.value AND state = 0 AND due > :now),
       (SELECT count(*) FROM postroad_dead WHERE queue = q.value),
       (SELECT count(*) FROM postroad_consumers WHERE queue = q.value AND expires_at > :now),
       -- A filed row's due is lowered by 2^32.
       (SELECT :now - min(iif(due < 0, due + (1 << 32), due)) FROM (
            SELECT min(due) AS due FROM postroad_messages WHERE queue = q.value AND state = 0
            UNION ALL
            SELECT min(due) FROM postroad_messages WHERE queue = q.value AND state = 2
        ) WHERE due <= :now)
FROM json_each(:queues) q;

-- name: peek_by_due
-- A page starts after the row with :due and :after. Without a lookup, :ids is NULL.
SELECT seq, due, attempt, id, name, key, tid, parent_id, published_at, headers, body
FROM postroad_messages
WHERE queue = :queue AND state = :state AND due >= :due AND due <= :until AND +due > :since
  AND (due > :due OR seq > :after) AND +seq <= :end
  AND (:ids IS NULL OR key = :key OR id IN (SELECT value FROM json_each(:ids)))
ORDER BY due, seq
LIMIT 1000;

-- name: peek_leased
-- These are paged by seq, because each renewal of a lease changes its row's due.
SELECT seq, due, attempt, id, name, key, tid, parent_id, published_at, headers, body
FROM postroad_messages
WHERE seq IN (
    SELECT seq FROM postroad_messages INDEXED BY postroad_messages_due
    WHERE queue = :queue AND state = :state AND seq > :after AND seq <= :end
      AND (:ids IS NULL OR key = :key OR id IN (SELECT value FROM json_each(:ids)))
    ORDER BY seq
    LIMIT 1000
)
ORDER BY seq;

-- name: peek_lane
SELECT seq, due, attempt, id, name, key, tid, parent_id, published_at, headers, body
FROM postroad_messages INDEXED BY postroad_messages_lane
WHERE queue = :queue AND lane = :key AND seq > :after AND seq <= :end
  AND state = :state AND due > :since AND due <= :until
ORDER BY seq
LIMIT 1000;

-- name: tenants
SELECT tenant, count(*) FROM postroad_messages INDEXED BY postroad_messages_filed
WHERE queue = ? AND state = 0 AND due < 0
GROUP BY tenant
ORDER BY count(*) DESC, tenant
LIMIT ?;

-- name: dead_end
SELECT coalesce(max(seq), 0) FROM postroad_dead;

-- name: dead_page
SELECT seq, error, traceback, attempts, failed_at,
       id, name, key, tid, parent_id, published_at, headers, body
FROM postroad_dead
WHERE queue = :queue AND seq > :after AND seq <= :end
ORDER BY seq
LIMIT 1000;

-- name: dead_lookup
SELECT seq, error, traceback, attempts, failed_at,
       id, name, key, tid, parent_id, published_at, headers, body
FROM postroad_dead
WHERE seq IN (
    SELECT seq FROM postroad_dead INDEXED BY postroad_dead_id
    WHERE queue = :queue AND id IN (SELECT value FROM json_each(:ids))
      AND seq > :after AND seq <= :end
    UNION
    SELECT seq FROM postroad_dead INDEXED BY postroad_dead_key
    WHERE queue = :queue AND key = :key AND seq > :after AND seq <= :end
    ORDER BY seq
    LIMIT 1000
)
ORDER BY seq;

-- name: redrive
INSERT INTO postroad_messages
    (queue, lane, due, id, name, key, tid, parent_id, published_at, headers, body)
SELECT queue, iif(:ordered, key, NULL), :now,
       id, name, key, tid, parent_id, published_at, headers, body
FROM postroad_dead
WHERE seq IN (SELECT value FROM json_each(:seqs))
ORDER BY seq;

-- name: discard
DELETE FROM postroad_dead WHERE seq IN (SELECT value FROM json_each(?));

-- name: log_end
SELECT coalesce(max(seq), 0) FROM postroad_log;

-- name: log_page
SELECT seq, id, name, key, tid, parent_id, published_at, headers, body
FROM postroad_log
WHERE seq > :after AND seq <= :end AND name IN (SELECT value FROM json_each(:events))
  AND published_at >= :since AND published_at < :until AND +expires_at > :now
ORDER BY seq
LIMIT 1000;

-- name: messages_end
SELECT coalesce(max(seq), 0) FROM postroad_messages;

-- name: purge
DELETE FROM postroad_messages
WHERE seq IN (
    SELECT seq FROM postroad_messages
    WHERE queue = :queue AND state = :state AND +seq <= :end
    LIMIT 5000
);

-- name: remove_messages
DELETE FROM postroad_messages WHERE queue = ?;

-- name: remove_dead
DELETE FROM postroad_dead WHERE queue = ?;

-- name: remove_subscriptions
DELETE FROM postroad_subscriptions WHERE queue = ?;

-- name: remove_turns
DELETE FROM postroad_turns WHERE queue = ?;

-- name: remove_queue
DELETE FROM postroad_queues WHERE name = ?;
