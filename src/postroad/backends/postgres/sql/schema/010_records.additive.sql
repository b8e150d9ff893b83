-- Named values that are changed by compare-and-set.
CREATE TABLE postroad.records (
    version    bigint NOT NULL,
    expires_at float8,
    due        float8,
    name       text COLLATE "C" PRIMARY KEY,
    app        text COLLATE "C" NOT NULL,
    queue      text COLLATE "C" NOT NULL,
    value      text NOT NULL
) WITH (
    -- With room left in its page, an update that keeps both times touches no index.
    fillfactor = 70,
    autovacuum_vacuum_scale_factor = 0.02,
    autovacuum_vacuum_threshold = 5000,
    autovacuum_vacuum_cost_limit = 2000,
    vacuum_index_cleanup = true,
    toast.autovacuum_vacuum_scale_factor = 0.02
);
CREATE INDEX records_expiry ON postroad.records (expires_at) WHERE expires_at IS NOT NULL;
CREATE INDEX records_due ON postroad.records (app, due) WHERE due IS NOT NULL;
CREATE INDEX records_queue ON postroad.records (queue, name) WHERE expires_at IS NULL;

-- A row of postroad.records, and the version that it replaces. A write without a version deletes.
CREATE TYPE postroad.record_write AS (
    expected   bigint,
    version    bigint,
    expires_at float8,
    due        float8,
    name       text COLLATE "C",
    app        text COLLATE "C",
    queue      text COLLATE "C",
    value      text
);

CREATE FUNCTION postroad.to_record_writes(writes jsonb, written_at float8)
RETURNS SETOF postroad.record_write LANGUAGE sql IMMUTABLE AS $$
    SELECT (w ->> 0)::bigint, (w ->> 1)::bigint, written_at + (w ->> 2)::float8, (w ->> 3)::float8,
           (w ->> 4) COLLATE "C", (w ->> 5) COLLATE "C", (w ->> 6) COLLATE "C", w ->> 7
    FROM jsonb_array_elements(writes) AS w
$$;

-- An expired record counts as absent, so it has no version.
CREATE FUNCTION postroad.live_version(version bigint, expires_at float8, at_time float8)
RETURNS bigint LANGUAGE sql IMMUTABLE
AS $$ SELECT CASE WHEN expires_at <= at_time THEN NULL ELSE version END $$;

-- Inserts new records, and returns their names. It leaves out a name that another transaction has
-- inserted, even if that one is still open. INSERT has no SKIP LOCKED, so this gives up on a wait at
-- once, and tries again in smaller parts to find the name that it waited for.
CREATE FUNCTION postroad.insert_records(writes postroad.record_write[]) RETURNS text[]
LANGUAGE plpgsql SET lock_timeout = '2ms' AS $$
DECLARE
    names text[] := '{}';
    part integer := ceil(cardinality(writes) / 30.0);
BEGIN
    WITH inserted AS (
        INSERT INTO postroad.records (version, expires_at, due, name, app, queue, value)
        SELECT version, expires_at, due, name, app, queue, value FROM unnest(writes)
        ON CONFLICT DO NOTHING RETURNING name
    )
    SELECT ARRAY(SELECT name FROM inserted) INTO names;
    RETURN names;
EXCEPTION WHEN lock_not_available THEN
    names := '{}';
    IF cardinality(writes) > 1 THEN
        FOR start IN 1 .. cardinality(writes) BY part LOOP
            names := names || postroad.insert_records(writes[start : start + part - 1]);
        END LOOP;
    END IF;
    RETURN names;
END $$;

-- Makes each write whose expected version is current, unless another transaction holds its row. As
-- it waits for no row, it cannot deadlock. Returns the name, version and value of each conflict. A
-- large value is left out, so that the answer stays within the limit on a field's size.
CREATE FUNCTION postroad.write_records(request jsonb) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    written_at float8 := postroad.now();
    made text[];
    additions postroad.record_write[];
