"""`postroad worker`: starts the supervisor, which starts the worker processes."""

import os
from enum import StrEnum

import typer

from postroad.cli.options import URLs, argument, flag, option, parse_address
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
    apps: list[str] = argument("MODULE:APP...", "Such as shop.billing:app."),
    processes: int = option("--processes N", "How many to run.", 1, min=1, max=1_024),
    only: list[str] | None = option("--only GLOB", "Take only from queues with such a name."),
    burst: bool = flag("--burst", "Exit when nothing is left but far delays."),
    grace: str = option("--grace TIME", "How long handlers get at a stop.", f"{DEFAULT_GRACE:g}s"),
    reload: bool = flag("--reload", "Restart when a Python file below here changes."),
    metrics: str | None = option("--metrics [HOST:]PORT", "Serve /metrics and /healthz."),
    log_format: LogFormat = option("--log-format", "JSON is one object a line.", LogFormat.TEXT),
    *,
    urls: URLs,
) -> None:
    """Run the handlers of one or more apps."""
    if burst and reload:
        raise ConfigError("--burst exits when it is done, and --reload never does. Give one.")
    launch = Launch(
        apps,
        import_path(),
        addresses=ConnectionURLs(
            urls.broker and BrokerURL(urls.broker).secret,
            urls.store and BrokerURL(urls.store, "store").secret,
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
    collector = metrics.MetricsCollector(processes)
    metrics.serve(collector, *parse_address("--metrics", address))
    return collector
