"""Finds, pauses, purges and removes queues."""

from collections.abc import Callable, Container, Sequence

from msgspec import field
from msgspec.structs import astuple

from postroad.admin.blobs import release_blobs, unhandled_blobs
from postroad.admin.results import QueueRecords
from postroad.client import schedules
from postroad.client.connections import BrokerConnection, Connections
from postroad.core.errors import ConfigError, did_you_mean
from postroad.core.specs import QueueSpec
from postroad.ports.broker import QueueStats
from postroad.ports.store import (
    LAST_TICKS,
    PAUSES,
    SKIP_RULES,
    SUBSCRIPTIONS,
    TICKS,
    TIMINGS,
    USUAL_TIMES,
)
from postroad.telemetry.heartbeats import Heartbeat, read_heartbeats

Progress = Callable[[int], None]
"""A callback that receives the number of messages processed since its last call."""


def no_progress(count: int) -> None:
    """The `Progress` of a caller that shows none."""


class QueueStatus(QueueStats):
    """The broker's figures for a queue, and what the store knows of it.

    `paused` and `breaker` are None if there is no store, or if it cannot be reached.
    """

    paused: bool | None = None
    breaker: str | None = None
    """"open" or "probing", if any worker's circuit breaker is in that state."""
    tenants: dict[str, int] = field(default_factory=dict)
    """How many messages wait for a turn, for the tenants that have the most, largest first."""
    limited_tenants: list[str] = field(default_factory=list)
    """The tenants whose messages wait for `tenant_concurrency` or `tenant_rate` in a worker."""


async def find_queue(connection: BrokerConnection, name: str) -> QueueSpec:
    await connection.broker.inspector.require_existing()
    queues = (await connection.broker.inspector.catalog()).queues
    if name not in queues:
        raise ConfigError(
            f"There is no queue {name!r} on {connection.url}."
            + (did_you_mean(name, queues) or " `postroad queues` lists those there are.")
        )
    return queues[name]


def has_key(queue: QueueSpec) -> bool:
    """Whether the queue's task, or any of its events, gives messages a key."""
    return queue.ordered or bool(queue.key) or any(event.key for event in queue.events)


def status_of(
    stats: QueueStats, paused: Container[str] | None, heartbeats: Sequence[Heartbeat]
) -> QueueStatus:
    status = QueueStatus(*astuple(stats))
    status.paused = None if paused is None else stats.name in paused
    workers = [each.queues[stats.name] for each in heartbeats if stats.name in each.queues]
    status.breaker = min(filter(None, (worker.breaker for worker in workers)), default=None)
    status.limited_tenants = sorted({name for each in workers for name in each.limited_tenants})
    return status


async def set_paused(connections: Connections, queue: QueueSpec, paused: bool) -> None:
    store = connections.require_store("Pausing a queue")
    await store.mark(PAUSES, queue.name, "paused" if paused else None)


async def has_workers(connections: Connections, queue: QueueSpec) -> bool:
    """Whether any worker of the queue has a heartbeat in this store."""
    heartbeats = await read_heartbeats(connections.require_store("Finding a queue's workers"))
    return any(queue.name in each.queues for each in heartbeats)


async def remove_queue(connections: Connections, queue: QueueSpec, progress: Progress) -> None:
    """Delete a queue from the broker, end its records, and delete its schedules and marks."""
    inspector, records = connections.connection.broker.inspector, QueueRecords(connections, queue)
    await records.check_letters()
    if connections.store is not None:  # These go first, since a tick would bring the queue back.
        await schedules.delete_all(connections.store.records, queue.name)
    await records.remove()
    async for count in inspector.purge(queue):
        progress(count)
    await inspector.remove(queue)
    await records.remove()  # This is for the sends that came in between.
    if connections.store is not None:
        for kind in (PAUSES, TICKS, TIMINGS, LAST_TICKS, SUBSCRIPTIONS, SKIP_RULES, USUAL_TIMES):
            await connections.store.mark(kind, queue.name, None)


async def purge_queue(connections: Connections, queue: QueueSpec, progress: Progress) -> int:
    """Delete the messages that wait in a queue, and return their number."""
    # The blobs are listed first, because a message that is sent later may outlive the purge.
    addresses = await unhandled_blobs(connections.blobs, queue)
    records, total = QueueRecords(connections, queue), 0
    await records.cancel_waiting()
    async for count in connections.connection.broker.inspector.purge(queue):
        total += count
        progress(count)
    await records.cancel_waiting()  # The purge may have deleted sends that came in between.
    await records.forget_purged()
    await release_blobs(connections.blobs, queue, addresses)
    return total
