"""`tenant_concurrency` and `tenant_rate`: a job waits here until the store lets its tenant start.

A waiting job must hold up no other tenant. So the worker fetches one more job for each that waits,
and asks the broker to pass over each tenant that has its share waiting here. A broker that cannot
do that goes on delivering, and the surplus is snoozed until about when it could run.

A tenant's *share* is how many of its jobs could start soon, and so are worth fetching at once.
A *slot* is here one of the tenant's `tenant_concurrency` calls, which all workers share.
"""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from postroad.client.records import Placement, RecordStore
from postroad.core.envelope import new_id
from postroad.core.prefetch import MAX_PREFETCH, RATE_HORIZON, prefetch_depth
from postroad.core.retry import snooze
from postroad.core.rng import rng
from postroad.core.tenant_limits import Grant, TenantLimits, TenantState, ask
from postroad.ports.broker import Features
from postroad.ports.store import Store
from postroad.runtime.loops import SupervisedLoop
from postroad.worker.job import Job
from postroad.worker.local_queue import LocalQueue

_MAX_SHARE = 100
_MAX_SHARES_HELD = 5
"""A tenant's jobs are snoozed beyond this many shares, which is about a second of its work."""
_SHORTEST_CALL = 0.005
"""No call counts as shorter than this, which is about how long handing a slot on takes."""
_MIN_SNOOZE, _MAX_SNOOZE = 1.0, 300.0
_MAX_SLEEP = 1.0
_PRUNE_INTERVAL = 0.5


@dataclass(slots=True)
class _Tenant:
    """One tenant's jobs in this worker. Times are by `time.monotonic()`."""

    name: str
    granted_at: float
    """When a job was last granted a start, or else when the first one arrived."""
    waiting: deque[Job] = field(default_factory=deque)
    granted: list[Job] = field(default_factory=list)
    """The jobs that may start or have started, and have not ended."""
    grant: Grant = field(default_factory=Grant)
    """The store's latest answer."""
    is_limited: bool = False
    """Whether the store has granted fewer starts than were asked for."""
    ask_at: float = 0
    """When to ask for more starts. It is infinite while one of our own calls must end first."""
    stored_slots: int | None = 0
    """How many slots the store has under this worker's name. None after a request that failed."""
    slots_last: float = math.inf
    """For how many seconds after the latest request the store keeps those slots."""
    renew_at: float = math.inf
    """When to renew the stored slots, so that they do not lapse."""


