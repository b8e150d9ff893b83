-- Times are seconds since the epoch, by the server's clock.
CREATE FUNCTION postroad.now() RETURNS float8 LANGUAGE sql
AS $$ SELECT date_part('epoch', clock_timestamp()) $$;

-- Messages and log entries share one sequence, so that their positions can be compared.
CREATE SEQUENCE postroad.seq;

CREATE TABLE postroad.queues (
    name       text COLLATE "C" PRIMARY KEY,
    spec       text NOT NULL,
    ordered    boolean NOT NULL,
    created_at float8 NOT NULL DEFAULT postroad.now(),
    -- While a new subscription copies the log: the last seq copied, and the last seq to copy.
    copied     bigint,
    copy_until bigint
);

CREATE TABLE postroad.events (
    name text COLLATE "C" PRIMARY KEY,
    spec text NOT NULL
);

-- Queues and events that a sender used but did not find in the two tables above. Senders only
-- append here, because inserting under a unique key would make other senders wait for their
-- transaction. absorb_mentions moves these rows into the catalog later.
CREATE TABLE postroad.mentions (
    seq      bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    is_event boolean NOT NULL,
    name     text NOT NULL,
    spec     text NOT NULL
);

CREATE TABLE postroad.subscriptions (
    -- Numbers subscriptions in the order they were made. It is drawn under the catalog lock, so a
    -- snapshot that sees one generation also sees all earlier ones.
    generation bigint GENERATED ALWAYS AS IDENTITY UNIQUE,
    event      text COLLATE "C" NOT NULL,
    queue      text COLLATE "C" NOT NULL,
    PRIMARY KEY (event, queue)
);
CREATE INDEX subscriptions_queue ON postroad.subscriptions (queue, generation);

-- A fan-out copies published events into the queues that subscribe to them. Each row records the
-- newest subscription that a publisher could see. A subscription made after that, but before the
-- publisher commits, gets the events from complete_fan_outs.
CREATE TABLE postroad.fan_outs (
    seq        bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    generation bigint NOT NULL,
    log_seqs   bigint[] NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 1000);
CREATE INDEX fan_outs_generation ON postroad.fan_outs (generation);

CREATE TABLE postroad.consumers (
    id         bigint PRIMARY KEY,
    queues     text[] NOT NULL,
    expires_at float8 NOT NULL
);

-- ready: may be claimed from the time in `due`.
-- leased: held by a worker until the time in `due`.
-- parked: waits behind an earlier message of its lane.
CREATE TYPE postroad.state AS ENUM ('ready', 'leased', 'parked');

CREATE TABLE postroad.messages (
    seq          bigint PRIMARY KEY DEFAULT nextval('postroad.seq'),
    due          float8 NOT NULL,
    -- A token that changes with each claim, so that a former holder cannot settle the message.
    lease        bigint,
    -- An event's seq in the log. It orders the event within its lane, however late it was copied.
    log_seq      bigint,
    state        postroad.state NOT NULL DEFAULT 'ready',
    attempt      integer NOT NULL DEFAULT 1,
    crashes      integer NOT NULL DEFAULT 0,
    redelivered  boolean NOT NULL DEFAULT false,
    -- A message that has been claimed stays first in its lane, even if an earlier one commits late.
    started      boolean NOT NULL DEFAULT false,
    queue        text COLLATE "C" NOT NULL,
    -- The message's key, if the queue is ordered. Messages of one lane run one at a time, in order.
    lane         text COLLATE "C",
    id           text NOT NULL,
    name         text NOT NULL,
    key          text,
    tid          text NOT NULL,
    parent_id    text,
    published_at float8 NOT NULL,
    headers      text,
    body         bytea NOT NULL
) WITH (
    -- Claims must skip dead index entries, so vacuum after a fixed number of dead rows.
    autovacuum_vacuum_scale_factor = 0,
    autovacuum_vacuum_threshold = 5000,
    autovacuum_vacuum_cost_limit = 2000,
    vacuum_index_cleanup = true,
    toast.autovacuum_vacuum_scale_factor = 0,
    toast.autovacuum_vacuum_threshold = 5000
);
-- These indexes are partial, so each query can use only one of them, whatever the statistics say.
CREATE INDEX messages_ready ON postroad.messages (queue, due, seq) WHERE state = 'ready';
CREATE INDEX messages_leased ON postroad.messages (queue, due) WHERE state = 'leased';
CREATE INDEX messages_lane ON postroad.messages (queue, lane, started DESC, coalesce(log_seq, seq))
WHERE lane IS NOT NULL;

CREATE TABLE postroad.log (
    seq          bigint PRIMARY KEY DEFAULT nextval('postroad.seq'),
    expires_at   float8 NOT NULL,
    id           text NOT NULL,
    name         text COLLATE "C" NOT NULL,
    key          text,
    tid          text NOT NULL,
    parent_id    text,
    published_at float8 NOT NULL,
    headers      text,
    body         bytea NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0.02);
CREATE INDEX log_expiry ON postroad.log (expires_at);

CREATE TABLE postroad.dead (
    seq          bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    queue        text COLLATE "C" NOT NULL,
    error        text NOT NULL,
    traceback    text NOT NULL,
    attempts     integer NOT NULL,
    failed_at    float8 NOT NULL DEFAULT postroad.now(),
    id           text NOT NULL,
    name         text NOT NULL,
    key          text,
    tid          text NOT NULL,
    parent_id    text,
    published_at float8 NOT NULL,
    headers      text,
    body         bytea NOT NULL
);
CREATE INDEX dead_queue ON postroad.dead (queue, seq);

-- Calls postroad.<operation>(request), and commits before the answer is sent. So a client that is
-- frozen or cut off holds no lock. All settings are local to the transaction, so neither the role's
-- defaults nor a pooler affect them. An operation that claims messages returns their bodies as a
-- second column.
CREATE PROCEDURE postroad.run(operation text, request jsonb, INOUT answer text, INOUT bodies bytea)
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
    COMMIT;
END $$;

-- Advisory locks. Their first key spells "post" or "road" in ASCII. To avoid deadlocks, take the
-- catalog lock before any queue's lock, and lock queues in order of name. Senders take no lock.
CREATE FUNCTION postroad.lock_catalog() RETURNS void LANGUAGE sql
AS $$ SELECT pg_advisory_xact_lock(1886352244, 1) $$;

CREATE FUNCTION postroad.lock_lanes(queue text) RETURNS void LANGUAGE sql
AS $$ SELECT pg_advisory_xact_lock(1919902052, hashtext(queue)) $$;
