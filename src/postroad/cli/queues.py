"""The commands on whole queues: `queues`, `pause`, `resume`, `replay`, `purge` and `remove`."""

import sys
import time
from collections.abc import Sequence
from functools import cache

from rich.console import Group, RenderableType
from rich.live import Live
from rich.table import Column
from rich.text import Text

from postroad.admin.queues import (
    QueueStatus,
    find_queue,
    has_workers,
    purge_queue,
    remove_queue,
    set_paused,
)
from postroad.admin.replay import replay_events
from postroad.admin.snapshots import list_queues
from postroad.cli.apps import connect_with_apps
from postroad.cli.options import (
    AsJson,
    Queue,
    URLs,
    Yes,
    flag,
    option,
)
from postroad.cli.output import (
    confirm,
    console,
    print_count,
    print_json,
    print_stderr,
    print_stdout,
    progress,
    table,
)
from postroad.client.connections import BrokerConnection, Connections
from postroad.core.durations import to_period
from postroad.core.errors import MissingDatabase
from postroad.core.specs import QueueSpec
from postroad.core.text import counted, one_line, span, to_json
from postroad.ports.broker import QueueStats
from postroad.runtime import io_thread

_MAX_TENANTS_SHOWN = 5
_WHEN_HELP = "A date, a time such as 2026-03-01T09:30, an age such as 30d, or earliest."


def queues(
    watch: bool = flag("--watch", "Refresh every second."),
    app: list[str] | None = option("--app MODULE:APP", "Use this app's broker and queues too."),
    *,
    urls: URLs,
    as_json: AsJson = False,
) -> None:
    """Show how many messages each queue holds."""
    connections, declared, _ = connect_with_apps(app or [], urls)
    connection = connections.connection
    warn_once = cache(print_stderr)

    def measure() -> list[QueueStatus]:
        try:
            return io_thread.run(list_queues(connections, declared))
        except MissingDatabase as error:  # Scripts may poll this before the first worker starts.
            warn_once(f"Warning: {error}")
            return []

    def view() -> RenderableType:
        stats = measure()
        if not stats:
            return Text(one_line(f"No queues yet on {connection.url}."))
        lines = (line(each) for each in stats for line in (_priorities_line, _tenants_line))
        return Group(stats_table(stats), *filter(None, lines))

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
    def count_cell(count: int | None, style: str = "") -> Text:
        return Text("unknown" if count is None else f"{count:,}", style if count else "dim")

    headings = "Ready", "Unacked", "Delayed", "Dead", "Workers", "Oldest"
    return table(
        [
            Column("Queue", overflow="fold"),
            *(Column(heading, justify="right", no_wrap=True) for heading in headings),
        ],
        [
            (
                Text.assemble(one_line(each.name), (_state_suffix(each), "yellow")),
                count_cell(each.ready),
                count_cell(each.unacked),
                count_cell(each.delayed, "yellow"),
                count_cell(each.dead, "red"),
                count_cell(each.consumers),
                "" if each.oldest_age is None else span(each.oldest_age),
            )
            for each in stats
        ],
    )


def _state_suffix(status: QueueStatus) -> str:
    return (
        " (paused)" if status.paused else f" (breaker {status.breaker})" if status.breaker else ""
    )


def _priorities_line(status: QueueStatus) -> Text | None:
    levels = [f"{level} {ready:,} ready" for level, ready in status.priorities.items() if ready]
    return Text(one_line(f"Priorities of {status.name}: {', '.join(levels)}")) if levels else None


def _tenants_line(status: QueueStatus) -> Text | None:
    """The tenants with the most messages waiting, and those that are at their limit."""
    limited = status.limited_tenants
    names = [*dict.fromkeys([*status.tenants, *limited])][:_MAX_TENANTS_SHOWN]
    entries = []
    for name in names:
        facts = [f"{status.tenants[name]:,} ready"] if name in status.tenants else []
        if name in limited:
            facts.append("at its limit")
        entries.append(f"{name or '(none)'} ({', '.join(facts)})")
    if others := len({*limited} - {*names}):
        entries.append(f"{others:,} more at their limit")
    return Text(one_line(f"Tenants of {status.name}: {', '.join(entries)}")) if entries else None


