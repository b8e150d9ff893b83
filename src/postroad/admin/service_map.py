"""The service map: which app publishes and handles which events and tasks."""

from collections import defaultdict
from dataclasses import dataclass, field

from postroad.client.connections import Connections
from postroad.ports.store import PUBLISHERS


@dataclass
class AppRole:
    """What one app publishes, subscribes to and runs."""

    publishes: list[str] = field(default_factory=list)
    handles: list[tuple[str, str]] = field(default_factory=list)
    """Pairs of an event's name and the queue that receives it."""
    tasks: list[str] = field(default_factory=list)


async def read_roles(connections: Connections) -> dict[str, AppRole]:
    """Return each app's role. Publishers come from history, so they need a store."""
    found: dict[str, AppRole] = defaultdict(AppRole)
    catalog = await connections.connection.broker.inspector.catalog()
    for name, queue in sorted(catalog.queues.items()):
        role = found[name.partition(".")[0]]
        role.handles += ((event.name, name) for event in queue.events)
        if not queue.events:
            role.tasks.append(name)
    if connections.store is not None:
        for mark in sorted((await connections.store.marks(PUBLISHERS)).values):
            app, _, event = mark.partition(" ")
            found[app].publishes.append(event)
    return dict(sorted(found.items()))
