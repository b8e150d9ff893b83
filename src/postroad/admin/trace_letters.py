"""Checks the dead letters in a flow against the broker.

History ends with the attempt that made a dead letter. It does not say whether an operator has
deleted or redriven that letter since.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Collection
from contextlib import aclosing, suppress

from postroad.admin.messages import lookup_of
from postroad.admin.trace import Flow, TracedDelivery
from postroad.client.connections import BrokerConnection
from postroad.core.specs import QueueSpec

_TIMEOUT = 3.0
"""A broker without an index reads all its letters, so the check may have to be given up."""


async def check_letters(connection: BrokerConnection, flow: Flow) -> set[tuple[str, str]]:
    """Correct the states of messages whose letter is gone.

    Returns the queue and id of each letter that was seen to exist.
    """
    dead: dict[str, dict[str, TracedDelivery]] = defaultdict(dict)
    for message in flow.messages:
        for delivery in message.queues:
            if delivery.state == "dead":
                dead[delivery.queue][message.id] = delivery
    seen: set[tuple[str, str]] = set()
    queues = (await connection.broker.inspector.catalog()).queues if dead else {}
    with suppress(TimeoutError):
        async with asyncio.timeout(_TIMEOUT):
            for name, deliveries in dead.items():
                if name not in queues:
                    _mark_gone(deliveries.values())
                elif connection.broker.features.peek:
                    ids = await _check_by_id(connection, queues[name], deliveries)
                    seen |= {(name, id) for id in ids}
                else:
                    await _check_by_count(connection, queues[name], deliveries.values())
    return seen


async def _check_by_id(
    connection: BrokerConnection, queue: QueueSpec, deliveries: dict[str, TracedDelivery]
) -> set[str]:
    inspector, missing = connection.broker.inspector, set(deliveries)
    async with aclosing(inspector.dead_letters(queue, lookup_of(missing, None))) as letters:
        async for page in letters:
            missing -= {letter.envelope.id for letter in page}
    _mark_gone([deliveries[id] for id in missing])
    if missing:
        async with aclosing(inspector.peek(queue, "waiting", lookup_of(missing, None))) as waiting:
            async for messages in waiting:
                for id in missing & {message.envelope.id for message in messages}:
                    deliveries[id].state = "waiting"
    return deliveries.keys() - missing


async def _check_by_count(
    connection: BrokerConnection, queue: QueueSpec, deliveries: Collection[TracedDelivery]
) -> None:
    """Reading this broker's letters would hide them from a redrive, so they are only counted."""
    (stats,) = await connection.broker.inspector.stats([queue])
    counted_until = time.time() - connection.broker.features.count_lag
    if stats.dead == 0:
        _mark_gone([each for each in deliveries if _ended_at(each) < counted_until])


def _ended_at(delivery: TracedDelivery) -> float:
    return max((run.started_at.timestamp() + run.duration for run in delivery.attempts), default=0)


def _mark_gone(deliveries: Collection[TracedDelivery]) -> None:
    for delivery in deliveries:
        delivery.state = "gone"
