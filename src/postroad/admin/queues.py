"""Finding, measuring, pausing and emptying queues."""

from collections.abc import Callable, Container, Sequence

from msgspec.structs import astuple

from postroad.client.connections import BrokerConnection, Connections
from postroad.core.errors import ConfigError, did_you_mean
from postroad.core.specs import QueueSpec
from postroad.ports.broker import QueueStats
from postroad.ports.store import PAUSES, TICKS
from postroad.telemetry.heartbeats import Heartbeat

Progress = Callable[[int], None]
"""Told how many more messages have been dealt with."""


class QueueStatus(QueueStats):
    """With what the store knows. None if there is no store, or it cannot be reached."""

    paused: bool | None = None
    breaker: str | None = None
    """Its state while it is not closed in some worker."""


async def find_queue(connection: BrokerConnection, name: str) -> QueueSpec:
    queues = (await connection.broker.inspector.catalog()).queues
    if name not in queues:
        raise ConfigError(
            f"There is no queue {name!r} on {connection.url}."
            + (did_you_mean(name, queues) or " `postroad queues` lists those there are.")
        )
    return queues[name]


def status_of(
    stats: QueueStats, paused: Container[str] | None, reports: Sequence[Heartbeat]
) -> QueueStatus:
    status = QueueStatus(*astuple(stats))
    status.paused = None if paused is None else stats.name in paused
    shares = (report.queues[stats.name] for report in reports if stats.name in report.queues)
    status.breaker = min(filter(None, (share.breaker for share in shares)), default=None)
    return status


async def set_paused(connections: Connections, queue: QueueSpec, paused: bool) -> None:
    store = connections.require_store("Pausing a queue")
    await store.mark(PAUSES, queue.name, "paused" if paused else None)


async def remove_queue(connections: Connections, queue: QueueSpec) -> None:
    await connections.connection.broker.inspector.remove(queue)
    if connections.store is not None:
        for kind in (PAUSES, TICKS):
            await connections.store.mark(kind, queue.name, None)


async def purge_queue(connection: BrokerConnection, queue: QueueSpec, progress: Progress) -> int:
    total = 0
    async for count in connection.broker.inspector.purge(queue):
        total += count
        progress(count)
    return total
