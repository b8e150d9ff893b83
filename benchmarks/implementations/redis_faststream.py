"""FastStream: a stream and a group, read in 500s, with bulk sends pipelined."""

import asyncio

import uvloop
from faststream.redis import RedisBroker, StreamSub

from benchmarks.runner import PAD, URL, on_handled

BATCH = 500
RUNNER = asyncio.Runner(loop_factory=uvloop.new_event_loop)

broker = RedisBroker(URL, logger=None)
client = RUNNER.run(broker.connect())
if not RUNNER.run(client.exists("count")):
    RUNNER.run(client.xgroup_create("count", "workers", "0", mkstream=True))


@broker.subscriber(stream=StreamSub("count", group="workers", consumer="one", max_records=BATCH))
async def count(n: int, pad: str) -> None:
    on_handled(n)


async def send(numbers, pipeline=None):
    for n in numbers:
        await broker.publish({"n": n, "pad": PAD}, stream="count", pipeline=pipeline)


def send_singly(numbers):
    RUNNER.run(send(numbers))


def send_in_bulk(numbers):
    for start in range(0, len(numbers), BATCH):
        pipeline = client.pipeline(transaction=False)
        RUNNER.run(send(numbers[start : start + BATCH], pipeline))
        RUNNER.run(pipeline.execute())


def drain():
    RUNNER.run(broker.start())
    RUNNER.run(asyncio.Event().wait())
