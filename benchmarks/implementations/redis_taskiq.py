"""Taskiq: streams, reads of 500, 100 tasks at once, acked after the handler, results optional."""

import asyncio

import uvloop
from taskiq.receiver import Receiver
from taskiq_redis import RedisAsyncResultBackend, RedisStreamBroker

from benchmarks.runner import PAD, SETTINGS, URL, on_handled

IN_FLIGHT = 100
RUNNER = asyncio.Runner(loop_factory=uvloop.new_event_loop)

broker = RedisStreamBroker(URL, xread_count=500, consumer_id="0")
if SETTINGS.get("keep_results"):
    broker = broker.with_result_backend(RedisAsyncResultBackend(URL, result_ex_time=86_400))
RUNNER.run(broker.startup())


@broker.task(task_name="count")
async def count(n: int, pad: str) -> int:
    on_handled(n)
    return n


@broker.task(task_name="increment")
async def increment(n: int) -> int:
    return n + 1


def round_trip():
    async def send_and_wait():
        return await (await increment.kiq(1)).wait_result(check_interval=0)

    assert RUNNER.run(send_and_wait()).return_value == 2


def send_singly(numbers, in_flight=1):
    async def send(numbers):
        for n in numbers:
            await count.kiq(n, PAD)

    async def send_all(numbers):
        await asyncio.gather(*(send(numbers) for _ in range(in_flight)))

    RUNNER.run(send_all(iter(numbers)))


def send_in_bulk(numbers):
    send_singly(numbers, IN_FLIGHT)


def drain():
    async def work():
        broker.is_worker_process = True
        receiver = Receiver(broker, max_async_tasks=IN_FLIGHT, max_prefetch=500)
        await receiver.listen(asyncio.Event())

    RUNNER.run(work())
