"""The doctor's rules about attempts that fail: whether to blame a dependency, a worker or messages.

A queue's depth cannot tell these apart, because failed messages count as delayed. So the rules ask
whether other messages succeed meanwhile, and whether the failed ones do when they are tried again.
"""

import re
from collections.abc import Iterator
from shlex import quote

from postroad.admin.doctor.evidence import QueueEvidence
from postroad.core.text import counted, span
from postroad.ports.broker import Finding
from postroad.telemetry.recent_calls import PendingRetry, Period

_HORIZON = 300.0
_ONGOING = 60.0
"""With no failure for this long, and no retry to come, the failures are over."""
_ENOUGH_ATTEMPTS = 400
"""The share of failures is judged by about this many of the latest attempts."""
_TOLERATED_FAILURES, _TOLERATED_SHARE = 2, 0.04
"""A healthy queue has fewer failures than this number plus this share of its attempts."""
_FEW_MESSAGES, _MANY_MESSAGES = 3, 20
"""When a few messages fail in a row, that may be chance. When many do, it is not."""
_SECONDS_WITHOUT_SUCCESS = 3.0
_REPEATED_ATTEMPT, _LATE_ATTEMPT = 3, 5

_DEPENDENCY_ERROR = re.compile(
    r"connect|timeout|timed out|unavailable|unreachable|refused|network|socket|gaierror|ssl|pipe"
    r"|oserror|urlerror|operationalerror|deadlock|throttl|too many requests|bad gateway"
    r"|server ?error|(http|status)\D{0,12}(5\d\d|429)",
    re.IGNORECASE,
)
"""Errors that say nothing against the message, so that rejecting it would lose good work."""


def check_failures(queue: QueueEvidence) -> Iterator[Finding]:
    """Report at most one finding: the first cause that fits."""
    if queue.last_failure is None:
        return
    retries, frequent = queue.pending_retries, _frequent_failures(queue)
    is_ongoing = bool(retries) or queue.now - queue.last_failure.at < _ONGOING
    repeating = _repeatedly_failing(queue, retries, frequent)
    if is_ongoing and (processes := _failing_workers(queue)):
        yield _some_workers(queue, processes)
    elif is_ongoing and (count := _failed_in_a_row(queue, one_keeps_failing=repeating is not None)):
        yield _outage(queue, count)
    elif repeating:
        yield _same_messages(queue, repeating, frequent)
    elif frequent:
        yield _intermittent(queue, frequent, is_ongoing)
    elif retries and retries[0].attempt >= _LATE_ATTEMPT:
        yield _recovered(queue, retries)


def fails_often(queue: QueueEvidence) -> bool:
    return _frequent_failures(queue) is not None


def describe_last_failure(queue: QueueEvidence) -> str:
    if (last := queue.last_failure) is None:
        return ""
    ago = span(max(queue.now - last.at, 1))
    return f" The latest failure, {ago} ago, with TID {last.tid}: {last.error}"


def _frequent_failures(queue: QueueEvidence) -> Period | None:
    """The longest recent stretch in which more attempts failed than a healthy queue's do."""
    found = None
    for window in queue.windows(_HORIZON):
        if window.failed >= _TOLERATED_FAILURES + _TOLERATED_SHARE * window.attempts:
            found = window
        if window.attempts >= _ENOUGH_ATTEMPTS:
            break
    return found


def _succeeded_at(queue: QueueEvidence) -> float:
    return max((calls.succeeded_at for calls in queue.calls), default=0)


def _failed_in_a_row(queue: QueueEvidence, one_keeps_failing: bool) -> int:
    """How many messages have failed since the last success, or 0 if that may be chance."""
    succeeded_at = _succeeded_at(queue)
    if queue.last_failure is None or queue.last_failure.at < succeeded_at:
        return 0
    counts = [calls.failed_in_a_row for calls in queue.calls]
    if queue.now - succeeded_at < _SECONDS_WITHOUT_SUCCESS:
        counts = [worker.calls.failed_in_a_row if worker.calls else 0 for worker in queue.workers]
        return max(counts) if min(counts, default=0) >= _MANY_MESSAGES else 0
    # Several processes may have tried the same message, so their counts cannot just be added.
    waiting = {retry.id for retry in queue.pending_retries if not retry.amid_successes}
    count = max([*counts, len(waiting)])
    return count if count >= (_MANY_MESSAGES if one_keeps_failing else _FEW_MESSAGES) else 0


def _failing_workers(queue: QueueEvidence) -> list[str]:
    """The processes in which every message fails, if there is another in which they succeed."""
    in_a_row = {
        heartbeat.process: calls.failed_in_a_row
        for heartbeat, worker in zip(queue.live, queue.workers, strict=True)
        if (calls := worker.calls)
    }
    failing = [process for process, count in in_a_row.items() if count >= _MANY_MESSAGES]
    others_succeed = queue.now - _succeeded_at(queue) < _SECONDS_WITHOUT_SUCCESS
    return failing if others_succeed and 0 in in_a_row.values() else []


