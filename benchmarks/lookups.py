"""Finding one dead letter among a million, and listing many stored schedules."""

import time
from statistics import median

from benchmarks.harness import fresh_url, measure
from postroad.admin import Admin, schedules
from postroad.backends.shared.migrations import load_steps
from postroad.core.specs import QueueSpec
from postroad.runtime import io_thread
from tests.support import ledger

LETTERS, SCHEDULES = 1_000_000, 100_000
QUEUE = "bench.report"

# Letter n has the id "id<n>". Every second letter has the key "hot", and the others "key<n>".
_FILL_SQL = f"""
INSERT INTO {{table}}
    (queue, error, traceback, attempts, failed_at, id, name, key, tid, published_at, body)
WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {LETTERS})
SELECT '{QUEUE}', 'Reject: no', '', 1, 0, 'id' || n, 'report',
       CASE n % 2 WHEN 0 THEN 'hot' ELSE 'key' || n END, 'tid', 0, CAST('{"x" * 200}' AS {{blob}})
FROM numbers
"""
_FILL_LUA = f"""
for n = ARGV[1] + 1, ARGV[2] + 0 do
  local key = n % 2 == 0 and 'hot' or 'key' .. n
  redis.call('XADD', 'postroad:{{{QUEUE}}}:dead', '*',
    'meta', cjson.encode({{'id' .. n, 'report', key, 'tid', cjson.null, 0, cjson.null}}),
    'body', string.rep('x', 200), 'failure', '{{"error":"Reject: no","traceback":"","attempts":1}}')
end
"""


def lookups(backend, server, rounds):
    if backend not in ("sqlite", "postgres", "redis"):
        return
    with fresh_url(server) as url:
        settings = {"url": url, "store": None, "calls": None}
        measure("postroad_scheduling", "fill", **settings, count=SCHEDULES)
        admin = Admin(broker=url)
        connections = admin._connections()
        spec = QueueSpec(QUEUE)
        io_thread.run(connections.connection.broker.declare([spec]))
        if backend == "redis":
            seconds, size = _fill_redis(url, admin)
            yield f"the index's size: {size / 2**20:.0f} MiB"
        else:
            seconds = _fill_sql(backend, url)
        yield f"indexing {LETTERS:,} dead letters: {seconds:.1f} s"
        last = LETTERS - 1

        def first_page():
            return io_thread.run(schedules.read_page(connections, limit=200)).schedules

        for what, call, count in (
            ("a dead letter by id", lambda: admin.dead(QUEUE, ids=[f"id{last}"]), 1),
            ("a dead letter by key", lambda: admin.dead(QUEUE, key=f"key{last}"), 1),
            ("the first 200 schedules", first_page, 200),
            (f"all {SCHEDULES:,} schedules", admin.schedules, SCHEDULES),
        ):
            seconds = median(_time(call, count) for _ in range(rounds))
            yield f"{what}: {seconds * 1_000:,.1f} ms"


def _time(call, count):
    started = time.perf_counter()
    found = call()
    seconds = time.perf_counter() - started
    assert len(found) == count, len(found)
    return seconds


def _fill_sql(backend, url):
    """Fill the table without its new indexes, and return how long their migration step takes."""
    prefix, blob = ("postroad_", "BLOB") if backend == "sqlite" else ("postroad.", "bytea")
    steps = load_steps(f"postroad.backends.{backend}")
    (step,) = (each for each in steps if "dead_lookup" in each.file.name)
    with ledger.connect(url) as db:
        db.execute(f"DROP INDEX {prefix}dead_id")
        db.execute(f"DROP INDEX {prefix}dead_key")
        db.execute(_FILL_SQL.format(table=f"{prefix}dead", blob=blob))
    started = time.perf_counter()
    with ledger.connect(url) as db:
        (db.executescript if backend == "sqlite" else db.execute)(step.sql())
    return time.perf_counter() - started


def _fill_redis(url, admin):
    """Fill the stream without its index. Return how long the first search takes, and its memory."""
    import redis

    with redis.Redis.from_url(url) as client:
        for start in range(0, LETTERS, 10_000):
            client.eval(_FILL_LUA, 0, start, start + 10_000)
        before = client.info("memory")["used_memory"]
        seconds = _time(lambda: admin.dead(QUEUE, ids=["id1"]), 1)
        return seconds, client.info("memory")["used_memory"] - before