BEGIN
    WITH writes AS MATERIALIZED (
        SELECT * FROM postroad.to_record_writes(request -> 'writes', written_at)
    ), locked AS MATERIALIZED (
        SELECT w.*, r.ctid AS place FROM writes AS w, LATERAL (
            SELECT ctid FROM postroad.records
            WHERE name = w.name
              AND postroad.live_version(version, expires_at, written_at)
                  IS NOT DISTINCT FROM w.expected
            FOR UPDATE SKIP LOCKED) AS r
    ), updated AS (
        UPDATE postroad.records AS r
        SET version = w.version, expires_at = w.expires_at, due = w.due, app = w.app,
            queue = w.queue, value = w.value
        FROM locked AS w WHERE r.ctid = w.place AND w.version IS NOT NULL RETURNING r.name
    ), deleted AS (
        DELETE FROM postroad.records AS r
        USING locked AS w WHERE r.ctid = w.place AND w.version IS NULL RETURNING r.name
    ), absent AS (
        SELECT * FROM writes AS w
        WHERE expected IS NULL AND (SELECT true FROM postroad.records WHERE name = w.name) IS NULL
    )
    SELECT ARRAY(TABLE updated UNION ALL TABLE deleted
                 UNION ALL SELECT name FROM absent WHERE version IS NULL),
           ARRAY(SELECT ROW(w.*)::postroad.record_write FROM absent AS w WHERE version IS NOT NULL)
    INTO made, additions;
    IF cardinality(additions) > 0 THEN
        made := made || postroad.insert_records(additions);
    END IF;
    IF cardinality(made) = jsonb_array_length(request -> 'writes') THEN
        RETURN '[]';
    END IF;
    -- A conflict may show the caller its own earlier write, which a synchronous standby has not
    -- confirmed. Only a commit that has written waits for the standby, so write an expired row.
    IF pg_current_xact_id_if_assigned() IS NULL THEN
        INSERT INTO postroad.done (name, expires_at) VALUES ('flush ' || gen_random_uuid(), 0);
    END IF;
    RETURN (
        SELECT json_agg(json_build_array(
            missed.name, r.version, CASE WHEN octet_length(r.value) <= 65536 THEN r.value END))
        FROM (SELECT w ->> 4 FROM jsonb_array_elements(request -> 'writes') AS w
              EXCEPT SELECT unnest(made)) AS missed (name)
        LEFT JOIN LATERAL (
            SELECT version, value FROM postroad.records
            WHERE name = missed.name AND coalesce(expires_at > written_at, true) LIMIT 1) AS r ON true);
END $$;

-- Like postroad.run, and then notifies those who watch the records named in the request. NOTIFY
-- holds a server-wide lock during its commit, so it gets a transaction of its own.
CREATE PROCEDURE postroad.run_and_notify(
    operation text, request jsonb, INOUT answer text, INOUT bodies bytea)
LANGUAGE plpgsql AS $$
BEGIN
    CALL postroad.run(operation, request, answer, bodies);
    PERFORM set_config('lock_timeout', '5s', true), set_config('synchronous_commit', 'off', true);
    PERFORM pg_notify('postroad_records', name)
    FROM jsonb_array_elements_text(request -> 'notify') AS name;
    COMMIT;
END $$;

-- The same compare-and-set in a user's transaction, where it waits for rows. It takes them in order
-- of name, so that two calls cannot deadlock.
CREATE FUNCTION postroad.write_records_waiting(given text) RETURNS text
LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    written_at float8 := postroad.now();
    w postroad.record_write;
    stored postroad.records;
    live bigint;
    conflicts json[] := '{}';
BEGIN
    FOR w IN SELECT * FROM postroad.to_record_writes(given::jsonb, written_at) ORDER BY name LOOP
        -- This repeats if another transaction changes the record between the read and the write.
        LOOP
            SELECT * INTO stored FROM postroad.records WHERE name = w.name;
            live := postroad.live_version(stored.version, stored.expires_at, written_at);
            IF live IS DISTINCT FROM w.expected THEN
                conflicts := array_append(conflicts, json_build_array(
                    w.name, live, CASE WHEN live IS NOT NULL THEN stored.value END));
                EXIT;
            ELSIF w.version IS NULL THEN
                EXIT WHEN live IS NULL;
                DELETE FROM postroad.records WHERE name = w.name AND version = stored.version;
            ELSIF stored.name IS NULL THEN
                INSERT INTO postroad.records (version, expires_at, due, name, app, queue, value)
                VALUES (w.version, w.expires_at, w.due, w.name, w.app, w.queue, w.value)
                ON CONFLICT DO NOTHING;
            ELSE
                UPDATE postroad.records
                SET version = w.version, expires_at = w.expires_at, due = w.due, app = w.app,
                    queue = w.queue, value = w.value
                WHERE name = w.name AND version = stored.version;
            END IF;
            EXIT WHEN FOUND;
        END LOOP;
    END LOOP;
    RETURN array_to_json(conflicts);
END $$;

-- Returns the names of an app's due records, the time of the next one, and the present time.
CREATE FUNCTION postroad.due_records(request jsonb) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    asked_at float8 := postroad.now();
    wanted text := request ->> 'app';
BEGIN
    RETURN json_build_array(
        ARRAY(SELECT name FROM postroad.records WHERE app = wanted AND due <= asked_at
              ORDER BY due LIMIT (request -> 'limit')::bigint),
        (SELECT due FROM postroad.records WHERE app = wanted AND due > asked_at ORDER BY due LIMIT 1),
        asked_at);
END $$;

-- Deletes a batch of expired records. Returns whether there may be more.
CREATE FUNCTION postroad.prune_records(jsonb) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    pruned_at float8 := postroad.now();
    pruned integer;
BEGIN
    DELETE FROM postroad.records WHERE name = ANY (ARRAY(
        SELECT name FROM postroad.records WHERE expires_at <= pruned_at
        LIMIT 2000 FOR UPDATE SKIP LOCKED));
    GET DIAGNOSTICS pruned = ROW_COUNT;
    RETURN pruned = 2000;
END $$;