class TenantLimitGate:
    """Limits the tenants of one queue. As a finalizer, it learns that a slot has become free."""

    def __init__(self, store: Store, queue: LocalQueue, features: Features) -> None:
        options = queue.options
        interval = 1 / options.tenant_rate if options.tenant_rate and store.enforces_rates else 0
        self._limits = TenantLimits(options.tenant_concurrency, interval, options.lease)
        self._queue = queue
        self._max_waiting = features.max_unsettled // 2 if features.max_unsettled else MAX_PREFETCH
        """How many jobs may wait for their limits, and still leave room for other tenants."""
        self._options_without_prefetch = replace(options, prefetch=None)
        self._records = RecordStore(store.records, TenantState, self._placement)
        self._worker_id = new_id()
        self._tenants: dict[str, _Tenant] = {}
        """Ordered by their last grants, so that the tenant that has waited longest asks first."""
        self._awaiting_start: set[Job] = set()
        """The granted jobs whose start time has not come yet."""
        self._grantable = 0
        """How many more jobs the present request may be granted, over all tenants."""
        self._snoozed_until: dict[str, float] = {}
        """When each tenant's last snoozed job comes back."""
        self._skipped_until: dict[str, float] = {}
        """Tenants that are at their limit, although no job of theirs waits here."""
        self._pruned_at = 0.0
        queue.per_tenant = self._share()
        activity = f"Asking the store for the tenants' limits of {queue.name}"
        self.loop = SupervisedLoop(activity, self._step)

    @property
    def has_slots_to_free(self) -> bool:
        return any(tenant.stored_slots != 0 for tenant in self._tenants.values())

    def abandon(self) -> None:
        """Leave the slots to lapse, because calls will go on until the process has exited."""
        self.loop.cancel()
        self._tenants = {}

    def applies_to(self, queue: LocalQueue, has_headers: bool) -> bool:
        return queue is self._queue

    def admit(
        self, queue: LocalQueue, jobs: list[Job], proceed: Callable[[list[Job]], None]
    ) -> None:
        self._proceed = proceed
        now = time.monotonic()
        for job in jobs:
            if job.is_duplicate:  # It will not be called.
                proceed([job])
                continue
            name = queue.handler.tenant_of(job.delivery.envelope)
            tenant = self._tenants.get(name) or self._tenants.setdefault(name, _Tenant(name, now))
            # A snooze would clear a suspect's crash count, and jobs are snoozed from the back.
            if job.delivery.crashes:
                tenant.waiting.appendleft(job)
            else:
                tenant.waiting.append(job)
        self._adjust_fetching(now)
        self.loop.wake()

    def finalize(self, job: Job, proceed: Callable[[Job], None]) -> None:
        self.loop.wake_threadsafe()
        proceed(job)

    async def _step(self) -> float | None:
        now = time.monotonic()
        self._forget_finished(now)
        self._prune_snoozes_and_skips(now)
        # A job is granted only when it can start soon. Otherwise it would keep a slot from other
        # workers, and starts that the store has spaced out would pile up behind busy handlers.
        granted = sum(len(tenant.granted) for tenant in self._tenants.values())
        ready_or_running = granted - len(self._awaiting_start)
        depth = prefetch_depth(self._options_without_prefetch, self._queue.handler_time)
        self._grantable = depth - ready_or_running
        if due := [
            tenant for tenant in self._tenants.values() if self._next_request_at(tenant) <= now
        ]:
            await self._request_grants(due)
        now = time.monotonic()
        self._adjust_fetching(now)
        if not (self._tenants or self._skipped_until):
            return None
        next_request_at = min(map(self._next_request_at, self._tenants.values()), default=math.inf)
        return min(max(next_request_at - now, 0), _MAX_SLEEP)

    def _forget_finished(self, now: float) -> None:
        self._awaiting_start = set(filter(_is_unfinished, self._awaiting_start))
        for tenant in list(self._tenants.values()):
            for job in tenant.waiting:
                if job.expires_at < now:
                    job.drop("expired")
            tenant.waiting = deque(filter(_is_unfinished, tenant.waiting))
            granted = list(filter(_is_unfinished, tenant.granted))
            has_freed_slot = self._limits.concurrency and len(granted) < len(tenant.granted)
            if has_freed_slot or (tenant.ask_at == math.inf and not granted):
                tenant.ask_at = 0
            tenant.granted = granted
            if not (tenant.waiting or granted) and tenant.stored_slots == 0:
                del self._tenants[tenant.name]

    def _prune_snoozes_and_skips(self, now: float) -> None:
        if now > self._pruned_at + _PRUNE_INTERVAL:
            self._pruned_at = now
            self._snoozed_until = {name: at for name, at in self._snoozed_until.items() if at > now}
            self._skipped_until = {name: at for name, at in self._skipped_until.items() if at > now}

    def _next_request_at(self, tenant: _Tenant) -> float:
        if tenant.stored_slots != self._slots_in_use(tenant):
            return 0  # The store's count is out of date, and may be holding up other workers.
        wants_starts = tenant.waiting and self._grantable > 0
        return min(tenant.renew_at, tenant.ask_at if wants_starts else math.inf)

    def _slots_in_use(self, tenant: _Tenant) -> int:
        return len(tenant.granted) if self._limits.concurrency else 0

    async def _request_grants(self, tenants: list[_Tenant]) -> None:
        """In one update, report each tenant's slots, renew them, and ask for more starts."""
        asked_at = time.monotonic()
        for tenant in tenants:
            tenant.grant, tenant.stored_slots = Grant(), None
        await self._records.update(
            (f"tenant {self._queue.name} {tenant.name}", partial(self._update_record, tenant))
            for tenant in tenants
        )
        now, starting = time.monotonic(), []
        for tenant in tenants:
            jobs = self._accept_grant(tenant, asked_at, now)
            for place, job in enumerate(jobs):
                if wait := tenant.grant.wait + place * self._limits.interval:
                    self._awaiting_start.add(job)
                    asyncio.get_running_loop().call_later(wait, self._start_when_due, job)
                else:
                    starting.append(job)
        self._proceed(list(filter(_is_unfinished, starting)))

    def _accept_grant(self, tenant: _Tenant, asked_at: float, now: float) -> list[Job]:
        """Move the granted jobs out of `waiting` and return them. Note when to ask again."""
        grant = tenant.grant
        jobs = [tenant.waiting.popleft() for _ in range(min(grant.count, len(tenant.waiting)))]
        new_slots = grant.count if self._limits.concurrency else 0
        tenant.stored_slots = self._slots_in_use(tenant) + new_slots
        tenant.granted += jobs
        self._extend_slots(tenant, asked_at + tenant.slots_last, now)
        if grant.retry_in is not None:
            tenant.is_limited, tenant.ask_at = True, now + grant.retry_in
        elif grant.count:
            tenant.is_limited, tenant.ask_at = False, 0
        if jobs:
            tenant.granted_at = now
            self._tenants[tenant.name] = self._tenants.pop(tenant.name)  # It now asks last.
        return jobs

    def _extend_slots(self, tenant: _Tenant, until: float, now: float) -> None:
        tenant.renew_at = until - self._limits.lease * 2 / 3
        for job in tenant.granted:
            # Another worker may have used a slot while it had lapsed, so its job must not start.
            if now <= job.slot_ends:
                job.slot_ends = until

    def _update_record(
        self, tenant: _Tenant, state: TenantState | None, now: float
    ) -> TenantState | None:
        """Return the tenant's new record, and leave the answer in `tenant.grant`."""
        # After a write conflict this is called again, so take back the earlier try's grant.
        self._grantable += tenant.grant.count
        wanted = max(min(len(tenant.waiting), self._grantable), 0)
        state, tenant.grant = ask(
            self._limits, self._worker_id, len(tenant.granted), wanted, state, now
        )
        self._grantable -= tenant.grant.count
        held = state.slots.get(self._worker_id) if state else None
        tenant.slots_last = held.until - now if held else math.inf
        return state

    def _placement(self, before: TenantState | None, state: TenantState, now: float) -> Placement:
        queue = self._queue.name
        return Placement(queue.partition(".")[0], queue, keep=max(state.matters_until - now, 0) + 1)

    def _start_when_due(self, job: Job) -> None:
        self._awaiting_start.discard(job)
        if _is_unfinished(job):
            self._proceed([job])
        self.loop.wake()

    def _share(self) -> int:
        """How many of one tenant's calls its limits let start within about `RATE_HORIZON`."""
        limits, handler_time = self._limits, self._queue.handler_time
        share: float = _MAX_SHARE
        if limits.concurrency:
            later_calls_per_slot = RATE_HORIZON / max(handler_time or math.inf, _SHORTEST_CALL)
            share = min(share, limits.concurrency * (1 + later_calls_per_slot))
        if limits.interval:
            share = min(share, RATE_HORIZON / limits.interval)
        return math.ceil(share)

    def _adjust_fetching(self, now: float) -> None:
        """Snooze the surplus jobs, and tell the queue what to fetch."""
        queue, share = self._queue, self._share()
        limited = [t for t in self._tenants.values() if t.is_limited and t.waiting]
        blocked = self._snooze_surplus(limited, _MAX_SHARES_HELD * share, now)
        # A tenant with just under one share here may be sent a second. So two shares of each
        # tenant must fit in the worker.
        share = min(share, math.ceil(self._max_waiting / 2 / max(len(self._tenants), 1)))
        skipped = {t.name for t in self._tenants.values() if len(t.waiting) >= share}
        skipped.update(self._skipped_until)
        if queue.skipped_tenants - skipped:  # A tenant is no longer skipped.
            queue.fetch_in(0)
        queue.skipped_tenants, queue.per_tenant = frozenset(skipped), share
        queue.limited_tenants = {*(tenant.name for tenant in limited), *self._skipped_until}
        queue.set_blocked(self, blocked)

    def _snooze_surplus(self, limited: list[_Tenant], max_per_tenant: int, now: float) -> int:
        """Divide the room for waiting jobs evenly among the tenants, and snooze what does not fit.

        Return how many jobs stay, including those that await their start time.
        """
        kept, spare_bytes = len(self._awaiting_start), self._queue.options.prefetch_bytes / 2
        # The tenants with the fewest jobs come first, so the room that they leave goes to the rest.
        for place, tenant in enumerate(sorted(limited, key=lambda tenant: len(tenant.waiting))):
            waiting = tenant.waiting
            # A snooze clears a message's crash count, so a suspect stays as long as there is room.
            while len(waiting) > max_per_tenant and not waiting[-1].delivery.crashes:
                self._snooze_last(tenant, now)
            room = math.ceil((self._max_waiting - kept) / (len(limited) - place))
            spare_bytes -= sum([len(job.delivery.envelope.body) for job in waiting])
            while waiting and (len(waiting) > room or spare_bytes < 0):
                spare_bytes += len(waiting[-1].delivery.envelope.body)
                self._snooze_last(tenant, now)
            if not waiting:
                limit_ends = tenant.ask_at if tenant.ask_at < math.inf else now
                self._skipped_until[tenant.name] = max(limit_ends, now + _MIN_SNOOZE)
            kept += len(waiting)
        return kept

    def _snooze_last(self, tenant: _Tenant, now: float) -> None:
        """Snooze the tenant's last job. Snoozed jobs come back twice as fast as they can start."""
        job, gap = tenant.waiting.pop(), self._time_between_starts(tenant, now)
        until = max(self._snoozed_until.get(tenant.name, 0) + gap / 2, now + _MIN_SNOOZE)
        self._snoozed_until[tenant.name] = min(until, now + _MAX_SNOOZE)
        # The estimate may be far too long, so no job stays away for longer than the maximum.
        delay = until - now if until < now + _MAX_SNOOZE else _MAX_SNOOZE * rng.uniform(0.5, 1)
        job.finish(snooze(job.delivery, self._queue.options, delay))

    def _time_between_starts(self, tenant: _Tenant, now: float) -> float:
        """Estimate the seconds from one of the tenant's starts to the next, under both limits."""
        limits = self._limits
        if not limits.concurrency:
            return limits.interval
        # A long time without a grant suggests that this tenant's calls are slower than the average.
        call_time = max(self._queue.handler_time or 0, now - tenant.granted_at, _SHORTEST_CALL)
        return max(limits.interval, call_time / limits.concurrency)


def _is_unfinished(job: Job) -> bool:
    return job.outcome is None
