"""The names and settings of Postroad's topics and groups.

The names that Postroad adds have two dots in a row. A user's name cannot, so they never collide.
"""

import hashlib
import re
from typing import NamedTuple

from postroad.core.specs import EventSpec, QueueSpec

VERSION = 1
QUEUE_RETENTION = 7 * 86_400.0
DEAD_RETENTION = 30 * 86_400.0
DELAY_TIERS = 8
FEW_DELAY_TIERS = 4
"""A queue with at most this many partitions gets only this many delay partitions.

Managed clusters charge for each partition.
"""

_MAX_STEM_LENGTH = 180
_ILLEGAL = re.compile(r"[^A-Za-z0-9._-]")


class PartitionId(NamedTuple):
    """Identifies one partition of one topic."""

    topic: str
    number: int


class TopicSpec(NamedTuple):
    """The settings with which a topic is created."""

    name: str
    partitions: int
    retention: float | None
    """In seconds. None keeps records forever."""
    is_compacted: bool = False

    @property
    def retention_ms(self) -> int:
        return -1 if self.retention is None else round(self.retention * 1_000)

    @property
    def config(self) -> dict[str, str]:
        if self.is_compacted:  # Kafka never compacts the segment that it is still writing.
            return {"cleanup.policy": "compact", "segment.ms": "86400000"}
        return {"cleanup.policy": "delete", "retention.ms": str(self.retention_ms)}


class QueueTopics(NamedTuple):
    """The names of a queue's topics."""

    lead: str
    """The topic whose partitions the group assigns: a subscription's event log, or else `own`."""
    own: str
    """A task's messages, or a subscription's retries, replays and redrives."""
    delay: str
    dead: str

    @property
    def consumed(self) -> list[str]:
        return list(dict.fromkeys([self.lead, self.own, self.delay]))


class KafkaLayout:
    """Names the topics and groups of one namespace."""

    def __init__(self, namespace: str) -> None:
        self._prefix = namespace and f"{namespace}..."
        self.catalog = TopicSpec(f"{self._prefix}postroad..catalog", 1, None)
        self.backup = TopicSpec(f"{self._prefix}postroad..commits", 1, None, is_compacted=True)
        self.reader_group = f"{self._prefix}postroad:reader"

    def log(self, event: EventSpec) -> TopicSpec:
        return TopicSpec(self._stem(event.topic), event.partitions, event.retention)

    def topics(self, queue: QueueSpec) -> QueueTopics:
        stem = self._stem(queue.name)
        own = f"{stem}..queue"
        lead = self._stem(queue.events[0].topic) if queue.events else own
        return QueueTopics(lead, own, f"{stem}..delay", f"{stem}..dead")

    def lead(self, destination: QueueSpec | EventSpec) -> str:
        """An event's log, or the topic whose partitions a queue's group assigns."""
        if isinstance(destination, EventSpec):
            return self._stem(destination.topic)
        return self.topics(destination).lead

    def owned_by(self, queue: QueueSpec, partitions: int) -> list[TopicSpec]:
        topics = self.topics(queue)
        tiers = DELAY_TIERS if partitions > FEW_DELAY_TIERS else FEW_DELAY_TIERS
        return [
            TopicSpec(topics.own, partitions, QUEUE_RETENTION),
            TopicSpec(topics.delay, tiers, QUEUE_RETENTION),
            TopicSpec(topics.dead, 1, DEAD_RETENTION),
        ]

    def group(self, queue: str) -> str:
        return f"{self._prefix}{queue}"

    def reports(self, queue: str, holder: str) -> str:
        """The group for one worker's lease reports. It has no members, and no other writer."""
        return f"{self.group(queue)}:holder:{holder}"

    def _stem(self, name: str) -> str:
        """A legal topic name. One that had to be changed ends in a hash, to keep it unique."""
        legal = _ILLEGAL.sub("-", name)[:_MAX_STEM_LENGTH]
        if legal != name:
            legal = f"{legal.rstrip('.')}..{hashlib.sha256(name.encode()).hexdigest()[:16]}"
        return self._prefix + legal
