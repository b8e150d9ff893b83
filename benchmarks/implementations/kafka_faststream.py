"""FastStream on aiokafka: `acks=all`, a commit after every 500 calls, and bulk sends in 500s.

Its own ack after the handler commits each message, which is many times slower. The setting
`ack_each` measures that.
"""

import asyncio
import itertools
from urllib.parse import urlsplit

import uvloop
from faststream import AckPolicy
from faststream.kafka import KafkaBroker, Topic

from benchmarks.runner import PAD, SETTINGS, URL, on_handled

BATCH = 500
RUNNER = asyncio.Runner(loop_factory=uvloop.new_event_loop)
SERVERS, NAME = urlsplit(URL).netloc, urlsplit(URL).path[1:]
TOPIC = Topic(NAME, num_partitions=16)
POLICY = AckPolicy.ACK if SETTINGS.get("ack_each") else AckPolicy.MANUAL

broker = KafkaBroker(SERVERS, logger=None, acks="all", enable_idempotence=True)
RUNNER.run(broker.connect())
RUNNER.run(broker.config.admin.create_topics([TOPIC]))
subscriber = broker.subscriber(
    TOPIC, group_id=NAME, auto_offset_reset="earliest", ack_policy=POLICY
)
calls = itertools.count(1)


@subscriber
async def count(n: int, pad: str) -> None:
    on_handled(n)
    if next(calls) % BATCH == 0:
        await subscriber.consumer.commit()


def send_singly(numbers):
    async def send():
        for n in numbers:
            await broker.publish({"n": n, "pad": PAD}, NAME)

    RUNNER.run(send())


def send_in_bulk(numbers):
    async def send(numbers):
        sent = [await broker.publish({"n": n, "pad": PAD}, NAME, no_confirm=True) for n in numbers]
        await asyncio.gather(*sent)

    for start in range(0, len(numbers), BATCH):
        RUNNER.run(send(numbers[start : start + BATCH]))


def drain():
    RUNNER.run(broker.start())
    RUNNER.run(asyncio.Event().wait())
