"""Inserting a row into PostgreSQL for each event: in a call for each, and in batches."""

from functools import partial

import psycopg

from benchmarks.harness import RunnerProcess, fresh_url, interleaved, measure
from tests.support.rigs import start_server

MODULE = "postroad_batches"
BATCH_SIZE = 500
SINGLE_EVENTS, BATCHED_EVENTS = 10_000, 50_000

_TABLE = "CREATE TABLE views (n int PRIMARY KEY, url text, at timestamptz DEFAULT now())"
_ROWS = "SELECT count(*), extract(epoch FROM max(at) - min(at)) FROM views"


def batches(backend, server, rounds):
    postgres = server if backend == "postgres" else start_server("postgres")
    try:
        trial = partial(_insert_rate, server, postgres)
        trials = {
            "singly": partial(trial, SINGLE_EVENTS, None),
            "batched": partial(trial, BATCHED_EVENTS, BATCH_SIZE),
        }
        singly, batched = (each["rate"] for each in interleaved(rounds, trials).values())
    finally:
        if postgres is not server:
            postgres.stop()
    yield (
        f"{singly:,.0f} rows a second singly, and {batched:,.0f} in batches of {BATCH_SIZE}:"
        f" {batched / singly:.1f} times as many"
    )


def _insert_rate(server, postgres, count, batch_size):
    with (
        fresh_url(server) as url,
        fresh_url(postgres) as database,
        psycopg.connect(database, autocommit=True) as db,
    ):
        db.execute(_TABLE)
        settings = {"url": url, "database": database, "count": count, "batch_size": batch_size}
        measure(MODULE, "fill", **settings)
        with RunnerProcess(MODULE, "drain", **settings) as worker:
            output = worker.process.stdout.read()
        rows, seconds = db.execute(_ROWS).fetchone()
    if rows != count:
        raise SystemExit(f"Only {rows:,} of {count:,} rows were inserted:\n{output}")
    return {"rate": count / float(seconds)}
