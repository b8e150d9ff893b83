"""The service map: which app publishes and handles which events and tasks."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field

from postroad.admin.existing import read_catalog, store_exists
from postroad.client.connections import Connections
from postroad.core.errors import Unavailable
from postroad.ports.store import PUBLISHERS


@dataclass
class AppRole:
    """What one app publishes, subscribes to and runs."""

    publishes: list[str] = field(default_factory=list)
    handles: list[tuple[str, str]] = field(default_factory=list)
    """Pairs of an event's name and the queue that receives it."""
    tasks: list[str] = field(default_factory=list)


@dataclass
class EventRoute:
    """Who publishes one event, and who handles it."""

    publishers: list[str] = field(default_factory=list)
    queues: list[str] = field(default_factory=list)

    @property
    def subscribers(self) -> list[str]:
        return list(dict.fromkeys(queue.partition(".")[0] for queue in self.queues))


def routes_of(roles: dict[str, AppRole], app: str = "", event: str = "") -> dict[str, EventRoute]:
    """Each event's route by its name. Given an app or an event, return only its connections.

    An app is connected to those who handle what it publishes, and who publish what it handles.
    """
    routes: dict[str, EventRoute] = defaultdict(EventRoute)
    picked = roles.get(app, AppRole())
    published, handled = set(picked.publishes), {name for name, _ in picked.handles}
    for name, role in roles.items():
        for each in role.publishes:
            if app in ("", name) or each in handled:
                routes[each].publishers.append(name)
        for each, queue in role.handles:
            if app in ("", name) or each in published:
                routes[each].queues.append(queue)
    return {name: route for name, route in sorted(routes.items()) if event in ("", name)}


async def read_roles(connections: Connections) -> dict[str, AppRole]:
    """Return each app's role. Publishers come from history, so they need a store that is up."""
    found: dict[str, AppRole] = defaultdict(AppRole)
    catalog = await read_catalog(connections.connection)
    for name, queue in sorted(catalog.queues.items()):
        role = found[name.partition(".")[0]]
        role.handles += ((event.name, name) for event in queue.events)
        if not queue.events:
            role.tasks.append(name)
    with suppress(Unavailable):
        if (store := connections.store) and await store_exists(connections):
            for mark in sorted((await store.marks(PUBLISHERS)).values):
                app, _, event = mark.partition(" ")
                found[app].publishes.append(event)
    return dict(sorted(found.items()))
