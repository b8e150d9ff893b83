"""`batch_size`: gathering events for one call, and splitting a batch whose call has failed."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable

from msgspec.structs import replace

from postroad.core.blob_refs import PREFIX
from postroad.core.outcomes import Ack, Release, RetryLater
from postroad.core.prefetch import RATE_HORIZON
from postroad.core.retry import explains_itself, snooze
from postroad.runtime.loops import SupervisedLoop
from postroad.telemetry.logs import log_message
from postroad.worker.gates.suspects import is_suspect
from postroad.worker.job import BatchJob, Job
from postroad.worker.local_queue import LocalQueue

_QUIET_TIME_PER_EVENT, _MAX_QUIET_TIME = 0.0005, 0.05
"""A broker that pushes sends a backlog in pieces, so only a time without deliveries shows that no
more is coming. That time grows with the gathered events, so that a lone event hardly waits."""


class BatchGate:
    """Turns the jobs of one queue into batches, which the later gates and a slot take as one job.

    A batch is formed only when a slot is free for it, so batches fill up while the handler is busy.
    A batch of one is that event's own job. Only such a call can spend an attempt, count as a
    failure for the breaker, or lead to `recover`.

    This is also a finalizer, which learns that a call for a single event has ended.
    """

    def __init__(self, queue: LocalQueue, broker_pushes: bool) -> None:
        assert queue.options.batch_size is not None
        self._queue = queue
        self._size = queue.options.batch_size
        self._quiet_time_per_event = _QUIET_TIME_PER_EVENT if broker_pushes else 0
        self._gathered: deque[Job] = deque()
        self._parts: list[list[Job]] = []
        """What is left to run of failed batches. The last part goes first, so that a breaker soon
        sees single events fail if the handler fails for all of them."""
        self._calls: set[Job] = set()
        """The batches and single jobs that were passed on, and have not ended."""
        self._has_caught_up = False
        """Whether the latest request to the broker brought no event."""
        self._is_prefetch_full = False
        """Whether the worker may fetch no more until the gathered events have run."""
        self._is_draining = False
        self.loop = SupervisedLoop(f"Gathering the batches of {queue.name}", self._step)

    def applies_to(self, queue: LocalQueue, has_headers: bool) -> bool:
        return queue is self._queue

    def admit(
        self, queue: LocalQueue, jobs: list[Job], proceed: Callable[[list[Job]], None]
    ) -> None:
        self._proceed = proceed
        self._gathered += [job for job in jobs if not _must_run_alone(job)]
        proceed([job for job in jobs if _must_run_alone(job)])
        self.loop.wake()

    def finalize(self, job: Job, proceed: Callable[[Job], None]) -> None:
        if job in self._calls:
            self.loop.wake_threadsafe()
        proceed(job)

    def note_request(self, asked: set[str], delivered: set[str]) -> None:
        """Call after each request to the broker, with the queues that it asked for and got."""
        queue = self._queue
        self._has_caught_up = queue.name not in delivered
        self._is_prefetch_full = queue.name not in asked and len(queue.held) <= len(self._gathered)
        if self._gathered or self._parts:
            self.loop.wake()

    def stop_waiting(self) -> None:
        """From now on, do not wait for events that the broker does not have yet."""
        if not self._is_draining:
            self._is_draining = True
            self.loop.wake()

    async def _step(self) -> float | None:
        for call in [call for call in self._calls if call.outcome is not None]:
            self._calls.remove(call)
            if isinstance(call, BatchJob):
                self._end(call)
        self._gathered = deque(self._still_waiting(self._gathered))
        while (self._parts or self._gathered) and self._has_room():
            if self._parts:
                self._start(self._still_waiting(self._parts.pop()), is_part=True)
            elif (wait := self._time_to_wait()) > 0:
                return wait
            else:
                count = min(self._size, len(self._gathered))
                self._start([self._gathered.popleft() for _ in range(count)], is_part=False)
        return None

    def _still_waiting(self, jobs: deque[Job] | list[Job]) -> list[Job]:
        """Drop the jobs that have expired, give back those that are lost, and return the rest."""
        now = time.monotonic()
        for job in jobs:
            if job.interruption:
                job.release()
            elif job.expires_at < now:
                job.drop("expired")
        return [job for job in jobs if job.outcome is None]

    def _has_room(self) -> bool:
        queue, rate = self._queue, self._queue.options.rate
        # A batch that waits for the rate limit cannot grow, so few of them may wait there.
        if rate and len(self._calls & queue.gated) >= math.ceil(rate * RATE_HORIZON):
            return False
        return len(self._calls) < queue.options.concurrency

    def _time_to_wait(self) -> float:
        """For how much longer the gathered events wait for more."""
        jobs, batch_wait, now = self._gathered, self._queue.options.batch_wait, time.monotonic()
        if len(jobs) >= self._size or self._is_prefetch_full:
            return 0
        longest = jobs[0].received_at + batch_wait - now
        if not self._has_caught_up:
            return longest
        # `batch_wait` counts from when the oldest event was published. The broker holds a key's
        # next event back until these have run. So if the wait counted from each delivery, only one
        # event of a busy key would run in each `batch_wait`.
        age = time.time() - min(job.delivery.envelope.published_at for job in jobs)
        quiet_time = min(len(jobs) * self._quiet_time_per_event, _MAX_QUIET_TIME)
        wanted = 0 if self._is_draining else batch_wait - age
        return min(max(wanted, jobs[-1].received_at + quiet_time - now), longest)

    def _start(self, jobs: list[Job], is_part: bool) -> None:
        if not jobs:
            return
        call = jobs[0]
        if len(jobs) > 1:
            call = BatchJob(jobs, lambda _: self.loop.wake_threadsafe(), is_part)
            self._queue.batches.add(call)
            self._queue.gated.difference_update(jobs)
            self._queue.gated.add(call)
        self._calls.add(call)
        self._proceed([call])

    def _end(self, batch: BatchJob) -> None:
        """Give the batch's outcome to each of its events, or have them run again in parts."""
        queue, outcome = self._queue, batch.outcome
        queue.batches.remove(batch)
        queue.gated.discard(batch)
        if batch.dropped_as:  # At least one of its events expired before the call could start.
            self._run_again(batch, [batch.members])
        elif isinstance(outcome, Ack | Release):
            batch.finish_members(lambda job: replace(outcome, delivery=job.delivery))
        elif isinstance(outcome, RetryLater) and outcome.is_snooze:
            batch.finish_members(lambda job: snooze(job.delivery, queue.options, outcome.delay))
        else:
            self._run_again(batch, _split(batch))
            _log_failure(batch)

    def _run_again(self, batch: BatchJob, parts: list[list[Job]]) -> None:
        batch.disband()
        self._queue.gated.update(job for job in batch.members if job.outcome is None)
        self._parts += reversed(parts)


def _must_run_alone(job: Job) -> bool:
    """Whether the event has failed or may have killed workers, or its body may be of any size."""
    delivery = job.delivery
    return delivery.attempt > 1 or is_suspect(job) or delivery.envelope.body.startswith(PREFIX)


def _split(batch: BatchJob) -> list[list[Job]]:
    jobs = batch.members
    if invalid := batch.undecodable:
        valid = [job for position, job in enumerate(jobs) if position not in invalid]
        return [valid, *([jobs[position]] for position in sorted(invalid))]
    return [jobs[: len(jobs) // 2], jobs[len(jobs) // 2 :]]


def _log_failure(batch: BatchJob) -> None:
    if not batch.undecodable:  # Each of those is logged when it fails alone.
        text = f"A batch of {len(batch.members):,} failed, and is split: {batch.error_summary}"
        shown = None if batch.is_part or explains_itself(batch.error) else batch.error
        level = logging.DEBUG if batch.is_part else logging.WARNING
        log_message(level, batch.delivery, text, shown)
