"""The doctor's rules about one queue. Each finding gives its evidence and a remedy."""

import math
from collections.abc import Iterator

from postroad.admin.snapshots import QueueActivity
from postroad.core.text import counted, span
from postroad.ports.broker import Finding
from postroad.telemetry.heartbeats import Totals

_ABANDONED_AFTER = 86_400.0
_MIN_CALLS = 3
"""With fewer calls than this, a failure rate or a mean time says nothing."""
_FAILING_SHARE = 0.1
_SLOWDOWN_FACTOR = 2
_MIN_SLOWDOWN_SECONDS = 0.02
_STUCK_FACTOR = 10
_STUCK_SECONDS = 60.0
"""The limit for a call when no call has ended yet, so that there is no mean to multiply."""
_MAX_PREFETCHED_SECONDS = 10.0
_MANY_UNACKED = 100
_HEADROOM = 1.25
"""The suggested number of workers can handle this many times the current arrival rate."""


def check_queue(
    queue: QueueActivity, app_queues: set[str] | None, partitioned: bool
) -> Iterator[Finding]:
    """Apply the rules. `app_queues` names the queues that this queue's app handles, if known."""
    yield from _dead_letters(queue)
    if queue.status.paused:
        yield _paused(queue)
    elif queue.consumers == 0 and not queue.status.breaker:
        yield from _no_consumers(queue, app_queues)
    else:
        # A specific cause explains a growing queue. Without one, there are too few workers.
        causes = [*_breaker(queue), *_stuck(queue)] or [*_failing(queue), *_slowing(queue)]
        yield from causes or _falling_behind(queue)
        yield from _prefetch_too_high(queue) if queue.workers else _many_unacked(queue)
        if partitioned:
            yield from _idle_workers(queue)


def _no_consumers(queue: QueueActivity, app_queues: set[str] | None) -> Iterator[Finding]:
    app, age = queue.name.partition(".")[0], queue.status.oldest_age
    waiting = f"{queue.depth:,} ready" + (f", the oldest for {span(age)}" if age else "")
    is_unknown = app_queues is not None and queue.name not in app_queues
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


def _idle_workers(queue: QueueActivity) -> Iterator[Finding]:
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


def _breaker(queue: QueueActivity) -> Iterator[Finding]:
    # A probing breaker waits for a message to try. With an empty queue, it holds nothing back.
    holding = ("open", "probing") if queue.depth else ("open",)
    if tripped := sum(worker.breaker in holding for worker in queue.workers):
        yield Finding(
            "problem",
            "breaker-open",
            "Its breaker is open, so messages wait.",
            f"In {tripped} of {counted(len(queue.workers), 'worker')}, with {queue.depth:,} ready."
            + _describe_last_failure(queue),
            "Fix what the handler depends on. The breaker closes after the next success.",
            queue.name,
        )


def _stuck(queue: QueueActivity) -> Iterator[Finding]:
    calls = [call for worker in queue.workers for call in worker.slowest]
    usual = _lifetime_totals(queue).handling.mean
    limit = _STUCK_SECONDS if usual is None else _STUCK_FACTOR * usual
    if stuck := [call for call in calls if call.seconds > max(limit, queue.seconds)]:
        worst = max(stuck, key=lambda call: call.seconds)
        held = sum(worker.held for worker in queue.workers)
        at_standstill = not queue.recent.handling.count
        yield Finding(
            "problem" if at_standstill and usual is not None else "warning",
            "stuck-handlers",
            "Handlers are stuck, and their messages stay unacked.",
            f"{held:,} unacked. The longest call has run for {span(worst.seconds)}, where "
            + ("none has ended yet." if usual is None else f"{span(usual)} is usual."),
            f"See what it waits for: `postroad trace {worst.tid}` names its process. Give outside"
            " calls a timeout, and the handler a lower timeout=.",
            queue.name,
        )


def _failing(queue: QueueActivity) -> Iterator[Finding]:
    failed, share = queue.recent.count("retried", "dead"), _failing_share(queue.recent)
    if failed < _MIN_CALLS or share < _FAILING_SHARE:
        return
    evidence = (
        f"{counted(failed, 'attempt')} failed in {span(queue.seconds)}, which is {share:.0%}"
        f" against {_failing_share(queue.before):.0%} before."
        f" {_describe_depth(queue)}{_describe_last_failure(queue)}"
    )
    if _is_rising(queue):
        yield Finding(
            "problem",
            "failing",
            "Attempts fail while the queue grows, as when a dependency is down.",
            evidence,
            f"Fix the cause. Until then `postroad pause {queue.name}` saves attempts, as a"
            " breaker= would.",
            queue.name,
        )
    else:
        yield Finding(
            "problem",
            "poison",
            "Errors are up while the depth is flat, which points at the messages themselves.",
            evidence,
            "Trace one and fix the handler or its producer. Raise Reject for what can never"
            " succeed, so that it is not retried.",
            queue.name,
        )


