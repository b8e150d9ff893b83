"""The rules of `tenant_concurrency` and `tenant_rate`, as changes to one record for each tenant.

A worker states how many of the tenant's calls it has, instead of adding and subtracting. So a
request whose answer was lost can be made again.
"""

import math

from msgspec import Struct

from postroad.core.prefetch import RATE_HORIZON

POLL_INTERVAL = 0.1
"""How often a worker asks for a slot that another worker has."""
_PRECEDENCE_AFTER = 1.0
"""A worker that has been refused for this long goes first. Otherwise one that has the slots would
keep them for the tenant's whole backlog, while a message waits in the other."""
_WAITER_GRACE = 2.0
"""How long a waiting worker keeps its place after it should have asked again."""


class HeldSlots(Struct, frozen=True, array_like=True):
    """One worker's slots. They lapse at `until`, unless the worker renews them."""

    count: int
    until: float


class WaitingWorker(Struct, frozen=True, array_like=True):
    """A worker that has been refused `since` then. It loses its place in line at `until`."""

    since: float
    until: float


class TenantState(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """A tenant's record. It is stored as JSON, so never remove or rename a field."""

    version: int = 0
    next_start: float = 0
    """The earliest time at which the rate lets another call start."""
    slots: dict[str, HeldSlots] = {}
    waiters: dict[str, WaitingWorker] = {}
    """Like `slots`, this is keyed by the worker's id."""

    @property
    def matters_until(self) -> float:
        """After this time the record limits nothing, and can be deleted."""
        entries: list[HeldSlots | WaitingWorker] = [*self.slots.values(), *self.waiters.values()]
        return max([self.next_start, *(entry.until for entry in entries)])


class TenantLimits(Struct, frozen=True):
    """The limits that apply to each tenant of a queue."""

    concurrency: int | None
    interval: float
    """The seconds between two starts, or 0 without a rate."""
    lease: float


class Grant(Struct, frozen=True):
    """Permission to start `count` calls, the first in `wait` seconds."""

    count: int = 0
    wait: float = 0
    retry_in: float | None = None
    """If fewer were granted than wanted, the seconds after which to ask again. It is infinite if
    this worker has all the slots itself, and so must wait for one of its own calls to end."""


def ask(
    limits: TenantLimits,
    worker: str,
    running: int,
    wanted: int,
    before: TenantState | None,
    now: float,
) -> tuple[TenantState | None, Grant]:
    """Store that the worker has `running` calls, renew their slots, and ask for `wanted` more."""
    state = before or TenantState()
    slots = {name: held for name, held in state.slots.items() if held.until > now}
    waiters = {name: waiter for name, waiter in state.waiters.items() if waiter.until > now}
    own_slots, own_place = slots.pop(worker, None), waiters.pop(worker, None)

    since = own_place.since if own_place else now
    # A worker that has waited longer than this one, and for long enough, goes first.
    gives_way = any(other.since < min(since, now - _PRECEDENCE_AFTER) for other in waiters.values())
    elsewhere = sum(held.count for held in slots.values())
    first_start = max(state.next_start, now)
    grant = _grant(limits, running, elsewhere, wanted, first_start - now, gives_way)

    if limits.concurrency and (count := running + grant.count):
        is_fresh = own_slots is not None and own_slots.until > now + limits.lease * 0.75
        is_same = own_slots is not None and own_slots.count == count
        unchanged = own_slots if is_fresh and is_same else None  # This saves a write.
        slots[worker] = unchanged or HeldSlots(count, now + limits.lease)
    if not grant.count and (place := _keep_place(limits, own_place, grant.retry_in, now)):
        waiters[worker] = place
    has_started = grant.count and limits.interval
    next_start = first_start + grant.count * limits.interval if has_started else state.next_start

    after = TenantState(version=state.version, next_start=next_start, slots=slots, waiters=waiters)
    if after.matters_until <= now:
        return None, grant
    return before if after == before else after, grant


def _grant(
    limits: TenantLimits, running: int, elsewhere: int, wanted: int, wait: float, gives_way: bool
) -> Grant:
    count = 0 if gives_way else wanted
    if limits.concurrency:
        count = min(count, limits.concurrency - running - elsewhere)
    if limits.interval:
        count = min(count, math.floor((RATE_HORIZON - wait) / limits.interval) + 1)
    count = max(count, 0)
    if count == wanted:
        return Grant(count, wait)
    if running + count >= (limits.concurrency or math.inf):
        return Grant(count, wait, math.inf)
    next_start_in = wait + count * limits.interval
    return Grant(count, wait, max(next_start_in - RATE_HORIZON / 2, POLL_INTERVAL))


def _keep_place(
    limits: TenantLimits, place: WaitingWorker | None, retry_in: float | None, now: float
) -> WaitingWorker | None:
    """A refused worker's place among the waiters. It is renewed rarely, to save writes."""
    if retry_in is None or retry_in == math.inf:
        return place
    grace = min(_WAITER_GRACE, limits.lease)
    if place and place.until > now + retry_in + grace / 2:
        return place
    return WaitingWorker(place.since if place else now, now + retry_in + grace)
