"""Which sub-queues a queue has, and which of them a message goes to. The names are stored.

The sub-queue for the level "normal" and the first bucket is the queue itself, so other producers
and older code reach it. The others add to its name, as in `shop.mail:high` or
`shop.mail:low:tenants-3`. A user's name cannot contain a colon.
"""

import math
import zlib
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from msgspec.structs import replace

from postroad.core.envelope import Outgoing
from postroad.core.priorities import LEVELS, level_of
from postroad.core.specs import QueueSpec
from postroad.core.tenants import stated_tenant
from postroad.ports.broker import Features

TENANT_BUCKETS = 8
_BUCKET_PARTITION_FRACTION = 1 / 4
"""The part of `partitions` that each further bucket gets, since Kafka's partitions cost money."""


class SubQueue(NamedTuple):
    """One part of a queue: a level of `priority`, and a bucket that tenants are hashed into."""

    level: str = "normal"
    bucket: int = 0

    @property
    def suffix(self) -> str:
        level = "" if self.level == "normal" else f":{self.level}"
        return level + (f":tenants-{self.bucket}" if self.bucket else "")


MAIN = SubQueue()
_ALL = [SubQueue(level, bucket) for level in LEVELS for bucket in range(TENANT_BUCKETS)]
_BY_SUFFIX = {each.suffix: each for each in _ALL}


def split_name(name: str) -> tuple[str, SubQueue]:
    """The queue and the sub-queue that one of the broker's names stands for."""
    queue, colon, rest = name.partition(":")
    sub_queue = _BY_SUFFIX.get(colon + rest)
    return (name, MAIN) if sub_queue is None else (queue, sub_queue)


def queue_of(name: str) -> str:
    return split_name(name)[0]


@lru_cache(maxsize=4_096)
def spec_of(queue: QueueSpec, sub_queue: SubQueue) -> QueueSpec:
    """What the backend is told about a sub-queue."""
    if sub_queue == MAIN:
        return queue
    partitions = math.ceil(
        queue.partitions * (_BUCKET_PARTITION_FRACTION if sub_queue.bucket else 1)
    )
    return replace(queue, name=queue.name + sub_queue.suffix, ordered=False, partitions=partitions)


def route(message: Outgoing, features: Features) -> Outgoing:
    """The message, addressed to its sub-queue."""
    queue = message.destination
    if not isinstance(queue, QueueSpec) or not (queue.priority or queue.tenant) or queue.ordered:
        return message
    level = level_of(message.envelope, queue.priority) if queue.priority else MAIN.level
    tenant = stated_tenant(message.envelope) if _has_buckets(queue, features) else None
    bucket = zlib.crc32(tenant.encode()) % TENANT_BUCKETS if tenant else 0
    return replace(message, destination=spec_of(queue, SubQueue(level, bucket)))


def _has_buckets(queue: QueueSpec, features: Features) -> bool:
    # The broker puts an event in a subscription's queue, and knows nothing of sub-queues.
    return bool(queue.tenant) and not (features.tenant_turns or queue.events or queue.ordered)


class SubQueueDirectory:
    """The sub-queues of each queue: those that its options ask for, and those that were found.

    A sub-queue may still hold messages after a deploy has removed its option.
    """

    def __init__(self, features: Features) -> None:
        self._features = features
        self._found: dict[str, set[SubQueue]] = {}

    def note(self, names: Iterable[str]) -> None:
        """Remember that the broker has queues with these names."""
        for queue, sub_queue in map(split_name, names):
            if sub_queue != MAIN:
                self._found.setdefault(queue, set()).add(sub_queue)

    def specs(self, queue: QueueSpec) -> list[QueueSpec]:
        """The queue's sub-queues, highest level first."""
        found = self._found.get(queue.name, ())
        has_levels = queue.priority or any(each.level != MAIN.level for each in found)
        has_buckets = _has_buckets(queue, self._features) or any(each.bucket for each in found)
        return [
            spec_of(queue, SubQueue(level, bucket))
            for level in (LEVELS if has_levels else [MAIN.level])
            for bucket in range(TENANT_BUCKETS if has_buckets else 1)
        ]

    def possible_leftovers(self, queue: QueueSpec) -> list[QueueSpec]:
        """A few sub-queues whose existence would show that the task once had another option."""
        probes = [SubQueue("high"), SubQueue("low")]
        probes += [] if self._features.tenant_turns else [SubQueue(bucket=1)]
        known = self.specs(queue)
        specs = [] if queue.events else [spec_of(queue, probe) for probe in probes]
        return [spec for spec in specs if spec not in known]
