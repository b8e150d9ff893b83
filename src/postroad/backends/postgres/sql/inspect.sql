-- name: queues
SELECT name, spec FROM postroad.queues;

-- name: events
SELECT name, spec FROM postroad.events;

-- name: stats
SELECT q.name, ready.due + parked.count, leased.count, ready.delayed,
       (SELECT count(*) FROM postroad.dead WHERE queue = q.name),
       (SELECT count(*) FROM postroad.consumers WHERE q.name = ANY (queues) AND expires_at > now),
       now - least(ready.oldest, parked.oldest)
FROM postroad.now() AS now,
     unnest($1::text[]) WITH ORDINALITY AS q (name, n),
     LATERAL (
         SELECT count(*) FILTER (WHERE due <= now) AS due,
                count(*) FILTER (WHERE due > now) AS delayed,
                -- A filed row's due is lowered by 2^32.
                min(CASE WHEN due < 0 THEN due + 2 ^ 32 WHEN due <= now THEN due END) AS oldest
         FROM postroad.messages WHERE queue = q.name AND state = 'ready'
     ) AS ready,
     LATERAL (
         SELECT count(*), min(CASE WHEN due < 0 THEN due + 2 ^ 32 ELSE due END) AS oldest
         FROM postroad.messages WHERE queue = q.name AND lane IS NOT NULL AND state = 'parked'
     ) AS parked,
     LATERAL (
         SELECT count(*) FROM postroad.messages WHERE queue = q.name AND state = 'leased'
     ) AS leased
ORDER BY q.n;

-- name: tenants
SELECT tenant, count(*) FROM postroad.messages WHERE queue = $1 AND due < 0 AND state <> 'parked'
GROUP BY tenant ORDER BY count(*) DESC, tenant LIMIT $2;

-- name: unfiled
SELECT * FROM postroad.unfiled($1, $2);

-- name: dead_end
SELECT coalesce(max(seq), 0) FROM postroad.dead;

-- name: dead_page
-- The parameters of a page are the seq to start after, the last seq, the byte limit, and filters.
SELECT seq, error, traceback, attempts, failed_at,
       id, name, key, tid, parent_id, published_at, headers, body
FROM (
    SELECT *, sum(octet_length(body)) OVER (ORDER BY seq) - octet_length(body) AS bytes_before
    FROM postroad.dead
    WHERE queue = $4 AND seq > $1 AND seq <= $2
    ORDER BY seq LIMIT 1000
) AS page
WHERE bytes_before < $3
ORDER BY seq;

-- name: dead_lookup
-- Each id is looked up on its own, so that outdated statistics cannot lead to a scan of the queue.
SELECT seq, error, traceback, attempts, failed_at,
       id, name, key, tid, parent_id, published_at, headers, body
FROM (
    SELECT *, sum(octet_length(body)) OVER (ORDER BY seq) - octet_length(body) AS bytes_before
    FROM postroad.dead
    WHERE seq = ANY (ARRAY(
        SELECT seq FROM unnest($5::text[]) AS wanted, LATERAL (
            SELECT seq, queue FROM postroad.dead WHERE id COLLATE "C" = wanted OFFSET 0
        ) AS by_id
        WHERE queue = $4 AND seq > $1 AND seq <= $2
        UNION (
            -- As a range, the key stays in the sort order, which only its own index can give.
            SELECT seq FROM postroad.dead
            WHERE (key COLLATE "C", queue, seq) > ($6::text, $4, $1)
              AND (key COLLATE "C", queue, seq) <= ($6::text, $4, $2) AND key IS NOT NULL
              AND $6::text IS NOT NULL
            ORDER BY key COLLATE "C", queue, seq LIMIT 1000
        )
        ORDER BY seq LIMIT 1000
    ))
) AS page
WHERE bytes_before < $3
ORDER BY seq;

-- name: log_end
SELECT coalesce(max(seq), 0) FROM postroad.log;

-- name: log_page
-- Paging by seq finds every event that had committed when the read began. An event that commits
-- later is delivered to the subscription in the usual way.
SELECT seq, id, name, key, tid, parent_id, published_at, headers, body
FROM (
    SELECT *, sum(octet_length(body)) OVER (ORDER BY seq) - octet_length(body) AS bytes_before
    FROM postroad.log
    WHERE seq > $1 AND seq <= $2 AND name = ANY ($4)
      AND published_at >= $5 AND published_at < $6 AND expires_at > postroad.now()
    ORDER BY seq LIMIT 1000
) AS page
WHERE bytes_before < $3
ORDER BY seq;

-- name: messages_end
SELECT coalesce(max(seq), 0) FROM postroad.messages;

-- name: peek_by_seq
-- The filters are the queue, the ids (NULL without a lookup), the key, the lane and the state.
-- Claims park rows only when they reach them, so only the order of seq keeps a key's order.
SELECT seq, due, attempt, id, name, key, tid, parent_id, published_at, headers, body
FROM (
    SELECT *, sum(octet_length(body)) OVER (ORDER BY seq) - octet_length(body) AS bytes_before
    FROM postroad.messages
    WHERE queue = $4 AND seq > $1 AND seq <= $2
      AND ($5::text[] IS NULL OR id = ANY ($5) OR key = $6) AND ($7::text IS NULL OR lane = $7)
      AND CASE $8::text WHEN 'running' THEN state = 'leased'
          ELSE state = 'ready' AND due <= date_part('epoch', now())
               OR state = 'parked' AND lane IS NOT NULL END
    ORDER BY seq LIMIT 1000
) AS page
WHERE bytes_before < $3
ORDER BY seq;

-- name: peek_delayed
-- The filters are the queue, the ids, the key, and the due time of the row to start after.
SELECT seq, due, attempt, id, name, key, tid, parent_id, published_at, headers, body
FROM (
    SELECT *, sum(octet_length(body)) OVER (ORDER BY due, seq) - octet_length(body) AS bytes_before
    FROM postroad.messages
    WHERE queue = $4 AND state = 'ready' AND seq <= $2
      AND (due, seq) > (greatest($7::float8, date_part('epoch', now())), $1)
      AND ($5::text[] IS NULL OR id = ANY ($5) OR key = $6)
    ORDER BY due, seq LIMIT 1000
) AS page
WHERE bytes_before < $3
ORDER BY due, seq;
