"""Loading the apps that a command names as `MODULE:APP`, and `postroad asyncapi`."""

import sys
from contextlib import redirect_stdout

from postroad.admin.asyncapi import describe
from postroad.cli.options import argument
from postroad.cli.output import print_json
from postroad.client.connections import Connections
from postroad.client.registry import Registry
from postroad.core.specs import QueueSpec
from postroad.core.text import to_json
from postroad.core.urls import ConnectionURLs
from postroad.worker.loading import load_registry
from postroad.worker.process.launch import import_path


def asyncapi(app: str = argument("MODULE:APP", "Such as shop.billing:app.")) -> None:
    """Print an app's tasks and events as an AsyncAPI 3 document, in JSON."""
    sys.path[:] = import_path()
    with redirect_stdout(sys.stderr):  # What the app's modules print must stay out of the JSON.
        registry = load_registry(app)
    print_json(to_json(describe(registry, app.partition(":")[0])))


def connect_with_apps(
    targets: list[str], urls: ConnectionURLs
) -> tuple[Connections, list[QueueSpec], list[Registry]]:
    """Return the connections of the first app, the queues that the apps declare, and the apps.

    `urls` overrides the apps' own URLs. With no app, it is used alone.
    """
    sys.path[:] = import_path()
    registries = [load_registry(target) for target in targets]
    for registry in registries:
        registry.override(urls)
    declared = [handler.spec for registry in registries for handler in registry.handlers.values()]
    return registries[0].connections() if registries else Connections(urls), declared, registries
