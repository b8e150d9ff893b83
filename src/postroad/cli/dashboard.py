"""`dashboard`."""

from typing import TYPE_CHECKING, Annotated

import typer

from postroad.cli.options import Broker, Store
from postroad.cli.output import complain
from postroad.core.urls import ConnectionURLs
from postroad.dashboard import _require_extra

if TYPE_CHECKING:
    from postroad.dashboard.server import Server

DEFAULT_PORT = 8700

Port = Annotated[
    int, typer.Option("--port", min=0, max=65_535, help="The dashboard's port. 0 takes a free one.")
]


def dashboard(
    host: Annotated[
        str, typer.Option("--host", help="Any but loopback needs POSTROAD_DASHBOARD_TOKEN.")
    ] = "127.0.0.1",
    port: Port = DEFAULT_PORT,
    read_only: Annotated[bool, typer.Option("--read-only", help="Allow no action.")] = False,
    broker: Broker = None,
    store: Store = None,
) -> None:
    """Serve the dashboard: queues, findings, dead letters, workers and traces."""
    open_dashboard(ConnectionURLs(broker, store), port, host, read_only).run()


def open_dashboard(
    addresses: ConnectionURLs, port: int, host: str = "127.0.0.1", read_only: bool = False
) -> "Server":
    _require_extra()
    from postroad.dashboard.server import Server

    server = Server(addresses, host, port, read_only)
    complain(f"The dashboard is at {server.url}")
    return server
