"""Sending a message: choose its exchange and routing key, declare its destination, publish."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from postroad.backends.rabbitmq import layout
from postroad.backends.rabbitmq.channel import AMQPRefusal
from postroad.backends.rabbitmq.codec import (
    DUE,
    Headers,
    event_headers,
    failure_headers,
    to_properties,
)
from postroad.backends.rabbitmq.publisher import ConfirmingPublisher, Publication
from postroad.backends.rabbitmq.topology import Destination, RabbitMQTopology
from postroad.core.envelope import Envelope
from postroad.core.errors import ConfigError
from postroad.core.outcomes import Dead
from postroad.core.specs import EventSpec, QueueSpec


class RoutedMessage(NamedTuple):
    """A message that is ready to publish, with what must be declared before that."""

    publication: Publication
    destination: Destination
    tiers: int = 0
    """How many delay tiers must exist for it."""


def route(
    envelope: Envelope,
    destination: Destination,
    due: float | None = None,
    headers: Headers | None = None,
) -> RoutedMessage:
    """Address a message to its event's exchange, a delay tier, a partition or its queue."""
    exchange, tiers = "", 0
    if isinstance(destination, EventSpec):
        exchange, key = destination.name, layout.bucket_key(envelope)
        headers = {**(headers or {}), **event_headers(envelope)}
    elif due is not None and (delay := due - time.time()) > 0:
        ticks = layout.ticks_in(delay)
        tiers = ticks.bit_length()
        exchange, key = layout.tier(tiers - 1), layout.delay_key(ticks, destination.name)
        headers = {**(headers or {}), DUE: repr(due)}
    elif destination.ordered:
        key = layout.partition(destination.name, layout.partition_of(envelope, destination))
    else:
        key = destination.name
    publication = Publication(exchange, key, envelope.body, to_properties(envelope, headers))
    return RoutedMessage(publication, destination, tiers)


def route_dead(dead: Dead, queue: QueueSpec) -> RoutedMessage:
    """Address a failed message to its queue's dead-letter queue."""
    envelope = dead.delivery.envelope
    properties = to_properties(envelope, failure_headers(dead))
    return RoutedMessage(Publication("", layout.dead(queue.name), envelope.body, properties), queue)


class RabbitMQRouter:
    """Publishes routed messages, after declaring whatever they need."""

    def __init__(self, topology: RabbitMQTopology, publisher: ConfirmingPublisher) -> None:
        self._topology = topology
        self.publisher = publisher

    async def send(self, messages: Sequence[RoutedMessage]) -> dict[int, Exception]:
        """Return the errors of refused messages by index.

        If this raises `Unavailable`, any of the messages may have been stored.
        """
        try:
            return await self._publish(messages)
        except AMQPRefusal:
            # A queue or exchange was deleted after we declared it, or a message is too large.
            # Either way the whole batch is sent again.
            self._topology.clear_cache()
            return await self._publish(messages)

    async def _publish(self, messages: Sequence[RoutedMessage]) -> dict[int, Exception]:
        refused = await self._prepare(messages)
        indexes = [index for index in range(len(messages)) if index not in refused]
        publications = [messages[index].publication for index in indexes]
        errors = await self.publisher.publish(publications)
        for position, error in errors.items():
            if isinstance(error, AMQPRefusal):
                raise error
            refused[indexes[position]] = error
        return refused

    async def _prepare(self, messages: Sequence[RoutedMessage]) -> dict[int, Exception]:
        """Declare the destinations, and return errors by index for those that are misconfigured.

        A misconfigured destination must not fail the other messages in its batch.
        """
        destinations = {id(message.destination): message.destination for message in messages}
        tiers = max((message.tiers for message in messages), default=0)
        try:
            await self._topology.prepare(destinations.values(), tiers)
        except ConfigError:
            if len(destinations) == 1:
                raise
        else:
            return {}
        errors = {}
        for destination in set(destinations.values()):
            try:
                await self._topology.prepare([destination], tiers)
            except ConfigError as error:
                errors[destination] = error
        return {n: errors[m.destination] for n, m in enumerate(messages) if m.destination in errors}
