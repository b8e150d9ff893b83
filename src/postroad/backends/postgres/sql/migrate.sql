-- name: script
-- Brings Postroad's schema up to date. It is safe to run again, even while another run is active.
BEGIN ISOLATION LEVEL READ COMMITTED;
SET LOCAL synchronous_commit = on;
SET LOCAL statement_timeout = 0;

DO $$
BEGIN
    PERFORM pg_advisory_xact_lock(1886352244, 0);
    -- CREATE ... IF NOT EXISTS would need the right to create, even when the object exists.
    IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = 'postroad') THEN
        CREATE SCHEMA postroad;
    END IF;
    IF NOT EXISTS (SELECT FROM pg_tables WHERE (schemaname, tablename) = ('postroad', 'migrations'))
    THEN
        CREATE TABLE postroad.migrations (
            version    integer PRIMARY KEY,
            applied_at timestamptz NOT NULL DEFAULT now()
        );
    END IF;
END $$;

{steps}

COMMIT;

-- name: step
DO $migration$
BEGIN
IF EXISTS (SELECT FROM postroad.migrations WHERE version = {version}) THEN
    RETURN;
END IF;
INSERT INTO postroad.migrations (version) VALUES ({version});

{sql}
END $migration$;

-- name: has_schema
SELECT EXISTS (SELECT FROM pg_tables WHERE (schemaname, tablename) = ('postroad', 'migrations'));

-- name: versions
SELECT version FROM postroad.migrations;
