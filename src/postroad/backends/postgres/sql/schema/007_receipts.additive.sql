-- Like postroad.send, but also stores a receipt among the dedup records. With it, a sender that got
-- no answer can find out whether its messages were stored.
CREATE FUNCTION postroad.send_with_receipt(request jsonb) RETURNS json LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO postroad.done (name, expires_at)
    VALUES (request ->> 'receipt', postroad.now() + (request -> 'keep')::float8);
    RETURN postroad.send(request -> 'runs');
END $$;

-- Returns whether the send with this receipt was stored, and waits for it if it is still running.
-- If it was not stored, this inserts a row with the receipt's name, so that the send fails if it
-- arrives late. This function writes in either case, so its commit waits until synchronous standbys
-- have the send too.
CREATE FUNCTION postroad.check_receipt(request jsonb) RETURNS boolean LANGUAGE sql AS $$
    INSERT INTO postroad.done (name, token, expires_at)
    VALUES (request ->> 'receipt', 'void', postroad.now() + (request -> 'keep')::float8)
    ON CONFLICT (name) DO UPDATE SET expires_at = excluded.expires_at
    RETURNING token IS NULL
$$;

-- Replaces postroad.run, so that a send is not confirmed before a synchronous standby has it.
CREATE OR REPLACE PROCEDURE postroad.run(
    operation text, request jsonb, INOUT answer text, INOUT bodies bytea)
LANGUAGE plpgsql AS $$
BEGIN
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        COMMIT;
        SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
    END IF;
    IF current_setting('synchronous_commit') = 'off' THEN
        SET LOCAL synchronous_commit = on;
    END IF;
    PERFORM set_config('lock_timeout', '5s', true),
            -- A warning is the only sign that a commit has stopped waiting for a standby.
            set_config('client_min_messages', 'warning', true),
            set_config('extra_float_digits', '3', true),
            -- A queue can grow from empty to millions of rows between two runs of ANALYZE, so allow
            -- only plans that use an index.
            set_config('enable_seqscan', 'off', true),
            set_config('enable_bitmapscan', 'off', true),
            set_config('enable_hashjoin', 'off', true),
            set_config('enable_mergejoin', 'off', true),
            set_config('plan_cache_mode', 'force_generic_plan', true),
            set_config('jit', 'off', true);
    EXECUTE format('SELECT * FROM postroad.%I($1)', operation) INTO answer, bodies USING request;
    -- Only the first release uses the operation 'send', and it does not look for that warning. So
    -- its commit is left until the statement has ended, when statement_timeout cannot cut the wait
    -- for the standby short.
    IF operation <> 'send' THEN
        COMMIT;
    END IF;
END $$;
