"""FastStream: a quorum queue, prefetch 1,000, and 200 confirmed sends in flight."""

import asyncio

import uvloop
from faststream.rabbit import Channel, QueueType, RabbitBroker, RabbitQueue

from benchmarks.runner import PAD, URL, on_handled

RUNNER = asyncio.Runner(loop_factory=uvloop.new_event_loop)
QUEUE = RabbitQueue("count", queue_type=QueueType.QUORUM, durable=True)

broker = RabbitBroker(URL, logger=None, default_channel=Channel(prefetch_count=1_000))
RUNNER.run(broker.connect())
RUNNER.run(broker.declare_queue(QUEUE))


@broker.subscriber(QUEUE)
async def count(n: int, pad: str) -> None:
    on_handled(n)


def send_singly(numbers, in_flight=1):
    async def send(numbers):
        for n in numbers:
            await broker.publish({"n": n, "pad": PAD}, QUEUE, persist=True)

    async def send_all(numbers):
        await asyncio.gather(*(send(numbers) for _ in range(in_flight)))

    RUNNER.run(send_all(iter(numbers)))


def send_in_bulk(numbers):
    send_singly(numbers, 200)


def drain():
    RUNNER.run(broker.start())
    RUNNER.run(asyncio.Event().wait())
