"""The doctor's rules about why a queue does not drain: slow calls, a limit, or too few workers.

Too few workers is the last cause considered, because adding some makes a slow dependency slower.
"""

import math
from collections.abc import Iterator
from shlex import quote

from postroad.admin.doctor.evidence import QueueEvidence, held_by
from postroad.core.priorities import TURN_EVERY
from postroad.core.text import counted, span
from postroad.ports.broker import Finding, Severity
from postroad.telemetry.heartbeats import RunningCall
from postroad.telemetry.recent_calls import MIN_USUAL_CALLS, PERIOD, Period

_MIN_CALLS = 3
"""With fewer calls than this, a mean time says nothing."""
_STUCK_FACTOR, _STUCK_DEVIATIONS = 10, 6
"""A stuck call takes this many times the usual time, and this many standard deviations more."""
_STUCK_SECONDS = 60.0
"""The limit for a call when no call has ended yet, so that there is no mean to multiply."""
_MIN_GROWTH = 10
_BURST_SECONDS = 10.0
"""A backlog of less work than this may be a burst, which needs no action."""
_STANDING_SECONDS = 20.0
"""A backlog that does not grow counts only once its oldest message has waited this long."""
_LONG_WAIT = 300.0
_FULL_SHARE, _IDLE_SHARE = 0.8, 0.5
"""Slots count as full above the first share of use, and as mostly idle below the second."""
_HEADROOM = 1.25
"""The suggested number of workers can handle this many times the current arrival rate."""


def check_stuck(queue: QueueEvidence) -> Iterator[Finding]:
    usual = queue.usual
    limit = max(_longest_usual_call(queue), queue.activity.seconds)
    if stuck := _calls_longer_than(queue, limit):
        worst = max(stuck, key=lambda call: call.seconds)
        at_standstill = not queue.activity.recent.handling.count
        yield Finding(
            "problem" if usual.calls and (at_standstill or _is_behind(queue)) else "warning",
            "stuck-handlers",
            "Handlers are stuck, and their messages stay unacked.",
            f"{held_by(queue.workers):,} unacked. The longest call has run for"
            f" {span(worst.seconds)}, where "
            + (f"{span(usual.mean)} is usual." if usual.calls else "none has ended yet."),
            f"See what it waits for: `postroad trace {quote(worst.tid)}` names its process. Give"
            " outside calls a timeout, and the handler a lower timeout=.",
            queue.name,
        )


def check_slowdown(queue: QueueEvidence) -> Iterator[Finding]:
    # Calls that share a busy core slow each other down. That is no dependency's fault.
    if queue.usual.calls < _MIN_CALLS or queue.is_cpu_bound:
        return
    is_behind = _is_behind(queue)
    if seconds := _slow_call_time(queue, is_behind):
        yield Finding(
            "problem" if is_behind else "warning",
            "slow-dependency",
            "Calls take much longer than usual, which points at a slow dependency.",
            f"A call takes {span(seconds)}, where {span(queue.usual.mean)} is usual."
            f" {_describe_depth(queue)}",
            "Look at the database or service that the handler calls, and at the latest deploy."
            " More workers would only add to a dependency's load.",
            queue.name,
        )


def check_backlog(queue: QueueEvidence) -> Iterator[Finding]:
    """Explain a backlog that failures and slow calls do not."""
    activity, wait = queue.activity, _oldest_wait(queue)
    is_behind = _is_behind(queue)
    if not is_behind and not (wait > _LONG_WAIT and activity.depth and activity.growth >= 0):
        return

    def finding(severity: Severity, text: str, remedy: str) -> Finding:
        evidence = _describe_depth(queue) + _describe_pace(queue)
        return Finding(severity, "falling-behind", text, evidence, remedy, queue.name)

    is_burst = activity.depth < _BURST_SECONDS * activity.done_rate
    has_room = bool(queue.workers) and queue.busy_share < _FULL_SHARE and not queue.is_cpu_bound
    is_idle = queue.busy_slots < _FULL_SHARE  # Even a single busy key would fill one slot.
    rate = min((worker.rate for worker in queue.workers if worker.rate), default=None)
    if rate and (has_room or activity.done_rate > _FULL_SHARE * rate * queue.batch_size):
        yield finding(
            "problem" if is_behind and wait > _LONG_WAIT else "note",
            f"Messages wait for its rate= of {rate:.3g}/s.",
            "More workers would not help. If the wait is too long, send less, or raise rate= as"
            " far as the dependency allows.",
        )
    elif has_room and any(worker.limits_tenants for worker in queue.workers):
        yield finding(
            "note",
            "Messages wait for their tenant's limit, which holds up no other tenant.",
            "More workers would not help. If the wait is too long, raise tenant_concurrency= or"
            " tenant_rate=. `postroad queues` names the tenants.",
        )
    elif is_idle and queue.batch_size > 1 and any(worker.gated for worker in queue.workers):
        yield finding(
            "note",
            "Events wait while a batch gathers.",
            "More workers would not help. If the wait is too long, lower batch_wait=.",
        )
    elif is_idle and activity.spec.ordered and activity.status.delayed:
        yield finding(
            "note",
            "Messages wait behind one with their key that is snoozed or waits for a retry.",
            "More workers would not help. They go on when that message has ended.",
        )
    elif has_room and activity.spec.ordered and queue.busy_share < _IDLE_SHARE:
        yield finding(
            "problem" if is_behind and not is_burst else "note",
            "Messages wait for earlier ones with their key, while most slots are idle.",
            "More workers would not help. If a few keys have most messages, use a finer key. A"
            " message that is snoozed or waits for a retry also holds up its key.",
        )
    elif _only_low_priority_waits(queue):
        yield finding(
            "warning" if is_behind and wait > _LONG_WAIT else "note",
            "Messages of low priority wait, while the others are handled as they come.",
            "If they must be done sooner, add workers or raise concurrency=.",
        )
    elif not is_behind:
        yield finding(
            "note",
            "Messages wait long for their turn.",
            "If the queue does not drain in time, add workers or raise concurrency=.",
        )
    elif is_burst:
        yield finding(
            "note",
            "Messages arrive faster than they are handled, which so far may be a burst.",
            f"What waits now is {span(activity.depth / activity.done_rate)} of work. Ask again in"
            " a minute.",
        )
    else:
        text = "Messages arrive faster than they are handled."
        if not _is_rising(queue):
            text = "The workers have no time to spare, so the backlog does not drain."
        yield finding("problem", text, _capacity_remedy(queue))


