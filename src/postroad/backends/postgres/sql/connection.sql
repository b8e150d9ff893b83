-- name: run
CALL postroad.run($1, $2, NULL, NULL);

-- name: run_and_notify
CALL postroad.run_and_notify($1, $2, NULL, NULL);

-- name: send_task
CALL postroad.send_task($1, NULL);

-- name: backend_pid
SELECT pg_backend_pid();

-- name: listen
LISTEN {channel};
