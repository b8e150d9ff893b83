"""What the figures of one queue mean. Each rule says what it saw and what to do."""

import math
from collections.abc import Iterator

from postroad.admin.observe import Activity
from postroad.core.text import counted, span
from postroad.ports.broker import Finding
from postroad.telemetry.heartbeats import Totals

_ENOUGH_CALLS = 3
_FAILING_SHARE = 0.1
_SLOWDOWN = 2
_NOTICEABLE = 0.02
"""Seconds by which a call must have slowed down."""
_STUCK_TIMES_USUAL = 10
_STUCK_WITHOUT_USUAL = 60.0
_HOARD_SECONDS = 10.0
_MANY_UNACKED = 100
_HEADROOM = 1.25


def diagnose(queue: Activity) -> Iterator[Finding]:
    """For a queue that has workers and is not paused. A cause that is found explains its depth."""
    causes = [*_breaker(queue), *_stuck(queue)] or [*_failing(queue), *_slowing(queue)]
    yield from causes or _falling_behind(queue)
    yield from _hoarding(queue) if queue.workers else _many_unacked(queue)


def _breaker(queue: Activity) -> Iterator[Finding]:
    # One that only waits for a message to try holds nothing back.
    holding = ("open", "probing") if queue.depth else ("open",)
    if tripped := sum(worker.breaker in holding for worker in queue.workers):
        yield Finding(
            "problem",
            "breaker-open",
            "Its breaker is open, so messages wait.",
            f"In {tripped} of {counted(len(queue.workers), 'worker')}, with {queue.depth:,} ready."
            + _last_failure(queue),
            "Mend what the handler depends on. The breaker closes after the next success.",
            queue.name,
        )


def _stuck(queue: Activity) -> Iterator[Finding]:
    calls = [call for worker in queue.workers for call in worker.slowest]
    usual = _all(queue).handling.mean
    limit = _STUCK_WITHOUT_USUAL if usual is None else _STUCK_TIMES_USUAL * usual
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


def _failing(queue: Activity) -> Iterator[Finding]:
    failed, share = queue.recent.count("retried", "dead"), _failing_share(queue.recent)
    if failed < _ENOUGH_CALLS or share < _FAILING_SHARE:
        return
    evidence = (
        f"{counted(failed, 'attempt')} failed in {span(queue.seconds)}, which is {share:.0%}"
        f" against {_failing_share(queue.before):.0%} before. {_depth(queue)}{_last_failure(queue)}"
    )
    if _is_rising(queue):
        yield Finding(
            "problem",
            "failing",
            "Attempts fail while the queue grows, as when a dependency is down.",
            evidence,
            f"Mend the cause. Until then `postroad pause {queue.name}` saves attempts, as a"
            " breaker= would.",
            queue.name,
        )
    else:
        yield Finding(
            "problem",
            "poison",
            "Errors are up while the depth is flat, which points at the messages themselves.",
            evidence,
            "Trace one and mend the handler or its producer. Raise Reject for what can never"
            " succeed, so that it is not retried.",
            queue.name,
        )


def _slowing(queue: Activity) -> Iterator[Finding]:
    now, before = queue.recent.handling, queue.before.handling
    if min(now.count, before.count) < _ENOUGH_CALLS or now.mean is None or before.mean is None:
        return
    if now.mean > max(_SLOWDOWN * before.mean, before.mean + _NOTICEABLE):
        yield Finding(
            "problem" if _is_rising(queue) else "warning",
            "slow-dependency",
            "Handler time is rising, which points at a slow dependency.",
            f"A call takes {span(now.mean)}, against {span(before.mean)} before. {_depth(queue)}",
            "Look at the database or service that the handler calls. More workers would only add"
            " to its load.",
            queue.name,
        )


def _falling_behind(queue: Activity) -> Iterator[Finding]:
    if not _is_rising(queue):
        return
    arriving, mean = queue.done_rate + queue.growth, queue.recent.handling.mean
    evidence = _depth(queue)
    if queue.done_rate and mean is not None:
        evidence += (
            f" {arriving:,.1f}/s arrive, and {counted(len(queue.workers), 'worker')} get through"
            f" {queue.done_rate:,.1f}/s at a steady {span(mean)} a call."
        )
    finding = "Messages arrive faster than they are handled."
    remedy = _more_capacity(queue, arriving)
    yield Finding("problem", "falling-behind", finding, evidence, remedy, queue.name)


def _more_capacity(queue: Activity, arriving: float) -> str:
    if not queue.done_rate:
        return "Add workers, or raise concurrency=. There are no figures yet to say by how much."
    limit = min(worker.rate or math.inf for worker in queue.workers)
    if queue.done_rate > 0.8 * limit:
        return f"Its rate= of {limit:g}/s is the limit. Raise that, or send less."
    workers = len(queue.workers)
    each = queue.done_rate / workers
    needed = max(math.ceil(arriving * _HEADROOM / each), workers + 1)
    remedy = (
        f"Add {counted(needed - workers, 'worker')}, for {needed} in all. What waits now then"
        f" drains in about {span(queue.depth / (needed * each - arriving))}."
    )
    slots = sum(worker.concurrency for worker in queue.workers)
    if queue.spec.ordered and queue.done_rate * (queue.recent.handling.mean or 0) < slots / 2:
        remedy += " But most slots are idle: if a few keys have most messages, use a finer key."
    return remedy


def _hoarding(queue: Activity) -> Iterator[Finding]:
    mean = _all(queue).handling.mean or 0
    worker = max(queue.workers, key=lambda each: each.held / each.concurrency)
    waiting = worker.held - worker.concurrency
    if (seconds := waiting * mean / worker.concurrency) > _HOARD_SECONDS and waiting > 0:
        yield Finding(
            "warning",
            "prefetch-too-high",
            "A worker holds far more than it can start, which other workers cannot take.",
            f"{worker.held:,} unacked in one worker that runs {worker.concurrency} at a time:"
            f" {span(seconds)} of work.",
            "Remove prefetch= so that it follows the handler, or lower it.",
            queue.name,
        )


def _many_unacked(queue: Activity) -> Iterator[Finding]:
    """Without workers' reports, the two causes look alike."""
    unacked = queue.status.unacked or 0
    if _MANY_UNACKED <= unacked == queue.earlier.unacked and queue.growth >= 0:
        yield Finding(
            "warning",
            "many-unacked",
            "Workers hold many messages and seem to finish none.",
            f"{unacked:,} unacked, the same as {span(queue.seconds)} before.",
            "Look for stuck handlers, or remove a high prefetch=.",
            queue.name,
        )


def _is_rising(queue: Activity) -> bool:
    """By more than the jitter of a busy queue that keeps up."""
    return queue.growth * queue.seconds >= max(10, queue.done_rate / 2)


def _depth(queue: Activity) -> str:
    if _is_rising(queue):
        return f"{queue.depth:,} are ready, {queue.growth:,.1f} more each second."
    return f"{queue.depth:,} are ready, after {queue.earlier.ready or 0:,}."


def _all(queue: Activity) -> Totals:
    return Totals.of([queue.before, queue.recent])


def _failing_share(totals: Totals) -> float:
    return totals.count("retried", "dead") / max(totals.count("ok", "retried", "dead"), 1)


def _last_failure(queue: Activity) -> str:
    last = queue.last_failure
    return f" The latest, with TID {last.tid}: {last.error}" if last else ""