def pause(queue: Queue, urls: URLs) -> None:
    """Have every worker stop taking from a queue. Running handlers finish, and sends go on."""
    _set_paused(queue, urls, paused=True)
    print_stdout(f"Paused {queue}. Workers stop taking from it within a second.")


def resume(queue: Queue, urls: URLs) -> None:
    """Let workers take from a paused queue again."""
    _set_paused(queue, urls, paused=False)
    print_stdout(f"Resumed {queue}.")


def _set_paused(queue: str, urls: URLs, *, paused: bool) -> None:
    connections = Connections(urls)
    spec = io_thread.run(find_queue(connections.connection, queue))
    io_thread.run(set_paused(connections, spec, paused))
    if not connections.broker_is_store and not io_thread.run(has_workers(connections, spec)):
        print_stderr(
            f"Warning: no running worker of {queue} reports to the store"
            f" {connections.store_connection.url}. Check that the workers use this store."
        )


def replay(
    queue: Queue,
    since: str = option("--since WHEN", _WHEN_HELP, ...),
    until: str | None = option("--until WHEN", _WHEN_HELP),
    *,
    urls: URLs,
    as_json: AsJson = False,
) -> None:
    """Append logged events to a subscription's queue."""
    start, end = to_period(("--since", "--until"), since, until)
    connections = Connections(urls)
    spec = io_thread.run(find_queue(connections.connection, queue))
    with progress("Replaying") as advance:
        count = io_thread.run(replay_events(connections, spec, start, end, advance))
    print_count(as_json, queue, count, f"Replayed {counted(count, 'event')} into {queue}.")


def purge(queue: Queue, yes: Yes = False, *, urls: URLs, as_json: AsJson = False) -> None:
    """Delete the messages that wait in a queue."""
    connections = Connections(urls)
    connection = connections.connection
    spec, stats = find_with_stats(connection, queue)
    waiting = (stats.ready or 0) + (stats.delayed or 0)
    if connections.store is None and not spec.events:
        print_stderr(
            f"Note: if {queue} keeps results or runs steps of workflows, give --store. Otherwise"
            " the deleted messages would count as waiting for ever."
        )
    confirm(f"Delete the {counted(waiting, 'message')} waiting in {queue}?", yes)
    with progress("Deleting", waiting) as advance:
        count = io_thread.run(purge_queue(connections, spec, advance))
    print_count(as_json, queue, count, f"Deleted {counted(count, 'message')} from {queue}.")


def remove(queue: Queue, yes: Yes = False, *, urls: URLs, as_json: AsJson = False) -> None:
    """Delete a queue, with its messages, dead letters and subscription."""
    connections = Connections(urls)
    connection = connections.connection
    spec, stats = find_with_stats(connection, queue)
    held = sum(filter(None, (stats.ready, stats.unacked, stats.delayed)))
    contents = f"{counted(held, 'message')} and {counted(stats.dead or 0, 'dead letter')}"
    confirm(f"Remove {queue}, with {contents}?", yes)
    with progress("Removing", held) as advance:
        io_thread.run(remove_queue(connections, spec, advance))
    if stats.consumers:
        print_stderr(f"Note: a worker still consumes {queue}, and will declare it again.")
    print_count(as_json, queue, held + (stats.dead or 0), f"Removed {queue}, with {contents}.")


def find_with_stats(connection: BrokerConnection, queue: str) -> tuple[QueueSpec, QueueStats]:
    spec = io_thread.run(find_queue(connection, queue))
    return spec, io_thread.run(connection.broker.inspector.stats([spec]))[0]
