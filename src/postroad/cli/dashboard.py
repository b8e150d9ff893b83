"""`postroad dashboard`: serves the dashboard on a port of its own."""

from typing import TYPE_CHECKING, Annotated

import typer

from postroad.cli.options import (
    URLs,
    flag,
    option,
)
from postroad.cli.output import print_stderr
from postroad.core.urls import ConnectionURLs
from postroad.dashboard import _require_extra

if TYPE_CHECKING:
    from postroad.dashboard.server import DashboardServer

DEFAULT_PORT = 8700

Port = Annotated[
    int, typer.Option("--port", min=0, max=65_535, help="The dashboard's port. 0 takes a free one.")
]


def dashboard(
    host: str = option("--host", "Any but loopback needs POSTROAD_DASHBOARD_TOKEN.", "127.0.0.1"),
    port: Port = DEFAULT_PORT,
    read_only: bool = flag("--read-only", "Allow no action."),
    *,
    urls: URLs,
) -> None:
    """Serve the dashboard: queues, findings, dead letters, workers and traces."""
    open_dashboard(urls, port, host, read_only).run()


def open_dashboard(
    urls: ConnectionURLs, port: int, host: str = "127.0.0.1", read_only: bool = False
) -> "DashboardServer":
    """Start listening and print the URL. Requests are answered once the caller calls `run`."""
    _require_extra()
    from postroad.dashboard.server import DashboardServer

    server = DashboardServer(urls, host, port, read_only)
    print_stderr(f"The dashboard is at {server.url}")
    return server
