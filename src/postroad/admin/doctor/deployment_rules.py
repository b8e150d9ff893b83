"""The doctor's rules about the deployment as a whole: its broker, its store and its names."""

import re
from collections.abc import Collection, Iterator

from postroad.admin.snapshots import Snapshot
from postroad.client.connections import Connections
from postroad.client.registry import Registry
from postroad.core.concurrency import default_max_threads, max_calls
from postroad.core.specs import QueueSpec
from postroad.core.text import counted, span
from postroad.ports.broker import Finding

_MAX_NAMES = 10

# An event's name should end in a past participle: an irregular one, or any word with "-ed".
_PARTICIPLE_ENDINGS = (
    "begun|bought|built|caught|chosen|cut|done|drawn|found|frozen|given|held|hidden|kept|left|lost"
    "|made|met|paid|put|read|run|seen|sent|set|shut|sold|spent|split|taken|thrown|won|written|ed"
)
_EVENT_NAME = re.compile(rf".+\..*({_PARTICIPLE_ENDINGS})([_-].+)?")


def check_broker(connections: Connections, now: Snapshot) -> Iterator[Finding]:
    """Report a broker that looks like the wrong one."""
    if now.is_unused:
        yield Finding(
            "warning",
            "no-queues",
            "This broker has no queue, so it may not be the one that your apps use.",
            f"Nothing has been declared or sent on {connections.connection.url}.",
            "Check the URL, with its database or virtual host. If it is right, start a worker.",
        )
    if connections.lacks_broker:
        yield Finding(
            "warning",
            "no-broker",
            "There is a store but no broker, so each working folder has queues of its own.",
            f"The store is {connections.store_connection.url}, and the queues here are in"
            f" {connections.connection.url}.",
            "Let those queues drain. Then set POSTROAD_BROKER or App(broker=...) everywhere. It may"
            " be the store's URL.",
        )


def check_store(connections: Connections, earlier: Snapshot, later: Snapshot) -> Iterator[Finding]:
    """Report a store that is missing or down, or an outbox that nobody relays."""
    if connections.store is None:
        yield Finding(
            "note",
            "no-store",
            "Handler times and errors cannot be seen from here.",
            f"Workers report them to the store, and {connections.connection.url} cannot be one.",
            "Set POSTROAD_STORE, for the workers and here.",
        )
    elif later.store_error:
        yield Finding(
            "problem",
            "store-down",
            "The store cannot be reached, so handlers with once= or rate= wait.",
            later.store_error,
            "Bring it back, or check POSTROAD_STORE.",
        )
    elif later.outbox.count and later.outbox.first_seq == earlier.outbox.first_seq:
        yield Finding(
            "problem",
            "outbox-backlog",
            "Committed messages are not reaching the broker.",
            f"{later.outbox.count:,} wait in the outbox, and the first has not moved in"
            f" {span(later.at - earlier.at)}.",
            "Workers relay it. Start one with this store and broker, or read the log of one. It"
            " names the messages that the broker refuses, and those that are for another broker.",
        )


def check_database_connections(now: Snapshot, apps: Collection[Registry]) -> Iterator[Finding]:
    """Report an app whose calls could together open more connections than its database allows.

    For an app of `apps` that has no worker yet, this assumes one process with the default threads.
    """
    processes: dict[tuple[str, int], list[int]] = {}
    for heartbeat in now.heartbeats:
        if limit := heartbeat.connection_limit:
            processes.setdefault((heartbeat.app, limit), []).append(heartbeat.max_calls)
    running = {heartbeat.app for heartbeat in now.heartbeats}
    for app in apps:
        if app.name not in running and app.connection_limit and (limit := app.connection_limit()):
            handlers = app.handlers.values()
            processes[app.name, limit] = [max_calls(handlers, default_max_threads(handlers))]
    for (name, limit), calls in processes.items():
        if sum(calls) > limit:
            yield Finding(
                "warning",
                "too-many-connections",
                f"Under load, the handlers of {name} can use up the database's connections.",
                f"{counted(len(calls), 'worker')} can run {sum(calls):,} calls at once, each with a"
                f" connection, and the database allows {limit:,}.",
                f"Start workers with --threads {max(limit // 2 // len(calls), 1)}, which leaves"
                " half for your other clients. For async and isolated handlers lower concurrency="
                " instead. With a connection pooler in between, ignore this.",
            )


def check_names(queues: Collection[QueueSpec]) -> Iterator[Finding]:
    """Report task and event names that do not follow the convention."""
    tasks = {queue.name for queue in queues if not queue.events and queue.name.count(".") < 2}
    events = {e.name for queue in queues for e in queue.events if not _EVENT_NAME.fullmatch(e.name)}
    for names, rule in (
        (tasks, "A task is model.verb, such as card.charge."),
        (events, "An event is model.verbed, such as order.created."),
    ):
        if names:
            more = f" and {len(names) - _MAX_NAMES} more" if len(names) > _MAX_NAMES else ""
            yield Finding(
                "note",
                "naming",
                "Some names are off the convention.",
                f"{', '.join(sorted(names)[:_MAX_NAMES])}{more}.",
                f"{rule} A new name is a new queue, so let the old one drain.",
            )
