"""Reading a topic's event log, and copying it to a subscription that starts in the past."""

import math
from collections.abc import AsyncGenerator
from contextlib import aclosing
from datetime import UTC, datetime

from postroad.backends.rabbitmq import layout
from postroad.backends.rabbitmq.codec import marker_properties, to_envelope, to_properties
from postroad.backends.rabbitmq.connection import AMQPConnection, AMQPConnector
from postroad.backends.rabbitmq.publisher import ConfirmingPublisher, Publication
from postroad.backends.rabbitmq.streams import Offset, Stream
from postroad.core.envelope import Envelope
from postroad.core.errors import ConfigError, QueueFull
from postroad.core.specs import QueueSpec

_CLOCK_SKEW = 600
"""Reading starts this many seconds early. A stream is searched by the broker's clock, but events
are selected by their publishers' clocks."""


class RabbitMQEventLog:
    """The streams that keep published events, one for each topic."""

    def __init__(self, connector: AMQPConnector, publisher: ConfirmingPublisher) -> None:
        self._connector = connector
        self._publisher = publisher

    async def read(
        self, queue: QueueSpec, since: float, until: float
    ) -> AsyncGenerator[list[Envelope], None]:
        """Yield pages of the subscription's events with since <= published_at < until."""
        names = {event.name for event in queue.events}
        start: Offset = "first"
        if since > _CLOCK_SKEW:
            start = datetime.fromtimestamp(since - _CLOCK_SKEW, UTC)
        for topic in dict.fromkeys(event.topic for event in queue.events):
            stream = Stream(layout.log(topic), self._connector, self._publisher)
            published_at = since
            async with aclosing(stream.read(start, exact=True)) as pages:
                async for page in pages:
                    events = []
                    for message in page:
                        # A foreign event without a timestamp gets that of the event before it.
                        envelope = to_envelope(message, queue, default_time=published_at)
                        published_at = envelope.published_at
                        if envelope.name in names and since <= published_at < until:
                            events.append(envelope)
                    if events:
                        yield events

    async def copy_history(self, queue: QueueSpec, since: float, lock: AMQPConnection) -> None:
        """Copy past events to a new subscription, for as long as `lock` is held.

        The subscription must already be bound, so that it receives every event that is too late for
        the copy. Each history queue ends with a marker.
        """
        histories = layout.histories(queue)

        def to_publication(event: Envelope) -> Publication:
            target = histories[layout.partition_of(event, queue)] if histories else queue.name
            return Publication("", target, event.body, to_properties(event))

        async with aclosing(self.read(queue, since, math.inf)) as pages:
            async for page in pages:
                lock.check()
                await self._store(queue, [to_publication(event) for event in page])
        lock.check()
        end_markers = [Publication("", history, b"", marker_properties()) for history in histories]
        await self._store(queue, end_markers)

    async def _store(self, queue: QueueSpec, copies: list[Publication]) -> None:
        try:
            await self._publisher.publish_all(copies)
        except QueueFull:
            # Nothing consumes the subscription until the copy is complete, so it would stay full.
            raise ConfigError(
                f"RabbitMQ refused the past events of {queue.name}, as it does at the length limit"
                " of a policy. Raise that limit, or give the subscription a later start=."
            ) from None
