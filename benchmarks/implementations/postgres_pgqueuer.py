"""PgQueuer: asyncpg on uvloop, in batches of 500."""

import asyncio
import json
from contextlib import suppress

import asyncpg
import uvloop
from pgqueuer import AsyncpgDriver, Queries, QueueManager

from benchmarks.runner import PAD, URL, on_handled

BATCH = 500
RUNNER = asyncio.Runner(loop_factory=uvloop.new_event_loop)


async def connect():
    queries = Queries(AsyncpgDriver(await asyncpg.connect(URL)))
    with suppress(asyncpg.DuplicateObjectError):
        await queries.install()
    return queries


queries = RUNNER.run(connect())


def body(n):
    return json.dumps({"n": n, "pad": PAD}).encode()


def send_singly(numbers):
    async def send():
        for n in numbers:
            await queries.enqueue("count", body(n))

    RUNNER.run(send())


def send_in_bulk(numbers):
    for start in range(0, len(numbers), BATCH):
        bodies = list(map(body, numbers[start : start + BATCH]))
        RUNNER.run(queries.enqueue(["count"] * len(bodies), bodies, [0] * len(bodies)))


def drain():
    async def work():
        manager = QueueManager(queries)

        @manager.entrypoint("count")
        async def count(job):
            on_handled(json.loads(job.payload)["n"])

        await manager.run(batch_size=BATCH)

    RUNNER.run(work())
