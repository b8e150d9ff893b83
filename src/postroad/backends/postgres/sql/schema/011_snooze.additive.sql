-- The outcome 'again' may name the next attempt, because a snooze does not use one up. The rest of
-- the function is as in step 3.
CREATE OR REPLACE FUNCTION postroad.settle(of_queue text, outcomes jsonb)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    outcome record;
    moment float8 := postroad.now();
BEGIN
    FOR outcome IN
        SELECT * FROM jsonb_to_recordset(outcomes) AS given (
            kind text, lease bigint, until_lease bigint, seqs bigint[], delay float8,
            error text, traceback text, attempts integer, next_attempt integer, messages jsonb)
    LOOP
        CASE outcome.kind
        WHEN 'ack' THEN
            PERFORM postroad.delete_messages(of_queue, outcome.seqs, outcome.lease);
        WHEN 'again' THEN
            UPDATE postroad.messages
            SET state = 'ready', lease = NULL, due = moment + outcome.delay,
                attempt = coalesce(outcome.next_attempt, attempt + 1),
                crashes = 0, redelivered = false
            WHERE seq = ANY (outcome.seqs) AND lease = outcome.lease;
        WHEN 'release' THEN
            -- A message released with no delay returns to the front of the queue.
            UPDATE postroad.messages
            SET state = 'ready', lease = NULL, redelivered = true,
                due = CASE WHEN outcome.delay > 0 THEN moment + outcome.delay
                           ELSE least(published_at, moment) END
            WHERE seq = ANY (outcome.seqs) AND lease = outcome.lease;
        WHEN 'dead' THEN
            INSERT INTO postroad.dead (queue, error, traceback, attempts,
                id, name, key, tid, parent_id, published_at, headers, body)
            SELECT queue, outcome.error, outcome.traceback, outcome.attempts,
                   id, name, key, tid, parent_id, published_at, headers, body
            FROM postroad.messages
            WHERE seq = ANY (outcome.seqs) AND lease = outcome.lease FOR UPDATE;
            PERFORM postroad.delete_messages(of_queue, outcome.seqs, outcome.lease);
        WHEN 'dead_after_ack' THEN
            INSERT INTO postroad.dead (queue, error, traceback, attempts,
                id, name, key, tid, parent_id, published_at, headers, body)
            SELECT of_queue, outcome.error, outcome.traceback, outcome.attempts,
                   id, name, key, tid, parent_id, published_at, headers, body
            FROM postroad.unpack(outcome.messages);
        WHEN 'unanswered' THEN
            -- The consumer never got the reply to these claims, so release them at once.
            UPDATE postroad.messages
            SET state = 'ready', lease = NULL, due = least(published_at, moment)
            WHERE queue = of_queue AND state = 'leased'
              AND lease BETWEEN outcome.lease AND outcome.until_lease;
        END CASE;
    END LOOP;
END $$;