def _only_low_priority_waits(queue: QueueEvidence) -> bool:
    """Whether "low" runs more than its guaranteed turns, so that no higher level has a backlog."""
    recent = max(queue.windows(2 * PERIOD), key=lambda each: each.attempts, default=Period(0))
    return recent.low_priority > 1 + 2 * recent.succeeded / TURN_EVERY


def _capacity_remedy(queue: QueueEvidence) -> str:
    activity, workers = queue.activity, len(queue.workers)
    if not activity.done_rate or not workers:
        return (
            "There are no figures to say why. If the workers' logs show that calls succeed in"
            " their usual time, add workers or raise concurrency=."
        )
    arriving, each = activity.done_rate + activity.growth, activity.done_rate / workers
    needed = max(math.ceil(arriving * _HEADROOM / each), workers + 1)
    remedy = (
        f"Add {counted(needed - workers, 'worker')}, for {needed} in all. What waits now then"
        f" drains in about {span(activity.depth / (needed * each - arriving))}."
    )
    if queue.is_cpu_bound:
        remedy += " Each needs a core: a worker uses all of one, so concurrency= would not help."
    elif queue.usual.calls < MIN_USUAL_CALLS:
        remedy += " But first check that a call should take that long: its usual time is unknown."
    return remedy


def _slow_call_time(queue: QueueEvidence, is_behind: bool) -> float | None:
    """How long calls take now, if that is much longer than usual."""
    usual, slowest = queue.usual, None
    for timing in (window.timing for window in queue.windows()):
        if timing.calls < _MIN_CALLS:
            continue
        if not timing.is_slower_than(usual):
            break
        # A few long calls can be chance. But if the queue also grows, they are the likely cause.
        is_sure = usual.calls >= MIN_USUAL_CALLS and timing.is_surely_slower_than(usual)
        if is_behind or is_sure:
            slowest = max(slowest or 0, timing.mean)
    if slowest is None and is_behind:  # The slow calls may not have ended yet.
        late = _calls_longer_than(queue, _longest_usual_call(queue))
        if len(late) >= min(_MIN_CALLS, max(sum(worker.running for worker in queue.workers), 1)):
            return max(call.seconds for call in late)
    return slowest


def _longest_usual_call(queue: QueueEvidence) -> float:
    if not (usual := queue.usual).calls:
        return _STUCK_SECONDS
    spread = _STUCK_DEVIATIONS * math.sqrt(usual.variance)
    full_batch = queue.batch_size * usual.seconds / usual.messages
    return max(_STUCK_FACTOR * full_batch, usual.mean + spread)


def _calls_longer_than(queue: QueueEvidence, seconds: float) -> list[RunningCall]:
    return [call for worker in queue.workers for call in worker.slowest if call.seconds > seconds]


def _is_behind(queue: QueueEvidence) -> bool:
    """Whether the backlog grows, or is old and does not shrink although messages are handled."""
    activity = queue.activity
    is_standing = (
        _oldest_wait(queue) > _STANDING_SECONDS
        and activity.depth > _BURST_SECONDS * activity.done_rate
        and activity.done_rate * activity.seconds >= _MIN_GROWTH
        and activity.depth >= max(activity.earlier.ready or 0, queue.midway_depth or 0)
    )
    return is_standing or _is_rising(queue)


def _is_rising(queue: QueueEvidence) -> bool:
    """Whether the depth grew by more than it varies in a busy queue, and not in a single jump."""
    activity, midway = queue.activity, queue.midway_depth
    if midway is not None and not (activity.earlier.ready or 0) < midway < activity.depth:
        return False
    return activity.growth * activity.seconds >= max(_MIN_GROWTH, activity.done_rate / 2)


def _oldest_wait(queue: QueueEvidence) -> float:
    """How long the oldest message has waited. Where the broker cannot say, the workers can."""
    return queue.activity.status.oldest_age or queue.activity.recent.broker_wait.mean or 0


def _describe_depth(queue: QueueEvidence) -> str:
    activity = queue.activity
    text = f"{activity.depth:,} are ready, after {activity.earlier.ready or 0:,}."
    if _is_rising(queue):
        text = f"{activity.depth:,} are ready, {activity.growth:,.1f} more each second."
    return text + f" The oldest has waited {span(_oldest_wait(queue))}." * (
        _oldest_wait(queue) >= 1
    )


def _describe_pace(queue: QueueEvidence) -> str:
    activity = queue.activity
    if not activity.done_rate or (mean := activity.recent.handling.mean) is None:
        return ""
    return (
        f" {activity.done_rate + activity.growth:,.1f}/s arrive, and {activity.done_rate:,.1f}/s"
        f" are handled by {counted(len(queue.workers), 'worker')}, at {span(mean)} a call."
    )
