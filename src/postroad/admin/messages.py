"""Lists and searches the messages that are in a queue, without disturbing them."""

import math
import time
from collections.abc import AsyncGenerator, Callable, Collection
from contextlib import aclosing
from typing import NamedTuple

from postroad.client.connections import BrokerConnection
from postroad.core.envelope import Envelope
from postroad.core.errors import ConfigError
from postroad.core.specs import QueueSpec
from postroad.core.text import storable
from postroad.ports.broker import Lookup, MessageState, QueuedMessage

PEEK_LIMIT = 100
"""How many messages `peek` lists by default."""
_LONGER_THAN_ANY_LABEL = 1_000


class MessageFilter(NamedTuple):
    """Says which messages to list. A message must meet every condition that is given."""

    key: str | None = None
    label: str | None = None
    """The exact id or key. A broker checks this and `key` much faster than `where`."""
    where: Callable[[Envelope], bool] | None = None

    @property
    def lookup(self) -> Lookup | None:
        if self.key is None and self.label is not None:
            return lookup_of([self.label], self.label)
        return lookup_of((), self.key)

    def matches(self, envelope: Envelope) -> bool:
        return (
            self.key in (None, envelope.key)
            and self.label in (None, envelope.id, envelope.key)
            and (self.where is None or self.where(envelope))
        )


EVERY_MESSAGE = MessageFilter()


class MessagePage(NamedTuple):
    """A part of the messages that match a filter."""

    messages: list[QueuedMessage]
    has_more: bool
    """Whether another message matches after these."""
    timed_out: bool
    """Whether the search was given up before the page was full and the queue had ended."""


def lookup_of(ids: Collection[str], key: str | None) -> Lookup | None:
    """The lookup for what a user has typed, which may hold characters that a database refuses."""
    if not ids and key is None:
        return None
    labels = tuple(storable(each, _LONGER_THAN_ANY_LABEL) for each in ids)
    return Lookup(labels, key and storable(key, _LONGER_THAN_ANY_LABEL))


def peek_refusal(connection: BrokerConnection) -> str | None:
    """Why this broker's messages cannot be listed, or None if they can."""
    if connection.broker.features.peek:
        return None
    return (
        f"The messages on {connection.url} cannot be listed, because this broker counts looking at"
        " a message as delivering it. That would hide it from workers and use up its deliveries."
        " `postroad queues` counts the messages, and `postroad trace` follows one."
    )


async def scan(
    connection: BrokerConnection,
    queue: QueueSpec,
    state: MessageState,
    which: MessageFilter = EVERY_MESSAGE,
) -> AsyncGenerator[list[QueuedMessage], None]:
    """Yield the matching messages in pages, some of which may be empty."""
    if refusal := peek_refusal(connection):
        raise ConfigError(refusal)
    async with aclosing(connection.broker.inspector.peek(queue, state, which.lookup)) as pages:
        async for page in pages:
            yield [message for message in page if which.matches(message.envelope)]


async def read_page(
    connection: BrokerConnection,
    queue: QueueSpec,
    state: MessageState,
    which: MessageFilter = EVERY_MESSAGE,
    *,
    limit: int,
    offset: int = 0,
    timeout: float = math.inf,
) -> MessagePage:
    """Skip `offset` matching messages, and return up to `limit` more.

    After `timeout` seconds, this reads no further and returns what it has found.
    """
    found: list[QueuedMessage] = []
    deadline = time.monotonic() + timeout
    async with aclosing(scan(connection, queue, state, which)) as pages:
        async for page in pages:
            found += page[offset:]
            offset = max(offset - len(page), 0)
            if len(found) > limit:
                return MessagePage(found[:limit], has_more=True, timed_out=False)
            if time.monotonic() > deadline:
                return MessagePage(found, has_more=False, timed_out=True)
    return MessagePage(found, has_more=False, timed_out=False)
