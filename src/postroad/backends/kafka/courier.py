"""Taking messages to their topics: a log, a queue, one of its delay tiers, or its dead letters."""

import math
import time
from collections.abc import Sequence
from typing import NamedTuple

from postroad.backends.kafka import codec
from postroad.backends.kafka.cluster import Cluster
from postroad.backends.kafka.layout import DELAY_TIERS
from postroad.backends.kafka.producer import Producer, Record
from postroad.backends.kafka.topology import Destination, Topology
from postroad.core.envelope import Envelope
from postroad.core.errors import ConfigError, Unavailable
from postroad.core.outcomes import Dead
from postroad.core.specs import EventSpec

_SHORTEST_STAY = 2.0


class Consignment(NamedTuple):
    destination: Destination
    envelope: Envelope
    due: float | None = None
    attempt: int = 1
    failure: Dead | None = None


class Courier:
    def __init__(self, cluster: Cluster, topology: Topology, producer: Producer) -> None:
        self._cluster = cluster
        self._topology = topology
        self._producer = producer

    async def send(self, consignments: Sequence[Consignment]) -> dict[int, Exception]:
        """Return the errors of those that were refused, by index."""
        unusable: dict[Destination, Exception] = {}
        for destination in dict.fromkeys(each.destination for each in consignments):
            try:
                await self._topology.prepare(destination)
            except ConfigError as error:
                unusable[destination] = error
        refused, records = {}, {}
        for at, each in enumerate(consignments):
            if unusable and each.destination in unusable:
                refused[at] = unusable[each.destination]
            else:
                records[at] = await self._address(each)
        try:
            errors = await self._producer.write(list(records.values()))
        except Unavailable:
            self._topology.doubt()
            raise
        indexes = list(records)
        return refused | {indexes[at]: error for at, error in errors.items()}

    async def _address(self, consignment: Consignment) -> Record:
        destination, envelope, due, attempt, failure = consignment
        if isinstance(destination, EventSpec):
            return codec.to_record(self._cluster.layout.log(destination).name, envelope)
        topics, now = self._cluster.layout.topics(destination), time.time()
        if failure is not None:
            return codec.to_record(topics.dead, envelope, codec.failure_headers(failure), 0)
        headers = codec.attempt_headers(attempt)
        if due is None or due <= now:
            return codec.to_record(topics.own, envelope, headers)
        tier, stay = choose_tier(due - now, len(await self._cluster.replicas(topics.delay)))
        headers |= codec.delay_headers(due, wake=min(now + stay, due))
        return codec.to_record(topics.delay, envelope, headers, tier)


def choose_tier(delay: float, partitions: int) -> tuple[int, float]:
    """The partition to wait in next, and for how long at most.

    All in a tier stay equally long, so none is stuck behind a later one. Only in the first do some
    leave sooner. A topic with too few partitions gets tiers that are further apart.
    """
    tiers = max(1, min(partitions, DELAY_TIERS))
    stays = [_SHORTEST_STAY * 4 ** (tier * math.ceil(DELAY_TIERS / tiers)) for tier in range(tiers)]
    fitting = [tier for tier, stay in enumerate(stays) if stay <= min(delay, 86_400)]
    tier = max(fitting, default=0)
    return tier, stays[tier]
