"""The names of topics and groups. No name of a user's has two dots in a row, so none collide."""

import hashlib
import re
from typing import NamedTuple

from postroad.core.specs import EventSpec, QueueSpec

VERSION = 1
QUEUE_RETENTION = 7 * 86_400.0
"""No longer than Kafka remembers an idle group's offsets, or handled messages would come again."""
DEAD_RETENTION = 30 * 86_400.0
DELAY_TIERS = 8

_LONGEST_STEM = 180
_ILLEGAL = re.compile(r"[^A-Za-z0-9._-]")


class Slot(NamedTuple):
    """A partition of a topic."""

    topic: str
    number: int


class Topic(NamedTuple):
    name: str
    partitions: int
    retention: float | None
    """None is for ever."""


class Topics(NamedTuple):
    """A queue's topics, by name."""

    lead: str
    """The one whose partitions the group shares out: a subscription's log, or else `own`."""
    own: str
    delay: str
    dead: str

    @property
    def consumed(self) -> list[str]:
        return list(dict.fromkeys([self.lead, self.own, self.delay]))


class Layout:
    def __init__(self, namespace: str) -> None:
        self._prefix = namespace and f"{namespace}..."
        self.catalog = Topic(f"{self._prefix}postroad..catalog", 1, None)
        self.reader_group = f"{self._prefix}postroad:reader"

    def log(self, event: EventSpec) -> Topic:
        return Topic(self._stem(event.topic), event.partitions, event.retention)

    def topics(self, queue: QueueSpec) -> Topics:
        stem = self._stem(queue.name)
        own = f"{stem}..queue"
        lead = self._stem(queue.events[0].topic) if queue.events else own
        return Topics(lead, own, f"{stem}..delay", f"{stem}..dead")

    def owned_by(self, queue: QueueSpec, partitions: int) -> list[Topic]:
        topics = self.topics(queue)
        return [
            Topic(topics.own, partitions, QUEUE_RETENTION),
            Topic(topics.delay, DELAY_TIERS, QUEUE_RETENTION),
            Topic(topics.dead, 1, DEAD_RETENTION),
        ]

    def group(self, queue: str) -> str:
        return f"{self._prefix}{queue}"

    def reports(self, queue: str, holder: str) -> str:
        """A group with no members, whose offsets only that holder writes."""
        return f"{self.group(queue)}:holder:{holder}"

    def _stem(self, name: str) -> str:
        legal = _ILLEGAL.sub("-", name)[:_LONGEST_STEM]
        if legal != name:
            legal = f"{legal.rstrip('.')}..{hashlib.sha256(name.encode()).hexdigest()[:16]}"
        return self._prefix + legal
