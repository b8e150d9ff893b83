-- name: disabled_settings
SELECT name FROM pg_settings WHERE name = ANY ($1) AND setting = 'off';

-- name: long_transactions
-- Only a privileged role can see when another role's transaction began. Any role can see how many
-- transactions behind it is.
SELECT pid, usename::text, application_name, seconds, behind
FROM pg_stat_activity,
     LATERAL (SELECT extract(epoch FROM now() - xact_start)::float8 AS seconds,
                     greatest(age(backend_xmin), age(backend_xid)) AS behind) AS measured
WHERE datname = current_database() AND usename IS NOT NULL AND pid <> pg_backend_pid()
  AND (behind > 0 AND seconds > $1 OR behind > $2)
ORDER BY behind DESC LIMIT 3;

-- name: replication
-- A physical standby, unlike a logical subscriber, is connected to no database.
SELECT current_setting('synchronous_standby_names'), current_setting('synchronous_commit'),
       count(*), count(*) FILTER (WHERE datid IS NULL)
FROM pg_stat_replication JOIN pg_stat_activity USING (pid);
