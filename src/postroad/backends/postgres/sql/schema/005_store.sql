-- Locks and dedup records (postroad.done) are separate tables, because a user's transaction keeps
-- the row of its dedup record locked until it ends.
CREATE TABLE postroad.locks (
    name       text COLLATE "C" PRIMARY KEY,
    owner      text NOT NULL,
    expires_at float8 NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000);

CREATE TABLE postroad.done (
    name       text COLLATE "C" PRIMARY KEY,
    -- Identifies the attempt that wrote this record in a user's transaction. Otherwise NULL.
    token      text,
    expires_at float8 NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0.02);
CREATE INDEX done_expiry ON postroad.done (expires_at);

CREATE TABLE postroad.rates (
    name    text COLLATE "C" PRIMARY KEY,
    next_at float8 NOT NULL
);

CREATE TABLE postroad.marks (
    kind       text COLLATE "C" NOT NULL,
    name       text COLLATE "C" NOT NULL,
    value      text NOT NULL,
    expires_at float8 NOT NULL,
    PRIMARY KEY (kind, name)
);

CREATE TABLE postroad.outbox (
    backend text COLLATE "C" NOT NULL,
    seq     bigint GENERATED ALWAYS AS IDENTITY,
    content text NOT NULL,
    PRIMARY KEY (backend, seq)
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000);

-- Takes or renews locks. Returns the names that are ours, and the names whose work is done. Here
-- and below, rows are locked in order of name, so that two callers cannot deadlock.
CREATE FUNCTION postroad.take_locks(request jsonb) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    asked_at float8 := postroad.now();
    ours text[];
    finished text[];
BEGIN
    WITH taken AS (
        INSERT INTO postroad.locks AS l (name, owner, expires_at)
        SELECT key, request ->> 'owner', asked_at + value::float8
        FROM jsonb_each(request -> 'leases') ORDER BY key COLLATE "C"
        ON CONFLICT (name) DO UPDATE SET owner = excluded.owner, expires_at = excluded.expires_at
        WHERE l.owner = excluded.owner OR l.expires_at <= asked_at
        RETURNING name
    )
    SELECT ARRAY(SELECT name FROM taken) INTO ours;
    -- Read the dedup records afterwards, with a new snapshot. The previous holder of a lock may
    -- have written one just as it released the lock.
    finished := ARRAY(
        SELECT d.name FROM jsonb_object_keys(request -> 'leases') AS wanted,
        LATERAL (SELECT * FROM postroad.done WHERE name = wanted LIMIT 1) AS d
        WHERE d.expires_at > asked_at);
    DELETE FROM postroad.locks WHERE name = ANY (finished) AND owner = request ->> 'owner';
    RETURN json_build_array(ours, finished);
END $$;

-- Frees locks. A name that comes with a time to keep is also recorded as done for that long.
CREATE FUNCTION postroad.free_locks(request jsonb) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    ended_at float8 := postroad.now();
BEGIN
    INSERT INTO postroad.done AS d (name, expires_at)
    SELECT key, ended_at + value::float8 FROM jsonb_each(request -> 'names')
    WHERE value <> 'null' ORDER BY key COLLATE "C"
    ON CONFLICT (name) DO UPDATE SET token = NULL, expires_at = excluded.expires_at
    WHERE d.expires_at <= ended_at;
    DELETE FROM postroad.locks WHERE name = ANY (ARRAY(
        SELECT name FROM postroad.locks
        WHERE name = ANY (ARRAY(SELECT jsonb_object_keys(request -> 'names')))
          AND owner = request ->> 'owner'
        ORDER BY name FOR UPDATE));
END $$;

-- Reserves slots under a rate limit. Returns how many were granted, and the wait.
CREATE FUNCTION postroad.reserve(request jsonb) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    spacing float8 := request -> 'interval';
    horizon float8 := request -> 'horizon';
    free_at float8;
    asked_at float8;
    wait float8;
    granted integer;
BEGIN
    -- Slots are worthless after a crash, so this commit need not wait for the disk.
    SET LOCAL synchronous_commit = off;
    INSERT INTO postroad.rates AS r VALUES (request ->> 'name', 0)
    ON CONFLICT (name) DO UPDATE SET next_at = r.next_at RETURNING next_at INTO free_at;
    asked_at := postroad.now();
    -- Cap the wait, so that slots reserved under an earlier, stricter rate do not linger.
    wait := least(greatest(free_at - asked_at, 0), horizon + spacing);
    granted := greatest(0, least((request -> 'count')::float8, floor((horizon - wait) / spacing) + 1));
    UPDATE postroad.rates SET next_at = asked_at + wait + granted * spacing
    WHERE name = request ->> 'name';
    RETURN json_build_array(granted, CASE WHEN granted > 0 THEN wait ELSE wait - horizon END);
END $$;

CREATE FUNCTION postroad.mark(request jsonb) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF request ->> 'value' IS NULL THEN
        DELETE FROM postroad.marks WHERE kind = request ->> 'kind' AND name = request ->> 'name';
    ELSE
        INSERT INTO postroad.marks
        VALUES (request ->> 'kind', request ->> 'name', request ->> 'value',
                coalesce(postroad.now() + (request ->> 'keep')::float8, 'infinity'))
        ON CONFLICT (kind, name)
        DO UPDATE SET value = excluded.value, expires_at = excluded.expires_at;
    END IF;
END $$;

-- Deletes a batch of expired marks, locks and dedup records. Returns whether there may be more.
CREATE FUNCTION postroad.tidy_store(jsonb) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    tidied_at float8 := postroad.now();
BEGIN
    DELETE FROM postroad.marks WHERE expires_at <= tidied_at;
    DELETE FROM postroad.locks WHERE name = ANY (ARRAY(
        SELECT name FROM postroad.locks WHERE expires_at <= tidied_at FOR UPDATE SKIP LOCKED));
    DELETE FROM postroad.done WHERE name = ANY (ARRAY(
        SELECT name FROM postroad.done WHERE expires_at <= tidied_at
        LIMIT 5000 FOR UPDATE SKIP LOCKED));
    RETURN FOUND;
END $$;

CREATE FUNCTION postroad.delete_from_outbox(request jsonb) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM postroad.outbox
    WHERE backend = request ->> 'backend'
      AND seq = ANY (ARRAY(SELECT jsonb_array_elements(request -> 'seqs')::bigint));
END $$;

-- The next two functions run in a user's transaction. Each takes a single text argument, because
-- every driver can pass that.

-- Records work as done. Returns false if it was done already. If another transaction has recorded
-- the same work and is still open, this waits for it to end.
CREATE FUNCTION postroad.record(given text) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    request jsonb := given;
    recorded_at float8 := postroad.now();
BEGIN
    INSERT INTO postroad.done AS d (name, token, expires_at)
    VALUES (request ->> 'name', request ->> 'token', recorded_at + (request -> 'keep')::float8)
    ON CONFLICT (name) DO UPDATE SET token = excluded.token, expires_at = excluded.expires_at
    WHERE d.expires_at <= recorded_at OR d.token = excluded.token;
    RETURN FOUND;
END $$;

-- The argument is the backend's name, a space, and the content.
CREATE FUNCTION postroad.add_to_outbox(given text) RETURNS void LANGUAGE sql AS $$
    INSERT INTO postroad.outbox (backend, content)
    VALUES (split_part(given, ' ', 1), substr(given, strpos(given, ' ') + 1))
$$;
