"""The names and routing keys of the topology. They are stored, so no release may change them.

Users' names cannot contain a colon, so the names made here never collide with theirs.

A delayed message passes through delay tiers. A tier is a queue that holds each message for a fixed
time and then passes it down. An ordered queue is split into partitions: a key hashes to one of 1024
buckets, and each partition takes a range of buckets.
"""

import math
import zlib
from collections.abc import Iterator

from postroad.core.envelope import Envelope
from postroad.core.specs import QueueSpec

VERSION = 1
CATALOG = "postroad:catalog"
DELAYS_END = "postroad:delay:end"
"""The exchange that leads from the lowest tier to each queue."""
UNROUTED = "postroad:unrouted"
"""Keeps delayed messages whose queue was deleted. They would otherwise stall their tier."""

TIERS = 24
TICK = 0.125
"""Seconds that the lowest tier holds a message. Each tier above holds it twice as long."""
LONGEST_DELAY = (2**TIERS - 1) * TICK

_BUCKET_BITS = 10


def dead(queue: str) -> str:
    return f"{queue}:dead"


def partition(queue: str, number: int) -> str:
    return f"{queue}:{number}"


def history(queue: str, number: int) -> str:
    """The queue that holds a partition's past events, for a subscription with a `start`."""
    return f"{queue}:{number}:history"


def handovers(queue: str) -> str:
    return f"{queue}:handovers"


def sorter(queue: str) -> str:
    """The exchange that spreads an ordered subscription's events over its partitions."""
    return f"{queue}:sorter"


def unsorted(queue: str) -> str:
    """The exchange for events whose routing key is not a bucket."""
    return f"{queue}:unsorted"


def lock(queue: str) -> str:
    return f"{queue}:lock"


def log(topic: str) -> str:
    return f"{topic}:log"


def tier(level: int) -> str:
    """The name of a delay tier's queue, and of the exchange in front of it."""
    return f"postroad:delay:{level}"


ALL_TIERS = [tier(level) for level in range(TIERS)]


def partitions(queue: QueueSpec) -> list[str]:
    return [partition(queue.name, n) for n in range(queue.partitions if queue.ordered else 0)]


def histories(queue: QueueSpec) -> list[str]:
    replays = queue.ordered and queue.start is not None
    return [history(queue.name, n) for n in range(queue.partitions if replays else 0)]


def parts(queue: QueueSpec) -> list[str]:
    """The RabbitMQ queues that can hold a queue's messages, apart from its dead letters."""
    return [queue.name, *partitions(queue), *histories(queue)]


def bucket_of(envelope: Envelope) -> int:
    key = envelope.id if envelope.key is None else envelope.key
    return zlib.crc32(key.encode()) % (1 << _BUCKET_BITS)


def partition_of(envelope: Envelope, queue: QueueSpec) -> int:
    return bucket_of(envelope) * queue.partitions >> _BUCKET_BITS


def bucket_key(envelope: Envelope) -> str:
    """An event's routing key: its bucket in bits, so that a few patterns cover any range."""
    return ".".join(f"{bucket_of(envelope):0{_BUCKET_BITS}b}")


def bucket_patterns(number: int, total: int) -> Iterator[str]:
    """The binding keys that match the buckets of one partition out of `total`."""
    start, end = (math.ceil(n * 2**_BUCKET_BITS / total) for n in (number, number + 1))
    while start < end:
        free = max(
            bits
            for bits in range(_BUCKET_BITS + 1)
            if start % 2**bits == 0 and start + 2**bits <= end
        )
        yield ".".join(f"{start:0{_BUCKET_BITS}b}"[: _BUCKET_BITS - free] + "*" * free)
        start += 2**free


def ticks_in(delay: float) -> int:
    return math.ceil(min(delay, LONGEST_DELAY) / TICK)


def delay_key(ticks: int, queue: str) -> str:
    """A message waits in each tier whose bit is 1, from the highest down, then goes to `queue`."""
    return f"{'.'.join(f'{ticks:0{TIERS}b}')}.{queue}"


def tier_pattern(level: int, bit: int) -> str:
    """The binding key that matches delays which have `bit` at this tier's position."""
    return f"{'*.' * (TIERS - 1 - level)}{bit}.#"


def arrival_pattern(queue: str) -> str:
    """The binding key that matches every delayed message for a queue."""
    return f"{'*.' * TIERS}{queue}"


def destination_in(key: str) -> str:
    """The queue's name in a key made by `delay_key`."""
    return key[2 * TIERS :]
