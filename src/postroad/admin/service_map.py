"""Which app publishes and handles what."""

from collections import defaultdict
from dataclasses import dataclass, field

from postroad.client.connections import Connections
from postroad.ports.store import PUBLISHERS


@dataclass
class Role:
    publishes: list[str] = field(default_factory=list)
    handles: list[tuple[str, str]] = field(default_factory=list)
    """Each event, with the queue that gets it."""
    tasks: list[str] = field(default_factory=list)


async def roles(connections: Connections) -> dict[str, Role]:
    """By app. Publishers are known from history, so only with a store."""
    found: dict[str, Role] = defaultdict(Role)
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
