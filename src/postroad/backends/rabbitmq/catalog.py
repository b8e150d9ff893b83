"""The record of what has been declared, which is needed because AMQP cannot list queues.

It is a stream with one entry for each change. Applying the entries in order gives its contents.
"""

import asyncio
from collections.abc import Sequence
from contextlib import aclosing, suppress

import msgspec
from msgspec import Struct

from postroad.backends.rabbitmq import layout
from postroad.backends.rabbitmq.channel import NOT_FOUND, AMQPRefusal
from postroad.backends.rabbitmq.connection import AMQPConnector
from postroad.backends.rabbitmq.publisher import ConfirmingPublisher
from postroad.backends.rabbitmq.streams import Stream
from postroad.backends.shared.records import Versioned, check_version, merged
from postroad.core.errors import QueueFull
from postroad.core.specs import EventSpec, QueueSpec


class CatalogChange(Struct, omit_defaults=True):
    """One change. Entries are stored, so fields may be added but never renamed or removed."""

    version: int
    claimed: QueueSpec | None = None
    """A queue that is about to be declared. The first claim on a name fixes its shape."""
    built: QueueSpec | None = None
    """A queue that is fully declared, with its history copied, and so is safe to send to."""
    removing: str | None = None
    """A queue that is being deleted. It stays listed until its last part is gone."""
    removed: str | None = None
    caught_up: str | None = None
    """A history queue that has been fully consumed and deleted."""
    event: EventSpec | None = None
    tiers: int = 0
    """How many delay tiers are safe to send to."""


def shape(queue: QueueSpec) -> int | None:
    """What cannot change while a queue exists: its partition count, or None if it is unordered."""
    return queue.partitions if queue.ordered else None


class CatalogContents:
    """The state that results from applying catalog entries in order."""

    def __init__(self) -> None:
        self.queues: dict[str, QueueSpec] = {}
        self.built: set[str] = set()
        self.histories: set[str] = set()
        self.events: dict[str, EventSpec] = {}
        self.tiers = 0

    def apply(self, entry: CatalogChange) -> None:
        if entry.claimed:
            self.queues.setdefault(entry.claimed.name, entry.claimed)
        if entry.built:
            self._apply_built(entry.built)
        if entry.removing:
            self.built.discard(entry.removing)
        if entry.removed and (queue := self.queues.pop(entry.removed, None)):
            self.histories.difference_update(layout.histories(queue))
        if entry.caught_up:
            self.histories.discard(entry.caught_up)
        if entry.event:
            self.events[entry.event.name] = entry.event
        self.tiers = max(self.tiers, entry.tiers)

    def _apply_built(self, queue: QueueSpec) -> None:
        known = self.queues.get(queue.name, queue)
        if shape(known) == shape(queue):
            self.queues[queue.name] = merged(known, queue)
            if queue.name not in self.built:
                self.built.add(queue.name)
                self.histories.update(layout.histories(known))


class RabbitMQCatalog:
    """Reads the catalog stream and appends to it."""

    def __init__(self, connector: AMQPConnector, publisher: ConfirmingPublisher) -> None:
        self._address = connector.address
        self._stream = Stream(layout.CATALOG, connector, publisher)
        self._lock = asyncio.Lock()
        self.contents = CatalogContents()
        """The result of the last read, plus what this process has recorded since."""

    async def read(self, *, exact: bool = False) -> CatalogContents:
        """Read the whole catalog. `exact` is explained at `Stream.read`."""
        async with self._lock:
            contents = CatalogContents()
            try:
                async with aclosing(self._stream.read("first", exact=exact)) as pages:
                    async for page in pages:
                        for message in page:
                            self._apply(message.body, contents)
            # Publishers are blocked, so nobody can have added an entry that we missed.
            except QueueFull:
                return self.contents
            except AMQPRefusal as refusal:
                if refusal.code != NOT_FOUND:
                    raise
            self.contents = contents
            return contents

    async def record(self, entries: Sequence[CatalogChange]) -> None:
        if entries:
            async with self._lock:
                await self._stream.append([msgspec.json.encode(entry) for entry in entries])
                for entry in entries:
                    self.contents.apply(entry)

    def _apply(self, record: bytes, contents: CatalogContents) -> None:
        # A record that Postroad did not write is skipped.
        with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            version = msgspec.json.decode(record, type=Versioned).version
            check_version(f"The topology on {self._address}", version, layout.VERSION)
            contents.apply(msgspec.json.decode(record, type=CatalogChange))
