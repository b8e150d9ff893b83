"""From a command's arguments to the broker and the store that they name."""

import sys

from postroad.client.connections import Connections
from postroad.core.specs import QueueSpec
from postroad.core.urls import ConnectionURLs
from postroad.worker.loading import load_registry
from postroad.worker.process.launch import import_path


def connect(broker: str | None, store: str | None) -> Connections:
    return Connections(ConnectionURLs(broker, store))


def connect_with_apps(
    targets: list[str], broker: str | None, store: str | None
) -> tuple[Connections, list[QueueSpec]]:
    """To the first app's broker, if any is given. Also returns all their queues."""
    sys.path[:] = import_path()
    registries = [load_registry(target) for target in targets]
    for registry in registries:
        registry.override(ConnectionURLs(broker, store))
    declared = [handler.spec for registry in registries for handler in registry.handlers.values()]
    return registries[0].connections() if registries else connect(broker, store), declared
