"""`debounce`: running only the latest message of a key, once the key has been quiet."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from postroad.client.records import Placement, RecordStore
from postroad.core import debounce
from postroad.core.debounce import KeyState, Stamp
from postroad.core.envelope import Delivery, new_id
from postroad.core.results.record import Claim
from postroad.core.retry import snooze
from postroad.ports.records import Records
from postroad.runtime.batcher import Batcher
from postroad.runtime.loops import SupervisedLoop
from postroad.worker.job import Job
from postroad.worker.local_queue import LocalQueue
from postroad.worker.results.gate import retry_after_error

_KEEP = 86_400.0
_TICK = 0.1

_KeyChange = Callable[[KeyState, float], KeyState]


class _Entry(NamedTuple):
    job: Job
    queue: LocalQueue
    proceed: Callable[[list[Job]], None]
    name: str
    stamp: Stamp
    owner: str


class DebounceGate:
    """A gate that snoozes or drops a job, or claims its key, and a finalizer that frees the key."""

    def __init__(self, records: Records, on_lost: Callable[[Sequence[Delivery]], None]) -> None:
        self._store = RecordStore(records, KeyState, _place)
        self._on_lost = on_lost
        self._claimed: dict[Job, tuple[_Entry, float]] = {}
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
            envelope = job.delivery.envelope
            if envelope.key is None and queue.options.key:  # A null key is shared with no other.
                proceed([job])
            else:
                name, stamp = (
                    f"debounce {queue.name} {envelope.key or ''}",
                    debounce.stamp_of(envelope),
                )
                self._arrivals.add(_Entry(job, queue, proceed, name, stamp, new_id()))

    def finalize(self, job: Job, proceed: Callable[[Job], None]) -> None:
        if claimed := self._claimed.get(job):
            self._releases.add((claimed[0], proceed))
        else:
            proceed(job)

    async def _decide(self, entries: list[_Entry]) -> None:
        # With the latest first, the others of its key are replaced without a change to the record.
        entries = sorted(entries, key=lambda entry: entry.stamp, reverse=True)
        states = await self._update(entries, _arrival)
        now = self._store.now()
        for entry in entries:
            job, state = entry.job, states[entry.name]
            if _is_ours(entry, state):
                self._claimed[job] = entry, time.monotonic()
                self._renewer.wake()
                if job.outcome is None:
                    entry.proceed([job])
                else:  # It went back to the broker while we were asking.
                    self._releases.add((entry, lambda _: None))
            elif debounce.is_replaced(entry.stamp, state):
                job.drop("replaced")
            else:
                job.finish(snooze(job.delivery, entry.queue.options, debounce.wait_of(state, now)))

    async def _release(self, finished: list[tuple[_Entry, Callable[[Job], None]]]) -> None:
        entries = [entry for entry, _ in finished]
        await self._update(entries, lambda entry: partial(debounce.release, entry.owner))
        for entry, proceed in finished:
            self._claimed.pop(entry.job, None)
            proceed(entry.job)

    async def _renew(self) -> float | None:
        now = time.monotonic()
        # A job that was abandoned skipped this finalizer. Its claim is left to lapse.
        self._claimed = {job: each for job, each in self._claimed.items() if not job.is_finalized}
        due = [e for e, at in self._claimed.values() if now - at > e.queue.options.lease / 3]
        states = await self._update(
            due, lambda entry: partial(debounce.renew, entry.owner, entry.queue.options.lease)
        )
        for entry in due:
            if not _is_ours(entry, states[entry.name]):
                self._on_lost([entry.job.delivery])
            elif entry.job in self._claimed:
                self._claimed[entry.job] = entry, now
        return _TICK if self._claimed else None

    async def _update(
        self, entries: list[_Entry], change_of: Callable[[_Entry], _KeyChange]
    ) -> dict[str, KeyState]:
        states = await self._store.update(
            (entry.name, partial(_apply, entry.queue, change_of(entry))) for entry in entries
        )
        return {name: state for name, state in states.items() if state}


def _arrival(entry: _Entry) -> _KeyChange:
    claim = Claim(entry.owner, 0, entry.queue.options.lease, entry.job.delivery.crashes)
    return partial(debounce.arrive, entry.stamp, claim)


def _apply(queue: LocalQueue, change: _KeyChange, state: KeyState | None, now: float) -> KeyState:
    seconds = queue.options.debounce or 0
    state = state or KeyState(queue=queue.name, debounce=seconds)
    return change(state if state.debounce == seconds else replace(state, debounce=seconds), now)


def _is_ours(entry: _Entry, state: KeyState) -> bool:
    return state.claim is not None and state.claim.owner == entry.owner


def _place(before: KeyState | None, state: KeyState, now: float) -> Placement:
    until = max(state.due, state.claim.until if state.claim else 0, now)
    return Placement(state.queue.partition(".")[0], state.queue, keep=until - now + _KEEP)


def _retry_later(entry: _Entry, error: BaseException) -> None:
    if entry.job in entry.queue.gated:
        retry_after_error(entry.job, error)


def _proceed_anyway(finished: tuple[_Entry, Callable[[Job], None]], error: BaseException) -> None:
    """The claim then lapses by itself."""
    entry, proceed = finished
    proceed(entry.job)
