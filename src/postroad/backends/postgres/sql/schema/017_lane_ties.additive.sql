-- An event that commits while a subscription copies the log can be stored twice, with one log_seq.
-- The row's own seq breaks that tie. Otherwise the head would change with each update of either
-- row, and both would end up parked.
DROP INDEX postroad.messages_lane;
CREATE INDEX messages_lane
ON postroad.messages (queue, lane, started DESC, coalesce(log_seq, seq), seq)
WHERE lane IS NOT NULL;

CREATE OR REPLACE FUNCTION postroad.head_of(of_queue text, of_lane text)
RETURNS TABLE (seq bigint, state postroad.state) LANGUAGE sql STABLE AS $$
    SELECT seq, state FROM postroad.messages WHERE queue = of_queue AND lane = of_lane
    ORDER BY started DESC, coalesce(log_seq, seq), seq LIMIT 1
$$;

-- Free the lanes that such a tie has already blocked.
UPDATE postroad.messages SET state = 'ready' WHERE seq = ANY (ARRAY(
    SELECT head.seq
    FROM (SELECT DISTINCT queue, lane FROM postroad.messages WHERE state = 'parked') AS waiting,
         postroad.head_of(waiting.queue, waiting.lane) AS head
    WHERE head.state = 'parked'));
