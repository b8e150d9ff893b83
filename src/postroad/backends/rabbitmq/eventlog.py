"""Reading a topic's log, and copying it to a subscription that starts in the past."""

import math
from collections.abc import AsyncGenerator
from contextlib import aclosing
from datetime import UTC, datetime

from postroad.backends.rabbitmq import layout
from postroad.backends.rabbitmq.codec import mark_properties, to_envelope, to_properties
from postroad.backends.rabbitmq.link import Line, Link
from postroad.backends.rabbitmq.publisher import Publication, Publisher
from postroad.backends.rabbitmq.streams import Offset, Stream
from postroad.core.envelope import Envelope
from postroad.core.specs import QueueSpec

_CLOCK_SKEW = 600
"""A stream is searched by the broker's clock, but events are chosen by their publishers'."""


class EventLog:
    def __init__(self, line: Line, publisher: Publisher) -> None:
        self._line = line
        self._publisher = publisher

    async def read(
        self, queue: QueueSpec, since: float, until: float
    ) -> AsyncGenerator[list[Envelope], None]:
        names = {event.name for event in queue.events}
        start: Offset = "first"
        if since > _CLOCK_SKEW:
            start = datetime.fromtimestamp(since - _CLOCK_SKEW, UTC)
        for topic in dict.fromkeys(event.topic for event in queue.events):
            stream = Stream(layout.log(topic), self._line, self._publisher)
            moment = since
            async with aclosing(stream.read(start, exact=True)) as pages:
                async for page in pages:
                    events = []
                    for message in page:
                        # A foreign event without a timestamp is as old as the one before it.
                        envelope = to_envelope(message, queue, undated=moment)
                        moment = envelope.published_at
                        if envelope.name in names and since <= moment < until:
                            events.append(envelope)
                    if events:
                        yield events

    async def copy_history(self, queue: QueueSpec, since: float, lock: Link) -> None:
        """The queue must be bound already, so that it gets live whatever this copy ends before."""
        histories = layout.histories(queue)

        def route(event: Envelope) -> Publication:
            target = histories[layout.partition_of(event, queue)] if histories else queue.name
            return Publication("", target, event.body, to_properties(event))

        async with aclosing(self.read(queue, since, math.inf)) as pages:
            async for page in pages:
                lock.check()
                await self._publisher.publish_all([route(event) for event in page])
        lock.check()
        ends = [Publication("", history, b"", mark_properties()) for history in histories]
        await self._publisher.publish_all(ends)
