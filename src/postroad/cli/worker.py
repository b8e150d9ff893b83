"""`worker`."""

import os
from enum import StrEnum
from typing import Annotated

import typer

from postroad.cli.options import Broker, Store, to_address
from postroad.core.durations import to_seconds
from postroad.core.errors import ConfigError
from postroad.core.urls import BrokerURL, ConnectionURLs
from postroad.telemetry.logs import log_to_stderr
from postroad.worker.process.launch import DEFAULT_GRACE, Launch, import_path
from postroad.worker.process.supervisor import Monitor, Supervisor


class LogFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


def worker(
    apps: Annotated[
        list[str], typer.Argument(metavar="MODULE:APP...", help="Such as shop.billing:app.")
    ],
    processes: Annotated[
        int, typer.Option("--processes", min=1, max=1_024, metavar="N", help="How many to run.")
    ] = 1,
    only: Annotated[
        list[str] | None,
        typer.Option("--only", metavar="GLOB", help="Take only from queues with such a name."),
    ] = None,
    burst: Annotated[
        bool, typer.Option("--burst", help="Exit when nothing is left but far delays.")
    ] = False,
    grace: Annotated[
        str, typer.Option("--grace", metavar="TIME", help="How long handlers get at a stop.")
    ] = f"{DEFAULT_GRACE:g}s",
    reload: Annotated[
        bool, typer.Option("--reload", help="Restart when a Python file below here changes.")
    ] = False,
    metrics: Annotated[
        str | None,
        typer.Option("--metrics", metavar="[HOST:]PORT", help="Serve /metrics and /healthz."),
    ] = None,
    log_format: Annotated[
        LogFormat, typer.Option("--log-format", help="JSON is one object a line.")
    ] = LogFormat.TEXT,
    broker: Broker = None,
    store: Store = None,
) -> None:
    """Run the handlers of one or more apps."""
    if burst and reload:
        raise ConfigError("--burst exits when it is done, and --reload never does. Give one.")
    launch = Launch(
        apps,
        import_path(),
        addresses=ConnectionURLs(
            broker and BrokerURL(broker).secret, store and BrokerURL(store, "store").secret
        ),
        only=only or [],
        burst=burst,
        grace=to_seconds("--grace", grace),
        json_logs=log_format is LogFormat.JSON,
    )
    monitor = None if metrics is None else _serve_metrics(metrics, processes)
    log_to_stderr(as_json=launch.json_logs)
    raise typer.Exit(Supervisor(launch, processes, reload, monitor).run())


def _serve_metrics(address: str, processes: int) -> Monitor:
    from postroad.admin import metrics

    if os.name != "posix":  # Each process reports through an inherited pipe.
        raise ConfigError("--metrics needs a POSIX system. Use `postroad queues --json` here.")
    monitor = metrics.Monitor(processes)
    metrics.serve(monitor, *to_address("--metrics", address))
    return monitor
