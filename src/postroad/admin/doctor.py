"""Reading two snapshots of a deployment as an expert would."""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import get_args

from postroad.admin.diagnoses import diagnose
from postroad.admin.observe import Activity, Snapshot, compare
from postroad.client.connections import Connections
from postroad.core.errors import Unavailable
from postroad.core.specs import QueueSpec
from postroad.core.text import counted, span
from postroad.ports.broker import Finding, Severity

_ABANDONED_AFTER = 86_400.0
_MOST_NAMES = 10

_PAST = (
    "begun|bought|built|caught|chosen|cut|done|drawn|found|frozen|given|held|hidden|kept|left|lost"
    "|made|met|paid|put|read|run|seen|sent|set|shut|sold|spent|split|taken|thrown|won|written|ed"
)
_EVENT_NAME = re.compile(rf".+\..*({_PAST})([_-].+)?")


async def check_settings(connections: Connections) -> list[Finding]:
    findings = await connections.connection.broker.inspector.check_health()
    if not connections.broker_is_store:
        try:
            findings += await connections.store_connection.broker.inspector.check_health()
        except Unavailable:
            return findings  # The snapshots tell of it.
    return findings


def examine(
    connections: Connections,
    earlier: Snapshot,
    later: Snapshot,
    settings: Sequence[Finding],
    declared: Collection[QueueSpec] = (),
) -> list[Finding]:
    """The gravest first. `declared` is all the queues of some apps, as their code has them now."""
    findings = [*settings, *_store(connections, earlier, later), *_workers(earlier, later)]
    current = _current_queues(later, declared)
    for queue in compare(earlier, later):
        findings += _dead_letters(queue)
        if queue.status.paused:
            findings.append(_paused(queue))
        elif queue.consumers == 0 and not queue.status.breaker:
            findings += _unattended(queue, current.get(queue.name.partition(".")[0]))
        else:
            findings += diagnose(queue)
            if connections.features.partitioned:
                findings += _idle_workers(queue)
    findings += _names(declared or later.catalog.queues.values())
    return sorted(findings, key=lambda finding: get_args(Severity).index(finding.severity))


def _current_queues(now: Snapshot, declared: Collection[QueueSpec]) -> dict[str, set[str]]:
    """By app, for those whose code we know of."""
    current: dict[str, set[str]] = {}
    for report in now.reports:
        current.setdefault(report.app, set()).update(report.queues, report.left_out)
    for queue in declared:
        current.setdefault(queue.name.partition(".")[0], set()).add(queue.name)
    return current


def _unattended(queue: Activity, of_its_app: set[str] | None) -> Iterator[Finding]:
    app, age = queue.name.partition(".")[0], queue.status.oldest_age
    waiting = f"{queue.depth:,} ready" + (f", the oldest for {span(age)}" if age else "")
    is_unknown = of_its_app is not None and queue.name not in of_its_app
    evidence = f"{waiting}, and no consumer." + f" {app} has no handler for it." * is_unknown
    if queue.spec.events and (is_unknown or (age or 0) > _ABANDONED_AFTER):
        yield Finding(
            "problem" if queue.depth else "warning",
            "abandoned-subscription",
            "This subscription looks abandoned, and still gets a copy of every event.",
            evidence,
            f"If it is no longer needed, run `postroad remove {queue.name}`. If it is, deploy its"
            " handler.",
            queue.name,
        )
    elif queue.depth and not queue.earlier.consumers:
        yield Finding(
            "problem",
            "no-consumers",
            "Messages wait, and no worker takes them.",
            evidence,
            f"Start a worker of {app} that has this handler: `postroad worker MODULE:APP`. If one"
            " runs, check its broker URL, its --only and its log.",
            queue.name,
        )


def _paused(queue: Activity) -> Finding:
    remedy = f"When it is safe, run `postroad resume {queue.name}`."
    evidence = f"{queue.depth:,} ready."
    return Finding("warning", "paused", "The queue is paused.", evidence, remedy, queue.name)


def _dead_letters(queue: Activity) -> Iterator[Finding]:
    if dead := queue.status.dead:
        new = dead - (queue.earlier.dead or 0)
        yield Finding(
            "problem",
            "dead-letters",
            "Messages were given up, so their work is not done.",
            counted(dead, "dead letter")
            + (f", {new:,} of them in the last {span(queue.seconds)}." if new > 0 else "."),
            f"Read them with `postroad dead list {queue.name}`. Mend the cause and redrive them,"
            " or purge them.",
            queue.name,
        )


def _idle_workers(queue: Activity) -> Iterator[Finding]:
    workers, partitions = max(len(queue.workers), queue.consumers or 0), queue.spec.partitions
    if queue.spec.ordered and workers > partitions:
        yield Finding(
            "warning",
            "more-workers-than-partitions",
            "Some workers get nothing from this queue.",
            f"{workers} workers share {counted(partitions, 'partition')}, each with one owner.",
            "Raise concurrency= instead, or move the handler to a new name with more partitions=.",
            queue.name,
        )


def _workers(earlier: Snapshot, later: Snapshot) -> Iterator[Finding]:
    troubled = {report.identity for report in earlier.reports if report.trouble}
    for report in later.reports:
        if report.trouble and report.identity in troubled:
            yield Finding(
                "problem",
                "worker-in-trouble",
                f"A worker of {report.app} is not consuming.",
                f"{report.process}: {report.trouble}",
                "Read that worker's log.",
            )


def _store(connections: Connections, earlier: Snapshot, later: Snapshot) -> Iterator[Finding]:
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
            "Workers relay it. Start one with this store and broker, or read the log of one.",
        )


def _names(queues: Collection[QueueSpec]) -> Iterator[Finding]:
    tasks = {queue.name for queue in queues if not queue.events and queue.name.count(".") < 2}
    events = {e.name for queue in queues for e in queue.events if not _EVENT_NAME.fullmatch(e.name)}
    for names, rule in (
        (tasks, "A task is model.verb, such as card.charge."),
        (events, "An event is model.verbed, such as order.created."),
    ):
        if names:
            more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
            yield Finding(
                "note",
                "naming",
                "Some names are off the convention.",
                f"{', '.join(sorted(names)[:_MOST_NAMES])}{more}.",
                f"{rule} A new name is a new queue, so let the old one drain.",
            )
