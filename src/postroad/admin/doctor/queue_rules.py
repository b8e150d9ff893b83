"""The doctor's rules about one queue, and the order in which causes are considered."""

from collections.abc import Iterator

from postroad.admin.doctor.backlog_rules import check_backlog, check_slowdown, check_stuck
from postroad.admin.doctor.evidence import QueueEvidence
from postroad.admin.doctor.failure_rules import check_failures, describe_last_failure, fails_often
from postroad.admin.doctor.worker_rules import check_stranded, describe_lost
from postroad.admin.snapshots import QueueActivity
from postroad.core.text import counted, span
from postroad.ports.broker import Finding
from postroad.telemetry.heartbeats import Totals

_ABANDONED_AFTER = 86_400.0
_MAX_PREFETCHED_SECONDS = 10.0
_MANY_UNACKED = 100


def check_queue(
    queue: QueueEvidence, app_queues: set[str] | None, partitioned: bool
) -> Iterator[Finding]:
    """Apply the rules. `app_queues` names the queues that this queue's app handles, if known."""
    activity = queue.activity
    yield from _dead_letters(activity)
    if activity.status.paused:
        yield _paused(activity)
    elif queue.is_restarting:
        yield from check_failures(queue)
    elif queue.is_unattended and not any(worker.breaker for worker in queue.workers):
        yield from _no_consumers(queue, app_queues)
        yield from check_failures(queue)
    else:
        yield from _causes_of_delay(queue)
        yield from check_stranded(queue)
        yield from _prefetch_too_high(queue) if queue.workers else _many_unacked(activity)
        if partitioned:
            yield from _idle_workers(queue)


def _causes_of_delay(queue: QueueEvidence) -> list[Finding]:
    """A specific cause explains a growing queue. Only without one may it need more workers."""
    if breaker := list(_breaker(queue)):
        return breaker
    stuck, failures = list(check_stuck(queue)), list(check_failures(queue))
    slow = [] if _has_problem(stuck) else list(check_slowdown(queue))
    # A rare failure explains no backlog, unless it holds up a key.
    is_held_up = _has_problem(failures) and (fails_often(queue) or queue.activity.spec.ordered)
    backlog = () if stuck or slow or is_held_up else check_backlog(queue)
    return [*stuck, *failures, *slow, *backlog]


def _has_problem(findings: list[Finding]) -> bool:
    return any(finding.severity == "problem" for finding in findings)


def _no_consumers(queue: QueueEvidence, app_queues: set[str] | None) -> Iterator[Finding]:
    activity, app = queue.activity, queue.name.partition(".")[0]
    age = activity.status.oldest_age
    # Only a worker takes back the messages of a dead one, so these stay unacked until one starts.
    stranded = 0 if queue.live else activity.status.unacked or 0
    is_unknown = app_queues is not None and queue.name not in app_queues
    evidence = (
        f"{activity.depth:,} ready"
        + (f", the oldest for {span(age)}" if age else "")
        + (f", {stranded:,} unacked in a worker that is gone" if stranded else "")
        + ", and no consumer."
        + (f" {app} has no handler for it." if is_unknown else describe_lost(queue))
    )
    is_waiting = bool(activity.depth or stranded)
    if activity.spec.events and (is_unknown or (age or 0) > _ABANDONED_AFTER):
        yield Finding(
            "problem" if activity.depth else "warning",
            "abandoned-subscription",
            "This subscription looks abandoned, and still gets a copy of every event.",
            evidence,
            "If it is needed, deploy its handler and start a worker. If not, `postroad remove"
            f" {queue.name}` deletes it with its messages.",
            queue.name,
        )
    elif is_waiting or (queue.lost and not is_unknown):
        yield Finding(
            "problem" if is_waiting else "warning",
            "no-consumers",
            "Messages wait, and no worker takes them." if is_waiting else "Its last worker died.",
            evidence,
            f"Start a worker of {app} that has this handler: `postroad worker MODULE:APP`. If one"
            " runs, check its broker URL, its --only and its log.",
            queue.name,
        )


