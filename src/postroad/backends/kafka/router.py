"""Routing each message to its topic: an event log, a queue, a delay tier or the dead letters."""

import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import confluent_kafka

from postroad.backends.kafka import codec
from postroad.backends.kafka.cluster import Cluster
from postroad.backends.kafka.layout import DELAY_TIERS
from postroad.backends.kafka.producer import ANY_PARTITION, KafkaProducer, ProducerRecord
from postroad.backends.kafka.topology import Destination, KafkaTopology
from postroad.core.envelope import Envelope
from postroad.core.errors import ConfigError, Unavailable
from postroad.core.outcomes import Dead
from postroad.core.specs import EventSpec

_FIRST_TIER_WAIT = 2.0


class RoutedEnvelope(NamedTuple):
    """A message to write, with all that decides its topic and its extra headers."""

    destination: Destination
    envelope: Envelope
    due: float | None = None
    attempt: int = 1
    failure: Dead | None = None
    """If this is set, the message goes to the queue's dead letters."""


class KafkaRouter:
    """Turns messages into records and writes them, creating their topics at first use."""

    def __init__(self, cluster: Cluster, topology: KafkaTopology, producer: KafkaProducer) -> None:
        self._cluster = cluster
        self._topology = topology
        self._producer = producer

    async def send(self, messages: Sequence[RoutedEnvelope]) -> dict[int, Exception]:
        """Store the messages, and return the errors of those that were refused, by index."""
        unusable: dict[Destination, Exception] = {}
        key_partitions = {}
        for destination in dict.fromkeys(each.destination for each in messages):
            try:
                await self._topology.prepare(destination)
                key_partitions[destination] = await self._topology.key_partitions(destination)
            except ConfigError as error:
                unusable[destination] = error
        refused, records = {}, {}
        for at, each in enumerate(messages):
            if unusable and each.destination in unusable:
                refused[at] = unusable[each.destination]
            else:
                records[at] = await self._to_delayed_record(each) or self._to_record(
                    each, key_partitions[each.destination]
                )
        try:
            errors = await self._producer.write(list(records.values()))
        except Unavailable:
            self._topology.forget_prepared()
            raise
        indexes = list(records)
        return refused | {indexes[at]: error for at, error in errors.items()}

    def record_if_prepared(self, message: RoutedEnvelope) -> ProducerRecord | None:
        """An undelayed message's record, or None if its topic is not cached. Any thread may ask."""
        key_partitions = self._topology.cached_key_partitions(message.destination)
        return self._to_record(message, key_partitions) if key_partitions else None

    def _to_record(self, message: RoutedEnvelope, key_partitions: int) -> ProducerRecord:
        destination, envelope, _, attempt, failure = message
        partition = ANY_PARTITION
        if envelope.key is not None:
            partition = confluent_kafka.murmur2(envelope.key.encode(), key_partitions)
        if isinstance(destination, EventSpec):
            return codec.to_record(self._cluster.layout.lead(destination), envelope, {}, partition)
        topics = self._cluster.layout.topics(destination)
        if failure is not None:
            return codec.to_record(topics.dead, envelope, codec.failure_headers(failure), 0)
        return codec.to_record(topics.own, envelope, codec.attempt_headers(attempt), partition)

    async def _to_delayed_record(self, message: RoutedEnvelope) -> ProducerRecord | None:
        """None unless the message has to wait in the queue's delay topic."""
        destination, envelope, due, attempt, failure = message
        now = time.time()
        if due is None or due <= now or failure or isinstance(destination, EventSpec):
            return None
        topic = self._cluster.layout.topics(destination).delay
        tier, wait = choose_tier(due - now, len(await self._cluster.replicas(topic)))
        wake = min(now + wait, due)
        headers = codec.attempt_headers(attempt) | codec.delay_headers(due, wake=wake)
        return codec.to_record(topic, envelope, headers, tier)


def choose_tier(delay: float, partitions: int) -> tuple[int, float]:
    """Return the delay partition for a message's next wait, and how long that wait may last.

    Each partition of the delay topic is a tier. All messages in a tier wait equally long, so none
    is stuck behind one that is due later. Only the first tier lets messages leave early. If the
    topic has too few partitions, the tiers' waiting times are further apart.
    """
    tiers = max(1, min(partitions, DELAY_TIERS))
    waits = [
        _FIRST_TIER_WAIT * 4 ** (tier * math.ceil(DELAY_TIERS / tiers)) for tier in range(tiers)
    ]
    fitting = [tier for tier, wait in enumerate(waits) if wait <= min(delay, 86_400)]
    tier = max(fitting, default=0)
    return tier, waits[tier]
