"""`debounce`: deciding which of a key's messages runs, and when.

Senders take no part. A worker notes each message in its key's record and snoozes it, so a message
is only ever replaced by one that the broker holds. The functions that change the record follow the
rules in `results.transitions`.
"""

import re

from msgspec import Struct
from msgspec.structs import replace

from postroad.core.envelope import Envelope
from postroad.core.results.record import Claim

SENT_AT = "sentat"
"""The header with the time of the send in microseconds. Some brokers keep only milliseconds."""

_MAX_WAITS = 10
"""A key that is never quiet runs after this many times its `debounce`."""
_MAX_REPLACED = 100
_MIN_POLL, _MAX_POLL = 0.2, 5.0

Stamp = tuple[int, str]
"""The time of a send and the id of its message. Stamps compare by age."""


class KeyState(Struct, frozen=True, omit_defaults=True, kw_only=True, gc=False):
    """The record of one key. It is stored as JSON, so never remove or rename a field."""

    version: int = 0
    queue: str
    debounce: float
    pending: Stamp | None = None
    """The latest message that waits. It runs at `due`, unless a later one comes first."""
    due: float = 0
    first: Stamp | None = None
    """The first message since the last run began."""
    deadline: float = 0
    has_caught_up: bool = False
    """Whether `first` has come back from its snooze. Until then, later messages may be queued."""
    replaced: tuple[Stamp, ...] = ()
    """Messages that were replaced while they were in the broker, and may yet come back."""
    started: Stamp | None = None
    claim: Claim | None = None


def stamp_of(envelope: Envelope) -> Stamp:
    sent_at = (envelope.headers or {}).get(SENT_AT, "")
    is_given = re.fullmatch("[0-9]{1,18}", sent_at)
    return int(sent_at) if is_given else round(envelope.published_at * 1e6), envelope.id


def arrive(stamp: Stamp, claim: Claim, state: KeyState, now: float) -> KeyState:
    """A worker has the message. If it may run, the record gets `claim`, counted from now."""
    if state.claim and state.claim.owner == claim.owner:
        return state
    if is_replaced(stamp, state):
        return replace(state, has_caught_up=True) if stamp == state.first else state
    is_retry = stamp == state.started and state.pending is None
    if stamp != state.pending and not is_retry:
        state = _make_pending(stamp, state, now)
        if not (state.has_caught_up and now >= state.deadline):
            return state
    # A higher crash count is the broker's word that the claim's owner has lost this message.
    has_lost_it = state.claim and stamp == state.started and claim.crashes > state.claim.crashes
    if now < state.due or (_is_running(state, now) and not has_lost_it):
        return state
    claim = replace(claim, since=now, until=now + claim.until - claim.since)
    return replace(
        state, pending=None, due=0, first=None, has_caught_up=False, started=stamp, claim=claim
    )


def is_replaced(stamp: Stamp, state: KeyState) -> bool:
    # An older message that arrives after the latest has started is not replaced. Its transaction
    # may have committed late, so that run may not have seen its data.
    return stamp in state.replaced or (state.pending is not None and stamp < state.pending)


def wait_of(state: KeyState, now: float) -> float:
    """How long to snooze a message that is neither replaced nor allowed to run."""
    if state.claim is None or now < state.due or not _is_running(state, now):
        return max(state.due - now, 0)
    return min(max((now - state.claim.since) / 4, _MIN_POLL), _MAX_POLL)


def renew(owner: str, lease: float, state: KeyState, now: float) -> KeyState:
    if state.claim is None or state.claim.owner != owner:
        return state
    return replace(state, claim=replace(state.claim, until=now + lease))


def release(owner: str, state: KeyState, now: float) -> KeyState:
    return replace(state, claim=None) if state.claim and state.claim.owner == owner else state


def _make_pending(stamp: Stamp, state: KeyState, now: float) -> KeyState:
    # The message that started last may still be waiting for a retry.
    older = [each for each in (state.started, state.pending) if each and each < stamp]
    replaced = tuple(dict.fromkeys([*state.replaced, *older]))[-_MAX_REPLACED:]
    if state.pending is None:
        state = replace(state, first=stamp, deadline=now + state.debounce * _MAX_WAITS)
    due = now + state.debounce
    return replace(state, pending=stamp, due=min(due, state.deadline), replaced=replaced)


def _is_running(state: KeyState, now: float) -> bool:
    return state.claim is not None and now < state.claim.until
