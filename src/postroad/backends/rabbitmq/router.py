"""Getting messages to their queues: routed, with what they need declared, and confirmed."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from postroad.backends.rabbitmq import layout
from postroad.backends.rabbitmq.channel import Refused
from postroad.backends.rabbitmq.codec import DUE, Headers, failure_headers, to_properties
from postroad.backends.rabbitmq.publisher import Publication, Publisher
from postroad.backends.rabbitmq.topology import Destination, Topology
from postroad.core.envelope import Envelope
from postroad.core.errors import ConfigError
from postroad.core.outcomes import Dead
from postroad.core.specs import EventSpec, QueueSpec


class Consignment(NamedTuple):
    publication: Publication
    destination: Destination
    tiers: int = 0
    """How many delay tiers must exist for it."""


def consign(
    envelope: Envelope,
    destination: Destination,
    due: float | None = None,
    headers: Headers | None = None,
) -> Consignment:
    exchange, tiers = "", 0
    if isinstance(destination, EventSpec):
        exchange, key = destination.name, layout.bucket_key(envelope)
    elif due is not None and (delay := due - time.time()) > 0:
        ticks = layout.ticks_in(delay)
        tiers = ticks.bit_length()
        exchange, key = layout.tier(tiers - 1), layout.delay_key(ticks, destination.name)
        if delay > layout.LONGEST_DELAY:
            headers = {**(headers or {}), DUE: repr(due)}
    elif destination.ordered:
        key = layout.partition(destination.name, layout.partition_of(envelope, destination))
    else:
        key = destination.name
    publication = Publication(exchange, key, envelope.body, to_properties(envelope, headers))
    return Consignment(publication, destination, tiers)


def consign_dead(dead: Dead, queue: QueueSpec) -> Consignment:
    envelope = dead.delivery.envelope
    properties = to_properties(envelope, failure_headers(dead))
    return Consignment(Publication("", layout.dead(queue.name), envelope.body, properties), queue)


class Courier:
    def __init__(self, topology: Topology, publisher: Publisher) -> None:
        self._topology = topology
        self.publisher = publisher

    async def send(self, consignments: Sequence[Consignment]) -> dict[int, Exception]:
        """Return the errors of refused ones, by index. After `Unavailable`, any may be stored."""
        try:
            return await self._try(consignments)
        except Refused:
            # A part was deleted since we last looked, or a message is too large. All go again.
            self._topology.forget()
            return await self._try(consignments)

    async def _try(self, consignments: Sequence[Consignment]) -> dict[int, Exception]:
        refused = await self._prepare(consignments)
        indexes = [index for index in range(len(consignments)) if index not in refused]
        errors = await self.publisher.publish([consignments[at].publication for at in indexes])
        for at, error in errors.items():
            if isinstance(error, Refused):
                raise error
            refused[indexes[at]] = error
        return refused

    async def _prepare(self, consignments: Sequence[Consignment]) -> dict[int, Exception]:
        """A destination that is declared wrongly must not fail sends that only share its batch."""
        destinations = {id(each.destination): each.destination for each in consignments}
        tiers = max((each.tiers for each in consignments), default=0)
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
        wrong = (at for at, each in enumerate(consignments) if each.destination in errors)
        return {at: errors[consignments[at].destination] for at in wrong}
