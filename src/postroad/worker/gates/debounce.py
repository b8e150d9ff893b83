"""`debounce`: running only the latest message of a key, once the key has been quiet."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from postroad.client.debounce import key_name, key_store
from postroad.client.results.store import ResultStore
from postroad.core import debounce
from postroad.core.debounce import Arrival, KeyState
from postroad.core.envelope import Delivery, new_id
from postroad.core.outcomes import Release
from postroad.core.results import transitions
from postroad.core.results.record import Claim
from postroad.core.retry import snooze
from postroad.ports.records import Records
from postroad.runtime.batcher import Batcher
from postroad.runtime.loops import SupervisedLoop
from postroad.worker.job import Job
from postroad.worker.local_queue import LocalQueue
from postroad.worker.results.gate import retry_after_error

_TICK = 0.1
_COPY_DELAY = 1.0
"""How long a message is snoozed while another job runs a copy of it."""
_MAX_RELEASE_DELAY = 30.0

_KeyChange = Callable[[KeyState, float], KeyState]


class _DebouncedJob(NamedTuple):
    """A job in this gate, and how it appears in its key's record."""

    job: Job
    queue: LocalQueue
    name: str
    """The name of its key's record."""
    arrival: Arrival

    @classmethod
    def of(cls, job: Job, queue: LocalQueue) -> "_DebouncedJob":
        envelope = job.delivery.envelope
        claim = Claim(new_id(), 0, queue.options.lease, job.delivery.crashes)
        name = key_name(queue.name, envelope.key if queue.options.key else None)
        return cls(job, queue, name, debounce.arrival_of(envelope, claim))

    @property
    def owner(self) -> str:
        return self.arrival.claim.owner


_Arriving = tuple[_DebouncedJob, Callable[[list[Job]], None]]
_Leaving = tuple[_DebouncedJob, Callable[[Job], None]]