def _repeatedly_failing(
    queue: QueueEvidence, retries: list[PendingRetry], frequent: Period | None
) -> PendingRetry | None:
    """A message that fails again and again, unless bad luck or an outage explains that."""
    window = frequent or max(queue.windows(_ONGOING), key=lambda w: w.attempts, default=Period(0))
    retries_help = window.retries_succeeded > window.retries_failed / 4
    if retries_help and frequent:
        return None
    attempt = _LATE_ATTEMPT if retries_help else _REPEATED_ATTEMPT
    if window.retries_failed >= _FEW_MESSAGES and not window.retries_succeeded:
        # Several retries have failed, and none has helped, so there is no need to wait for more.
        attempt = 2
    repeated = [retry for retry in retries if retry.attempt >= attempt]
    # With no other message to compare, one that keeps failing is still worth a look.
    is_alone = bool(queue.last_failure and queue.last_failure.at > _succeeded_at(queue))
    is_alone &= len({retry.id for retry in retries}) < _FEW_MESSAGES
    return next((retry for retry in repeated if retry.amid_successes or is_alone), None)


def _some_workers(queue: QueueEvidence, processes: list[str]) -> Finding:
    return Finding(
        "problem",
        "failing",
        "Every attempt fails in some workers, while others succeed.",
        f"It is {len(processes)} of {len(queue.live)} workers, such as {processes[0]}."
        + describe_last_failure(queue),
        "Stop those workers, since they use up attempts. Then compare their code, settings and"
        " network with the others'.",
        queue.name,
    )


def _outage(queue: QueueEvidence, count: int) -> Finding:
    succeeded_at, status = _succeeded_at(queue), queue.activity.status
    since = f"for {span(max(queue.now - succeeded_at, 1))}" if succeeded_at else "lately"
    waiting = f" {status.delayed:,} are delayed." if status.delayed else ""
    return Finding(
        "problem",
        "failing",
        "Every attempt fails, which points at a dependency that is down, or at a deploy.",
        f"At least {count:,} messages have failed in a row, and none has succeeded {since}."
        f"{waiting}{describe_last_failure(queue)}",
        f"Fix the cause, and the retries do the rest. Until then `postroad pause {queue.name}`"
        " saves attempts, as a breaker= would.",
        queue.name,
    )


def _same_messages(queue: QueueEvidence, retry: PendingRetry, frequent: Period | None) -> Finding:
    evidence = (
        (_describe_share(queue, frequent) + " " if frequent else "")
        + f"The message with TID {retry.tid} has failed {retry.attempt} times"
        + (" while others succeeded" if retry.amid_successes else ", and no other has run since")
        + f": {retry.error}"
    )
    remedy = f"`postroad trace {quote(retry.tid)}` shows its attempts. "
    if _DEPENDENCY_ERROR.search(retry.error):
        finding = "The same messages keep failing, on something that they cannot reach."
        remedy += "Bring back what they call, and the retries do the rest."
        return Finding("problem", "failing", finding, evidence, remedy, queue.name)
    remedy += "Fix the handler or the sender, and the retries do the rest."
    finding = "A message fails on every attempt."
    if retry.amid_successes:
        finding = "The same messages keep failing, which points at the messages themselves."
        remedy += " If such a message can never succeed, raise Reject for it."
    return Finding("problem", "poison", finding, evidence, remedy, queue.name)


def _intermittent(queue: QueueEvidence, window: Period, is_ongoing: bool) -> Finding:
    retried = window.retries_succeeded + window.retries_failed
    retries = f" {window.retries_succeeded:,} of {retried:,} retries succeeded." if retried else ""
    finding = "Some attempts fail, and others succeed."
    if window.retries_succeeded and is_ongoing:
        finding = "Some attempts fail and retries succeed, as with an unreliable dependency."
    return Finding(
        "problem" if is_ongoing else "note",
        "failing",
        finding if is_ongoing else "Attempts failed a short while ago.",
        f"{_describe_share(queue, window)}{retries}{describe_last_failure(queue)}",
        "Look at what the error names. Leave the retries on, since they get the work done.",
        queue.name,
    )


def _recovered(queue: QueueEvidence, retries: list[PendingRetry]) -> Finding:
    wait = max(max(retry.due_at for retry in retries) - queue.now, 1)
    return Finding(
        "note",
        "failing",
        "Calls succeed again, and messages that failed earlier wait for their next attempt.",
        f"The last is due in {span(wait)}.{describe_last_failure(queue)}",
        "Nothing needs doing. A lower max_backoff= would shorten such waits.",
        queue.name,
    )


def _describe_share(queue: QueueEvidence, window: Period) -> str:
    return (
        f"{window.failed:,} of {counted(window.attempts, 'attempt')} failed in the last"
        f" {span(max(queue.now - window.since, 1))} ({window.failed / window.attempts:.0%})."
    )
