"""`postroad worker`: starts the supervisor, which starts the worker processes."""

import os
import re
from enum import StrEnum

import typer

from postroad.cli.options import URLs, argument, flag, option, parse_address
from postroad.core.durations import to_seconds
from postroad.core.errors import ConfigError
from postroad.core.urls import BrokerURL, ConnectionURLs
from postroad.telemetry.logs import log_to_stderr
from postroad.worker.process.launch import (
    DEFAULT_GRACE,
    Launch,
    import_path,
    open_missing_standard_streams,
)
from postroad.worker.process.supervisor import Monitor, Supervisor


class LogFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


def worker(
    apps: list[str] = argument("MODULE:APP...", "Such as shop.billing:app."),
    processes: int = option("--processes N", "How many to run.", 1, min=1, max=1_024),
    only: list[str] | None = option("--only GLOB", "Take only from queues with such a name."),
    excluded: list[str] | None = option("--except GLOB", "Leave out queues with such a name."),
    threads: int | None = option("--threads N", "The most sync calls at once in a process.", min=1),
    max_memory: str | None = option(
        "--max-memory SIZE", "Replace a process or child that uses more, such as 500M."
    ),
    max_messages: int | None = option(
        "--max-messages N", "Replace a process or child after this many calls.", min=1
    ),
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
        urls=ConnectionURLs(
            urls.broker and BrokerURL(urls.broker).secret,
            urls.store and BrokerURL(urls.store, "store").secret,
        ),
        only=only or [],
        excluded=excluded or [],
        threads=threads,
        max_messages=max_messages,
        max_memory=None if max_memory is None else _to_bytes("--max-memory", max_memory),
        burst=burst,
        grace=to_seconds("--grace", grace),
        json_logs=log_format is LogFormat.JSON,
    )
    open_missing_standard_streams()
    monitor = None if metrics is None else _serve_metrics(metrics, processes)
    log_to_stderr(as_json=launch.json_logs)
    raise typer.Exit(Supervisor(launch, processes, reload, monitor).run())


def _to_bytes(flag: str, text: str) -> int:
    """The unit is required, because other tools read a bare number as bytes, KiB or MiB."""
    size = re.fullmatch(r"(?ai)\s*(\d{1,15}(?:\.\d+)?)\s*([KMGT])(?:i?B|i)?\s*", text)
    if size is None or not float(size[1]):
        raise ConfigError(
            f"{flag} {text!r} is not a size. Give a number above 0 and a unit, such as 500M or"
            " 1.5G. The units K, M, G and T are powers of 1,024."
        )
    return max(int(float(size[1]) * 1024 ** ("KMGT".index(size[2].upper()) + 1)), 1)


def _serve_metrics(address: str, processes: int) -> Monitor:
    from postroad.admin import metrics

    if os.name != "posix":  # Each process reports through an inherited pipe.
        raise ConfigError("--metrics needs a POSIX system. Use `postroad queues --json` here.")
    collector = metrics.MetricsCollector(processes)
    metrics.serve(collector, *parse_address("--metrics", address))
    return collector