class DebounceGate:
    """A gate that snoozes or drops a job, or claims its key, and a finalizer that frees the key."""

    def __init__(
        self,
        records: Records,
        queues: dict[str, LocalQueue],
        on_lost: Callable[[Sequence[Delivery]], None],
    ) -> None:
        self._queues = queues
        self._store = key_store(records)
        self._results = ResultStore(records)
        self._on_lost = on_lost
        self._claimed: dict[Job, tuple[_DebouncedJob, float]] = {}
        """Each job that has its key, with the time of the latest renewal."""
        self._arrivals = Batcher("Debouncing", self._decide, _retry_later)
        self._releases = Batcher("Freeing debounced keys", self._release, _proceed_anyway)
        self._renewer = SupervisedLoop("Renewing the claims on debounced keys", self._renew)
        self.loops = self._arrivals, self._releases, self._renewer

    def applies_to(self, queue: LocalQueue, has_headers: bool) -> bool:
        return queue.options.debounce is not None

    def admit(
        self, queue: LocalQueue, jobs: list[Job], proceed: Callable[[list[Job]], None]
    ) -> None:
        for job in jobs:
            if _is_debounced(job, queue):
                self._arrivals.add((_DebouncedJob.of(job, queue), proceed))
            else:
                proceed([job])

    def finalize(self, job: Job, proceed: Callable[[Job], None]) -> None:
        queue = self._queues[job.delivery.queue]
        if claimed := self._claimed.get(job):
            self._releases.add((claimed[0], proceed))
        elif job.dropped_as == "expired" and _is_debounced(job, queue):
            self._releases.add((_DebouncedJob.of(job, queue), proceed))
        else:
            proceed(job)

    async def _decide(self, arriving: list[_Arriving]) -> None:
        arriving = await self._those_that_can_run(arriving)
        by_key = defaultdict(list)
        for entry, _ in arriving:
            by_key[entry.name].append(entry)
        asked_at = time.monotonic()
        states = await self._update(
            (own[0], partial(debounce.arrive, [entry.arrival for entry in own]))
            for own in by_key.values()
        )
        now = self._store.now()
        for entry, proceed in arriving:
            job, state = entry.job, states[entry.name]
            if _is_ours(entry, state):
                self._hold(entry, asked_at)
                self._renewer.wake()
                if job.outcome is None:
                    proceed([job])
                else:  # It went back to the broker while we were asking.
                    self._releases.add((entry, lambda _: None))
            elif debounce.is_replaced(entry.arrival, state):
                job.drop("replaced")
            else:
                _hold_back(entry, state, now)

    async def _those_that_can_run(self, arriving: list[_Arriving]) -> list[_Arriving]:
        """Drop or snooze the jobs whose result records rule out a call now, and return the others.

        A message may replace another only if a new call will be made for it. There is none if it
        was cancelled or has ended, and may be none while another job runs a copy of it.
        """
        tracked = [(entry, entry.job.tracking.send) for entry, _ in arriving if entry.job.tracking]
        records = await self._results.update(
            (send.name, partial(transitions.revoke_lost_claim, send, entry.job.delivery.crashes))
            for entry, send in tracked
        )
        now, ended, copies = self._results.now(), [], []
        for entry, send in tracked:
            record = records[send.name]
            if record and transitions.is_over(send, record, now):
                ended.append(entry)
            elif record and record.send == send.token and record.claim:
                copies.append(entry)
        await self._update((each, partial(debounce.expire, each.arrival.stamp)) for each in ended)
        for entry in ended:
            entry.job.drop("replaced")  # Its record keeps the end that it has.
        for entry in copies:
            entry.job.finish(snooze(entry.job.delivery, entry.queue.options, _COPY_DELAY))
        finished = {entry.job for entry in ended + copies}
        return [(entry, proceed) for entry, proceed in arriving if entry.job not in finished]

    def _hold(self, entry: _DebouncedJob, since: float) -> None:
        self._claimed[entry.job] = entry, since
        # If the store is out of reach until then, the watchdog interrupts the call.
        entry.job.lock_ends = since + entry.queue.options.lease

    async def _release(self, leaving: list[_Leaving]) -> None:
        changes: list[tuple[_DebouncedJob, _KeyChange]] = []
        for entry, _ in leaving:
            changes.append((entry, partial(debounce.release, entry.owner)))
            if entry.job.dropped_as == "expired":
                changes.append((entry, partial(debounce.expire, entry.arrival.stamp)))
        await self._update(changes)
        for entry, proceed in leaving:
            self._claimed.pop(entry.job, None)
            proceed(entry.job)

    async def _renew(self) -> float | None:
        now = time.monotonic()
        # A job that was abandoned skipped this finalizer. Its claim is left to lapse.
        self._claimed = {job: each for job, each in self._claimed.items() if not job.is_finalized}
        due = [e for e, at in self._claimed.values() if now - at > e.queue.options.lease / 3]
        states = await self._update(
            (entry, partial(debounce.renew, entry.owner, entry.queue.options.lease))
            for entry in due
        )
        for entry in due:
            if not _is_ours(entry, states[entry.name]):
                if entry.job.outcome is None:
                    self._on_lost([entry.job.delivery])
            elif entry.job in self._claimed:
                self._hold(entry, now)
        return _TICK if self._claimed else None

    async def _update(
        self, changes: Iterable[tuple[_DebouncedJob, _KeyChange]]
    ) -> dict[str, KeyState]:
        states = await self._store.update(
            (entry.name, partial(_apply, entry.queue, change)) for entry, change in changes
        )
        return {name: state for name, state in states.items() if state}


def _is_debounced(job: Job, queue: LocalQueue) -> bool:
    """False for a message whose key is None, which shares that key with no other message."""
    return job.delivery.envelope.key is not None or not queue.options.key


def _apply(queue: LocalQueue, change: _KeyChange, state: KeyState | None, now: float) -> KeyState:
    seconds = queue.options.debounce or 0
    state = state or KeyState(queue=queue.name, debounce=seconds)
    return change(state if state.debounce == seconds else replace(state, debounce=seconds), now)


def _is_ours(entry: _DebouncedJob, state: KeyState) -> bool:
    return state.claim is not None and state.claim.owner == entry.owner


def _hold_back(entry: _DebouncedJob, state: KeyState, now: float) -> None:
    delivery = entry.job.delivery
    later = snooze(delivery, entry.queue.options, debounce.wait_of(state, now))
    if delivery.crashes and entry.arrival.stamp in (state.started, *state.overtaken):
        # Its call may be what killed a worker, and a snooze would set its crash count to 0.
        entry.job.finish(Release(delivery, min(later.delay, _MAX_RELEASE_DELAY)))
    else:
        entry.job.finish(later)


def _retry_later(arriving: _Arriving, error: BaseException) -> None:
    entry, _ = arriving
    if entry.job in entry.queue.gated:
        retry_after_error(entry.job, error)


def _proceed_anyway(leaving: _Leaving, error: BaseException) -> None:
    """Pass on a job whose key could not be freed. Its claim lapses by itself."""
    entry, proceed = leaving
    proceed(entry.job)
