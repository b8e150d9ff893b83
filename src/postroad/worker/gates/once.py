"""`once`: running a job only if no duplicate of it is running or has been handled.

Duplicates share a name, which `Handler.once` gives. A job must hold the store's lock on that name
while it runs. It is skipped if the store has recorded the name as done.
"""

import logging
import math
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from postroad.core.envelope import Delivery, new_id
from postroad.core.log import log
from postroad.core.message import Once
from postroad.core.outcomes import Ack
from postroad.ports.store import LockResult, Store
from postroad.runtime.loops import SupervisedLoop
from postroad.telemetry.logs import log_message
from postroad.worker.job import Job
from postroad.worker.local_queue import LocalQueue

_POLL_INTERVAL = 0.1


class _OnceJob(NamedTuple):
    """A job in this gate, with the function that passes it to the next gate."""

    job: Job
    once: Once
    queue: LocalQueue
    proceed: Callable[[list[Job]], None]


class OnceGate:
    """A gate that takes the lock, and a finalizer that records the work as done and unlocks.

    It serves all of a worker's queues, with one round trip to the store for many jobs.
    """

    def __init__(self, store: Store, on_lost: Callable[[Sequence[Delivery]], None]) -> None:
        self._store = store
        self._on_lost = on_lost
        self._owner = new_id()
        self.loop = SupervisedLoop("Checking the store for duplicates", self._step)
        self._arrived: list[_OnceJob] = []
        self._blocked: list[_OnceJob] = []
        """Jobs whose lock is held by a duplicate that is running, here or in another worker."""
        self._retry_blocked_at = 0.0
        self._locked: dict[str, _OnceJob] = {}
        self._finished: deque[tuple[_OnceJob, Callable[[Job], None]]] = deque()

    def applies_to(self, queue: LocalQueue, has_headers: bool) -> bool:
        # A workflow's duplicates are found through its record, in `ResultGate`.
        if queue.options.is_workflow or queue.spec.ack_first:
            return False
        return has_headers or bool(queue.options.once or queue.options.schedule)

    def admit(
        self, queue: LocalQueue, jobs: list[Job], proceed: Callable[[list[Job]], None]
    ) -> None:
        for job in jobs:
            job.message._once = queue.handler.once(job.delivery.envelope)
        self._arrived += (
            _OnceJob(j, once, queue, proceed) for j in jobs if (once := j.message._once)
        )
        if self._arrived:
            self.loop.wake()
        # On a task without `once`, only the ticks of its schedules are deduplicated.
        if others := [job for job in jobs if job.message._once is None]:
            proceed(others)

    def finalize(self, job: Job, proceed: Callable[[Job], None]) -> None:
        """Record the work as done, and unlock.

        This comes before the ack. Otherwise a crash between the two would lose the record.
        """
        entry = job.message._once and self._locked.get(job.message._once.name)
        if entry and entry.job is job:
            self._finished.append((entry, proceed))
            self.loop.wake_threadsafe()
        else:
            proceed(job)

    async def _step(self) -> float | None:
        await self._unlock_finished()
        await self._lock()
        return _POLL_INTERVAL if self._locked or self._blocked else None

    async def _unlock_finished(self) -> None:
        if finished := list(self._finished):
            done_for = {
                entry.once.name: entry.once.keep if entry.job.is_work_done else None
                for entry, _ in finished
            }
            await self._store.unlock(self._owner, done_for)
            self._retry_blocked_at = 0
        for entry, proceed in finished:
            self._finished.popleft()
            self._locked.pop(entry.once.name, None)
            proceed(entry.job)

    async def _lock(self) -> None:
        """Renew the locks that are due, and ask for those of waiting jobs, in one request."""
        now = time.monotonic()
        if now >= self._retry_blocked_at:
            self._arrived, self._blocked = self._blocked + self._arrived, []
            self._retry_blocked_at = now + _POLL_INTERVAL
            # A job that was abandoned skipped this finalizer. Its lock is left to expire.
            self._locked = {n: e for n, e in self._locked.items() if not e.job.is_finalized}
        asking = {
            name: entry
            for name, entry in self._locked.items()
            if entry.job.lock_ends - now < entry.queue.options.lease * 2 / 3
        }
        arrived, self._arrived = self._arrived, []
        for entry in arrived:
            name = entry.once.name
            if entry.job.outcome is None and name not in self._locked and name not in asking:
                asking[name] = entry
            elif entry.job.outcome is None:
                self._blocked.append(entry)
        if asking:
            try:
                leases = {name: entry.queue.options.lease for name, entry in asking.items()}
                results = await self._store.lock(self._owner, leases)
                self._apply(list(zip(asking.values(), results, strict=True)), asked_at=now)
            except BaseException:
                self._arrived += (e for name, e in asking.items() if name not in self._locked)
                raise
        blocked = Counter(entry.queue for entry in self._blocked)
        for queue in {entry.queue for entry in arrived}:
            queue.set_blocked(self, blocked[queue])

    def _apply(self, results: list[tuple[_OnceJob, LockResult]], asked_at: float) -> None:
        admitted = defaultdict(list)
        for entry, result in results:
            job = entry.job
            if result is LockResult.OURS:
                job.lock_ends = asked_at + entry.queue.options.lease
            if entry.once.name in self._locked:
                self._apply_renewal(job, result)
            elif result is LockResult.BUSY:
                self._blocked.append(entry)
            elif result is LockResult.DONE:
                if log.isEnabledFor(logging.DEBUG):
                    log_message(logging.DEBUG, job.delivery, "Skipped as a duplicate")
                entry.once.is_duplicate = True
                if job.tracking is None:
                    job.finish(Ack(job.delivery))
                else:  # A later gate skips it, and gives its record the first message's outcome.
                    admitted[entry.proceed].append(job)
            else:
                self._locked[entry.once.name] = entry
                if job.outcome is None:
                    admitted[entry.proceed].append(job)
                else:  # The job went back while we were asking, so its lock must be freed.
                    self._finished.append((entry, lambda _: None))
                    self.loop.wake()
        for proceed, jobs in admitted.items():
            proceed(jobs)

    def _apply_renewal(self, job: Job, result: LockResult) -> None:
        if result is LockResult.BUSY:
            self._on_lost([job.delivery])
        elif result is LockResult.DONE:
            # The job's own transaction has written the record, which now keeps duplicates out.
            job.lock_ends = math.inf