def _paused(queue: QueueActivity) -> Finding:
    remedy = f"When it is safe, run `postroad resume {queue.name}`."
    evidence = f"{queue.depth:,} ready."
    return Finding("warning", "paused", "The queue is paused.", evidence, remedy, queue.name)


def _dead_letters(queue: QueueActivity) -> Iterator[Finding]:
    if dead := queue.status.dead:
        new = dead - (queue.earlier.dead or 0)
        yield Finding(
            "problem",
            "dead-letters",
            "Messages were given up, so their work is not done.",
            counted(dead, "dead letter")
            + (f", {new:,} of them in the last {span(queue.seconds)}." if new > 0 else "."),
            f"Read them with `postroad dead list {queue.name}`. Fix the cause and redrive them,"
            " or purge them.",
            queue.name,
        )


def _idle_workers(queue: QueueEvidence) -> Iterator[Finding]:
    spec, consumers = queue.activity.spec, queue.activity.status.consumers
    # In a deploy, the workers that stop overlap with their successors.
    workers = sum(not each.trouble for each in queue.live) or consumers or 0
    partitions = spec.partitions
    if spec.ordered and workers > partitions:
        yield Finding(
            "warning",
            "more-workers-than-partitions",
            "Some workers get nothing from this queue.",
            f"{workers} workers share {counted(partitions, 'partition')}, each with one owner.",
            "Raise concurrency= instead, or move the handler to a new name with more partitions=.",
            queue.name,
        )


def _breaker(queue: QueueEvidence) -> Iterator[Finding]:
    depth = queue.activity.depth
    # A probing breaker waits for a message to try. With an empty queue, it holds nothing back.
    holding = ("open", "probing") if depth else ("open",)
    if tripped := sum(worker.breaker in holding for worker in queue.workers):
        yield Finding(
            "problem",
            "breaker-open",
            "Its breaker is open, so messages wait.",
            f"In {tripped} of {counted(len(queue.workers), 'worker')}, with {depth:,} ready."
            + describe_last_failure(queue),
            "Fix what the handler depends on. The breaker closes after the next success.",
            queue.name,
        )


def _prefetch_too_high(queue: QueueEvidence) -> Iterator[Finding]:
    mean = Totals.of([queue.activity.before, queue.activity.recent]).handling.mean or 0
    worker = max(queue.workers, key=lambda each: each.held / each.concurrency)
    # What waits for a limit, a lock or its batch could not start in another worker either.
    at_once = worker.concurrency * worker.batch_size
    next_batch = worker.batch_size if worker.batch_size > 1 else 0
    waiting = worker.held - max(worker.gated, next_batch) - at_once
    if (seconds := waiting * mean / at_once) > _MAX_PREFETCHED_SECONDS and waiting > 0:
        yield Finding(
            "warning",
            "prefetch-too-high",
            "A worker holds far more than it can start, which other workers cannot take.",
            f"{worker.held:,} unacked in one worker that runs {at_once:,} at a time:"
            f" {span(seconds)} of work.",
            "Remove prefetch= so that it follows the handler, or lower it.",
            queue.name,
        )


def _many_unacked(queue: QueueActivity) -> Iterator[Finding]:
    """Without heartbeats, stuck handlers and a high prefetch look alike, so this reports both."""
    unacked = queue.status.unacked or 0
    if _MANY_UNACKED <= unacked == queue.earlier.unacked and queue.growth >= 0:
        yield Finding(
            "warning",
            "many-unacked",
            "Workers hold many messages and seem to finish none.",
            f"{unacked:,} unacked, the same as {span(queue.seconds)} before.",
            "Look for stuck handlers, or remove a high prefetch=. Events that wait for their batch"
            " to fill count too, and are no fault.",
            queue.name,
        )