def _slowing(queue: QueueActivity) -> Iterator[Finding]:
    now, before = queue.recent.handling, queue.before.handling
    if min(now.count, before.count) < _MIN_CALLS or now.mean is None or before.mean is None:
        return
    # A call takes longer for a larger batch, which is no slowdown unless each event does too.
    each_now, each_before = queue.recent.time_per_message or 0, queue.before.time_per_message or 0
    if each_now <= _SLOWDOWN_FACTOR * each_before:
        return
    if now.mean > max(_SLOWDOWN_FACTOR * before.mean, before.mean + _MIN_SLOWDOWN_SECONDS):
        yield Finding(
            "problem" if _is_rising(queue) else "warning",
            "slow-dependency",
            "Handler time is rising, which points at a slow dependency.",
            f"A call takes {span(now.mean)}, against {span(before.mean)} before."
            f" {_describe_depth(queue)}",
            "Look at the database or service that the handler calls. More workers would only add"
            " to its load.",
            queue.name,
        )


def _falling_behind(queue: QueueActivity) -> Iterator[Finding]:
    if not _is_rising(queue):
        return
    arriving, mean = queue.done_rate + queue.growth, queue.recent.handling.mean
    evidence = _describe_depth(queue)
    if queue.done_rate and mean is not None:
        evidence += (
            f" {arriving:,.1f}/s arrive, and {counted(len(queue.workers), 'worker')} get through"
            f" {queue.done_rate:,.1f}/s at a steady {span(mean)} a call."
        )
    finding = "Messages arrive faster than they are handled."
    remedy = _capacity_remedy(queue, arriving)
    yield Finding("problem", "falling-behind", finding, evidence, remedy, queue.name)


def _capacity_remedy(queue: QueueActivity, arriving: float) -> str:
    if not queue.done_rate:
        return "Add workers, or raise concurrency=. There are no figures yet to say by how much."
    limit = min(worker.rate or math.inf for worker in queue.workers)
    if queue.done_rate > 0.8 * limit * queue.workers[0].batch_size:
        return f"Its rate= of {limit:g}/s is the limit. Raise that, or send less."
    workers = len(queue.workers)
    each = queue.done_rate / workers
    needed = max(math.ceil(arriving * _HEADROOM / each), workers + 1)
    remedy = (
        f"Add {counted(needed - workers, 'worker')}, for {needed} in all. What waits now then"
        f" drains in about {span(queue.depth / (needed * each - arriving))}."
    )
    slots = sum(worker.concurrency for worker in queue.workers)
    if queue.spec.ordered and queue.done_rate * (queue.recent.time_per_message or 0) < slots / 2:
        remedy += " But most slots are idle: if a few keys have most messages, use a finer key."
    return remedy


def _prefetch_too_high(queue: QueueActivity) -> Iterator[Finding]:
    mean = _lifetime_totals(queue).handling.mean or 0
    worker = max(queue.workers, key=lambda each: each.held / each.concurrency)
    at_once = worker.concurrency * worker.batch_size
    # A worker gathers its next batch while the others run.
    waiting = worker.held - at_once - (worker.batch_size if worker.batch_size > 1 else 0)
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


def _is_rising(queue: QueueActivity) -> bool:
    """Whether the depth grew by more than it varies in a busy queue that keeps up."""
    return queue.growth * queue.seconds >= max(10, queue.done_rate / 2)


def _describe_depth(queue: QueueActivity) -> str:
    if _is_rising(queue):
        return f"{queue.depth:,} are ready, {queue.growth:,.1f} more each second."
    return f"{queue.depth:,} are ready, after {queue.earlier.ready or 0:,}."


def _lifetime_totals(queue: QueueActivity) -> Totals:
    return Totals.of([queue.before, queue.recent])


def _failing_share(totals: Totals) -> float:
    failed = totals.count("retried", "dead")
    return failed / max(failed + totals.count("ok", "suspended", "snoozed"), 1)


def _describe_last_failure(queue: QueueActivity) -> str:
    last = queue.last_failure
    return f" The latest, with TID {last.tid}: {last.error}" if last else ""
