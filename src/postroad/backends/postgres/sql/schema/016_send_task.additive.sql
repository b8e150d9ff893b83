-- Stores one task's message with a receipt, and commits as durably as postroad.run does. It does a
-- third less work than send_with_receipt. It stores nothing if the queue is not in the catalog.
CREATE PROCEDURE postroad.send_task(request jsonb, INOUT is_stored boolean)
LANGUAGE plpgsql AS $$
DECLARE
    m jsonb := request -> 'message';
    of_tenant text := request ->> 'tenant';
    sent_at float8 := postroad.now();
BEGIN
    IF current_setting('synchronous_commit') = 'off' THEN
        SET LOCAL synchronous_commit = on;
    END IF;
    SET LOCAL client_min_messages = warning;
    INSERT INTO postroad.messages
        (queue, lane, due, tenant, id, name, key, tid, parent_id, published_at, headers, body)
    SELECT name, request ->> 'lane',
           sent_at + CASE WHEN of_tenant IS NULL THEN (m -> 0)::float8 ELSE -(2 ^ 32) END, of_tenant,
           m ->> 1, m ->> 2, m ->> 3, m ->> 4, m ->> 5, (m -> 6)::float8, m ->> 7,
           decode(m ->> 8, 'base64')
    FROM postroad.queues WHERE name = request ->> 'queue';
    is_stored := FOUND;
    IF is_stored THEN
        INSERT INTO postroad.done (name, expires_at)
        VALUES (request ->> 'receipt', sent_at + (request -> 'keep')::float8);
        IF (request -> 'notifies')::boolean THEN
            COMMIT;
            PERFORM postroad.ring(jsonb_build_array(request -> 'queue'));
        END IF;
    END IF;
END $$;
