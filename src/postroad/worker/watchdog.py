"""Watches leases and timeouts for a whole process, so that no call needs a timer of its own."""

import logging
import math
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass

from postroad.runtime import io_thread
from postroad.runtime.loops import SupervisedLoop
from postroad.telemetry.logs import log_message
from postroad.worker.fetcher import Fetcher
from postroad.worker.job import Interruption, Job
from postroad.worker.local_queue import LocalQueue
from postroad.worker.stalls import StallMonitor

_TICK = 0.05
_SLOW_CALL = 1.0
"""When every running call has taken this long, the prefetch was sized for a quicker handler."""
_RENEWAL_ALLOWANCE = 1.0
"""After a freeze, how long the broker has to say that expired leases are still ours."""


@dataclass(frozen=True)
class WatchedQueue:
    """A queue, and whether its broker and its store are servers.

    A worker can be cut off from a server. A lease or lock that it could not renew in time may then
    belong to another worker.
    """

    queue: LocalQueue
    fetcher: Fetcher
    has_remote_broker: bool
    has_remote_store: bool


class Watchdog:
    """Checks the held jobs many times a second, to renew leases and interrupt overdue calls.

    `on_stuck` is called when a call ignores its interruption for `grace` seconds.
    """

    def __init__(self, stalls: StallMonitor, grace: float, on_stuck: Callable[[], None]) -> None:
        self._stalls = stalls
        self._grace = grace
        self._on_stuck = on_stuck
        self._watched: list[WatchedQueue] = []
        self._is_ticking = False
        self.loop = SupervisedLoop("Watching leases and timeouts", self._tick)

    def watch(self, queues: Collection[WatchedQueue]) -> None:
        self._watched += queues

    def start_ticking(self) -> None:
        """Call when jobs arrive. The watchdog does not tick while the process holds none."""
        if not self._is_ticking:
            self._is_ticking = True
            self._stalls.resume()
            io_thread.loop().call_later(_TICK, self.loop.wake)

    async def _tick(self) -> float | None:
        now = time.monotonic()
        running = {w: w.queue.running_jobs(now) for w in self._watched if w.queue.held}
        local = [job for jobs in running.values() for job in jobs if not job.in_child]
        self._stalls.tick(now, local)
        for watched, jobs in running.items():
            self._watch_leases(watched, now)
            self._release_unwanted(watched.queue)
            self._watch_timeouts(watched.queue, jobs, now)
            self._release_surplus(watched.queue, jobs, now)
        # Jobs that are being settled count too, because they come back if that fails.
        self._is_ticking = any(any(fetcher.jobs()) for fetcher in self._fetchers())
        return _TICK if self._is_ticking else None

    def _fetchers(self) -> set[Fetcher]:
        return {watched.fetcher for watched in self._watched}

    def _watch_leases(self, watched: WatchedQueue, now: float) -> None:
        queue, jobs = watched.queue, watched.queue.held.values()
        left = min([job.lease_ends for job in jobs]) - now
        if left < queue.options.lease * 2 / 3:
            watched.fetcher.renew(queue)
        if now < self._stalls.thawed_at + _RENEWAL_ALLOWANCE:
            return
        if left < 0 and watched.has_remote_broker:
            watched.fetcher.lost([job.delivery for job in jobs if job.lease_ends < now])
        if watched.has_remote_store:
            watched.fetcher.lost([job.delivery for job in jobs if job.lock_ends < now])

    def _release_unwanted(self, queue: LocalQueue) -> None:
        """Give back waiting jobs that may not start, as after a pause, a stop or a lost lease."""
        if queue.spec.ack_first:
            return
        is_closed = queue.is_closed
        for job in [job for job in queue.gated if is_closed or job.interruption]:
            job.release()
        while is_closed and (ready := queue.next_job()):
            ready.release()

    def _watch_timeouts(self, queue: LocalQueue, running: list[Job], now: float) -> None:
        timeout = queue.options.timeout or math.inf
        for job in running:
            if job.interruption is not None and job.interruption is not Interruption.CANCEL:
                if now - job.interrupted_at > self._grace and not job.is_stuck:
                    self._handle_stuck(job, job.interruption)
            elif now - job.started_at > timeout and self._stalls.is_late(job, timeout, now):
                job.interrupt(Interruption.TIMEOUT, now)

    def _handle_stuck(self, job: Job, why: Interruption) -> None:
        if kill := job.kill:
            kill()
        elif not job.in_child:
            job.is_stuck = True
            self._on_stuck()
            if why is not Interruption.STOP:
                text = f"The handler will not return, though {why.value}"
                log_message(logging.ERROR, job.delivery, text)

    def _release_surplus(self, queue: LocalQueue, running: list[Job], now: float) -> None:
        """Give back prefetched jobs when calls have become slow, so that other workers get them."""
        if running and queue.ready and not queue.spec.ack_first:
            shortest = queue.time_without_progress(running, now)
            if shortest > _SLOW_CALL:
                for job in queue.take_surplus(shortest):
                    job.release()
