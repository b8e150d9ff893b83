"""`queues`, `pause`, `resume`, `replay`, `purge` and `remove`."""

import sys
import time
from collections.abc import Sequence
from typing import Annotated

import typer
from rich.console import RenderableType
from rich.live import Live
from rich.table import Column
from rich.text import Text

from postroad.admin import queues as ops
from postroad.admin.observe import look
from postroad.admin.queues import QueueStatus
from postroad.admin.replay import replay as replay_log
from postroad.cli.connecting import connect, connect_with_apps
from postroad.cli.options import AsJson, Broker, Queue, Store, Yes
from postroad.cli.output import (
    complain,
    confirm,
    console,
    print_json,
    progress,
    report,
    say,
    table,
)
from postroad.client.connections import BrokerConnection
from postroad.core.durations import to_period
from postroad.core.specs import QueueSpec
from postroad.core.text import counted, one_line, span, to_json
from postroad.ports.broker import QueueStats
from postroad.runtime import io_thread

_WHEN = "A date, a time such as 2026-03-01T09:30, an age such as 30d, or earliest."


def queues(
    watch: Annotated[bool, typer.Option("--watch", help="Refresh every second.")] = False,
    app: Annotated[
        list[str] | None,
        typer.Option("--app", metavar="MODULE:APP", help="Use this app's broker and queues too."),
    ] = None,
    broker: Broker = None,
    store: Store = None,
    as_json: AsJson = False,
) -> None:
    """Show how many messages each queue holds."""
    connections, declared = connect_with_apps(app or [], broker, store)
    connection = connections.connection

    def measure() -> list[QueueStatus]:
        return list(io_thread.run(look(connections, declared)).queues.values())

    def view() -> RenderableType:
        stats = measure()
        return (
            stats_table(stats) if stats else Text(one_line(f"No queues yet on {connection.url}."))
        )

    if not watch and as_json:
        print_json(to_json(measure()))
    elif not watch:
        console().print(view())
    elif as_json or not sys.stdout.isatty():
        while True:
            if as_json:
                print_json(to_json(measure(), indent=0))
            else:
                console().print(view())
            time.sleep(1)
    else:
        with Live(view(), console=console(), auto_refresh=False) as live:
            while True:
                time.sleep(1)
                live.update(view(), refresh=True)


def stats_table(stats: Sequence[QueueStatus]) -> RenderableType:
    def figure(count: int | None, style: str = "") -> Text:
        return Text("unknown" if count is None else f"{count:,}", style if count else "dim")

    headings = "Ready", "Unacked", "Delayed", "Dead", "Workers", "Oldest"
    return table(
        [
            Column("Queue", overflow="fold"),
            *(Column(heading, justify="right", no_wrap=True) for heading in headings),
        ],
        [
            (
                Text.assemble(one_line(each.name), (_state(each), "yellow")),
                figure(each.ready),
                figure(each.unacked),
                figure(each.delayed, "yellow"),
                figure(each.dead, "red"),
                figure(each.consumers),
                "" if each.oldest_age is None else span(each.oldest_age),
            )
            for each in stats
        ],
    )


def _state(status: QueueStatus) -> str:
    return (
        " (paused)" if status.paused else f" (breaker {status.breaker})" if status.breaker else ""
    )


def pause(queue: Queue, broker: Broker = None, store: Store = None) -> None:
    """Have every worker stop taking from a queue. Running handlers finish, and sends go on."""
    _set_paused(queue, broker, store, paused=True)
    say(f"Paused {queue}. Workers stop taking from it within a second.")


def resume(queue: Queue, broker: Broker = None, store: Store = None) -> None:
    """Let workers take from a paused queue again."""
    _set_paused(queue, broker, store, paused=False)
    say(f"Resumed {queue}.")


def _set_paused(queue: str, broker: str | None, store: str | None, *, paused: bool) -> None:
    connections = connect(broker, store)
    spec = io_thread.run(ops.find_queue(connections.connection, queue))
    io_thread.run(ops.set_paused(connections, spec, paused))


def replay(
    queue: Queue,
    since: Annotated[str, typer.Option("--since", metavar="WHEN", help=_WHEN)],
    until: Annotated[str | None, typer.Option("--until", metavar="WHEN", help=_WHEN)] = None,
    broker: Broker = None,
    store: Store = None,
    as_json: AsJson = False,
) -> None:
    """Append logged events to a subscription's queue."""
    start, end = to_period(("--since", "--until"), since, until)
    connections = connect(broker, store)
    spec = io_thread.run(ops.find_queue(connections.connection, queue))
    with progress("Replaying") as advance:
        count = io_thread.run(replay_log(connections, spec, start, end, advance))
    report(as_json, queue, count, f"Replayed {counted(count, 'event')} into {queue}.")


def purge(
    queue: Queue,
    yes: Yes = False,
    broker: Broker = None,
    store: Store = None,
    as_json: AsJson = False,
) -> None:
    """Delete the messages that wait in a queue."""
    connection = connect(broker, store).connection
    spec, stats = look_up(connection, queue)
    waiting = (stats.ready or 0) + (stats.delayed or 0)
    confirm(f"Delete the {counted(waiting, 'message')} waiting in {queue}?", yes)
    with progress("Deleting", waiting) as advance:
        count = io_thread.run(ops.purge(connection, spec, advance))
    report(as_json, queue, count, f"Deleted {counted(count, 'message')} from {queue}.")


def remove(
    queue: Queue,
    yes: Yes = False,
    broker: Broker = None,
    store: Store = None,
    as_json: AsJson = False,
) -> None:
    """Delete a queue, with its messages, dead letters and subscription."""
    connections = connect(broker, store)
    connection = connections.connection
    spec, stats = look_up(connection, queue)
    held = sum(filter(None, (stats.ready, stats.unacked, stats.delayed)))
    contents = f"{counted(held, 'message')} and {counted(stats.dead or 0, 'dead letter')}"
    confirm(f"Remove {queue}, with {contents}?", yes)
    with progress("Removing", held) as advance:
        io_thread.run(ops.purge(connection, spec, advance))
        io_thread.run(ops.remove(connections, spec))
    if stats.consumers:
        complain(f"Note: a worker still consumes {queue}, and will declare it again.")
    report(as_json, queue, held + (stats.dead or 0), f"Removed {queue}, with {contents}.")


def look_up(connection: BrokerConnection, queue: str) -> tuple[QueueSpec, QueueStats]:
    spec = io_thread.run(ops.find_queue(connection, queue))
    return spec, io_thread.run(connection.broker.inspector.stats([spec]))[0]
