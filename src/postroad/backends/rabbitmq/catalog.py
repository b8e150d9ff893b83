"""What has been declared, since AMQP cannot list it: a stream with an entry for each change."""

import asyncio
from collections.abc import Sequence
from contextlib import aclosing, suppress

import msgspec
from msgspec import Struct

from postroad.backends.rabbitmq import layout
from postroad.backends.rabbitmq.channel import NOT_FOUND, Refused
from postroad.backends.rabbitmq.link import Line
from postroad.backends.rabbitmq.publisher import Publisher
from postroad.backends.rabbitmq.streams import Stream
from postroad.backends.shared.records import Versioned, check_version, merged
from postroad.core.errors import QueueFull
from postroad.core.specs import EventSpec, QueueSpec


class Entry(Struct, omit_defaults=True):
    """One change. Fields are only ever added."""

    version: int
    claimed: QueueSpec | None = None
    """About to be built. The first claim on a name fixes its shape."""
    built: QueueSpec | None = None
    """Complete and safe to send to, with its history copied."""
    removing: str | None = None
    """No longer complete, but listed until its last part is gone."""
    removed: str | None = None
    caught_up: str | None = None
    """A history queue that has been worked off and deleted."""
    event: EventSpec | None = None
    tiers: int = 0
    """So many delay tiers are safe to send to."""


def shape(queue: QueueSpec) -> int | None:
    """What cannot change while a queue exists: its partitions, if it is ordered."""
    return queue.partitions if queue.ordered else None


class Contents:
    def __init__(self) -> None:
        self.queues: dict[str, QueueSpec] = {}
        self.built: set[str] = set()
        self.histories: set[str] = set()
        self.events: dict[str, EventSpec] = {}
        self.tiers = 0

    def apply(self, entry: Entry) -> None:
        if entry.claimed:
            self.queues.setdefault(entry.claimed.name, entry.claimed)
        if entry.built:
            self._note_built(entry.built)
        if entry.removing:
            self.built.discard(entry.removing)
        if entry.removed and (queue := self.queues.pop(entry.removed, None)):
            self.histories.difference_update(layout.histories(queue))
        if entry.caught_up:
            self.histories.discard(entry.caught_up)
        if entry.event:
            self.events[entry.event.name] = entry.event
        self.tiers = max(self.tiers, entry.tiers)

    def _note_built(self, queue: QueueSpec) -> None:
        known = self.queues.get(queue.name, queue)
        if shape(known) == shape(queue):
            self.queues[queue.name] = merged(known, queue)
            if queue.name not in self.built:
                self.built.add(queue.name)
                self.histories.update(layout.histories(known))


class StoredCatalog:
    def __init__(self, line: Line, publisher: Publisher) -> None:
        self._address = line.address
        self._stream = Stream(layout.CATALOG, line, publisher)
        self._using = asyncio.Lock()
        self.contents = Contents()
        """As of the last reading, with what this process has recorded since."""

    async def read(self, *, exact: bool = False) -> Contents:
        async with self._using:
            contents = Contents()
            try:
                async with aclosing(self._stream.read("first", exact=exact)) as pages:
                    async for page in pages:
                        for message in page:
                            self._apply(message.body, contents)
            except QueueFull:  # Blocked, so nothing has been added that we could have missed.
                return self.contents
            except Refused as refusal:
                if refusal.code != NOT_FOUND:
                    raise
            self.contents = contents
            return contents

    async def record(self, entries: Sequence[Entry]) -> None:
        if entries:
            async with self._using:
                await self._stream.append([msgspec.json.encode(entry) for entry in entries])
                for entry in entries:
                    self.contents.apply(entry)

    def _apply(self, record: bytes, contents: Contents) -> None:
        with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):  # Not one of ours.
            version = msgspec.json.decode(record, type=Versioned).version
            check_version(f"The topology on {self._address}", version, layout.VERSION)
            contents.apply(msgspec.json.decode(record, type=Entry))
