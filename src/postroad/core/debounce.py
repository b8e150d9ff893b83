"""`debounce`: deciding which of a key's messages runs, and when.

Senders do not touch the store. A worker notes each message in its key's record and snoozes it, so a
message is only ever replaced by one that the broker holds. The functions that change the record
follow the rules in `results.transitions`.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from postroad.core.envelope import NOT_BEFORE, Envelope
from postroad.core.results.record import Claim
from postroad.core.schedule import tick_of

SENT_AT = "sentat"
"""The header with the time of the send in microseconds. Some brokers keep only milliseconds."""
IN_TRANSACTION = "intransaction"
"""The header of a debounced message that was sent in a transaction."""

_MAX_WAITS = 10
"""A key that is never quiet runs after this many times its `debounce`."""
_MAX_REPLACED = 50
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
    """The latest time to which `due` may be put off."""
    has_caught_up: bool = False
    """Whether `first` has come back from its snooze. Until then, later messages may be queued."""
    replaced: tuple[Stamp, ...] = ()
    """The latest messages that were replaced, in order. A snooze or a crash may bring them back."""
    started: Stamp | None = None
    """The message that most recently started to run."""
    overtaken: tuple[Stamp, ...] = ()
    """Messages that are later than `started`, but ran before it because it arrived late."""
    claim: Claim | None = None


class Arrival(NamedTuple):
    """A message that a worker has received."""

    stamp: Stamp
    may_be_late: bool
    """Whether it can reach the broker long after its stamp, as at the commit of a transaction."""
    claim: Claim
    """The claim to store if the message may run. Its `until` is the lease, until it is stored."""


class SendClock:
    """Gives each send of a process a later time than the last, even if the clock stands still."""

    def __init__(self) -> None:
        self._latest = 0

    def header(self, now: float) -> dict[str, str]:
        self._latest = sent_at = max(round(now * 1e6), self._latest + 1)
        return {SENT_AT: str(sent_at)}


def arrival_of(envelope: Envelope, claim: Claim) -> Arrival:
    headers = envelope.headers or {}
    if re.fullmatch("[0-9]{1,18}", sent_at := headers.get(SENT_AT, "")):
        may_be_late = IN_TRANSACTION in headers or NOT_BEFORE in headers
        return Arrival((int(sent_at), envelope.id), may_be_late, claim)
    # Both copies of a tick that is sent twice get the same stamp. The second is skipped as a
    # duplicate, so it must not replace any other message.
    moment = tick_of(envelope.id) or envelope.published_at
    return Arrival((round(moment * 1e6), envelope.id), True, claim)


def arrive(arrivals: Sequence[Arrival], state: KeyState, now: float) -> KeyState:
    """Note the key's messages that a worker has received. If one may run, store its claim."""
    if state.claim and any(each.claim.owner == state.claim.owner for each in arrivals):
        return state
    if any(each.stamp == state.first for each in arrivals) and not state.has_caught_up:
        state = replace(state, has_caught_up=True)
    live = [each for each in arrivals if not is_replaced(each, state)]
    if not live:
        return _note_replaced([each.stamp for each in arrivals], state)
    stamp, _, claim = max(live, key=lambda each: each.stamp)
    # A message that has started may still be waiting for a retry.
    started = [*state.overtaken, state.started]
    others = [*started, state.pending, *(each.stamp for each in arrivals)]
    is_new = stamp != (state.pending or state.started)
    state = _note_replaced([each for each in others if each and each < stamp], state)
    if is_new:
        state = _make_pending(stamp, state, now)
        # The queue's backlog may hold later messages, so this one is snoozed to go behind them.
        # One sent after the deadline need not wait for `first`, which may have been purged.
        if not (state.has_caught_up or stamp[0] > state.deadline * 1e6):
            return state
    # A higher crash count means that the broker has taken this message from the claim's owner.
    has_lost_it = state.claim and stamp == state.started and claim.crashes > state.claim.crashes
    if now < state.due or (_is_running(state, now) and not has_lost_it):
        return state
    claim = replace(claim, since=now, until=now + claim.until)
    overtaken = tuple(each for each in started if each and each > stamp)[:_MAX_REPLACED]
    return replace(_without_pending(state), started=stamp, overtaken=overtaken, claim=claim)


def is_replaced(arrival: Arrival, state: KeyState) -> bool:
    stamp, replaced = arrival.stamp, state.replaced
    if (state.pending is not None and stamp < state.pending) or stamp in replaced:
        return True
    # An older message that first arrives after the latest has started is not replaced, because that
    # run may not have seen its data. But one that is older than all of `replaced` may be a message
    # that was replaced and has since dropped out of that list.
    return len(replaced) >= _MAX_REPLACED and stamp < replaced[0] and not arrival.may_be_late


def expire(stamp: Stamp, state: KeyState, now: float) -> KeyState:
    """Forget a pending message that will not run, so that it replaces no further messages."""
    return _without_pending(state) if stamp == state.pending else state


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


def _note_replaced(stamps: Sequence[Stamp], state: KeyState) -> KeyState:
    replaced = tuple(sorted({*state.replaced, *stamps})[-_MAX_REPLACED:])
    return state if replaced == state.replaced else replace(state, replaced=replaced)


def _make_pending(stamp: Stamp, state: KeyState, now: float) -> KeyState:
    if state.pending is None:
        state = replace(state, first=stamp, deadline=now + state.debounce * _MAX_WAITS)
    return replace(state, pending=stamp, due=min(now + state.debounce, state.deadline))


def _without_pending(state: KeyState) -> KeyState:
    return replace(state, pending=None, due=0, first=None, has_caught_up=False)


def _is_running(state: KeyState, now: float) -> bool:
    return state.claim is not None and now < state.claim.until
