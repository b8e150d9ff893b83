"""Claiming a job's record before the job starts.

The claim marks the message as running, and stops any copy of it from running at the same time.
"""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

from postroad.client.results.store import Change, ResultStore, Updated
from postroad.core.envelope import Delivery, new_id
from postroad.core.handler import TaskHandler
from postroad.core.outcomes import Ack, Dead, RetryLater
from postroad.core.prefetch import prefetch_depth
from postroad.core.results import duplicates, transitions
from postroad.core.results.record import SEND_HEADER, Result, once_record_name, step_names
from postroad.core.results.transitions import Verdict
from postroad.core.text import summarise
from postroad.runtime.batcher import Batcher
from postroad.runtime.loops import SupervisedLoop
from postroad.telemetry.logs import log_message
from postroad.worker.job import Interruption, Job, Tracking
from postroad.worker.local_queue import LocalQueue

Proceed = Callable[[list[Job]], None]

_CLAIM_AHEAD = 0.02
"""A claimed job shows as running. So jobs are claimed only if they should start within this time,
which still lets those of a quick handler share a round trip."""
_MAX_STEPS_READ_AHEAD = 50
_TICK = 0.2
"""How often the gate stores progress, looks for cancellations and tries blocked jobs again."""
_SLOW_CALL = 1.0
_RETRY_DELAY = 5.0


def may_have_records(queue: LocalQueue, has_headers: bool) -> bool:
    if not isinstance(queue.handler, TaskHandler) or queue.spec.ack_first:
        return False
    return has_headers or bool(queue.options.keep_result)  # Any task may be a workflow's step.


class TrackingGate:
    """Notes which jobs have a record. It comes first, since other gates treat those differently."""

    def __init__(self, expiry: float | None) -> None:
        self._expiry = expiry

    def applies_to(self, queue: LocalQueue, has_headers: bool) -> bool:
        return may_have_records(queue, has_headers)

    def admit(self, queue: LocalQueue, jobs: list[Job], proceed: Proceed) -> None:
        handler, keeps_result = queue.handler, queue.options.keep_result
        assert isinstance(handler, TaskHandler)
        for job in jobs:
            envelope = job.delivery.envelope
            if keeps_result or (envelope.headers and SEND_HEADER in envelope.headers):
                job.tracking = Tracking(handler.send_of(envelope, self._expiry), new_id())
        proceed(jobs)


class _TrackedJob(NamedTuple):
    """A job that has a record, and the callback that passes it on to the next gate."""

    job: Job
    tracking: Tracking
    queue: LocalQueue
    proceed: Proceed


class _QueueState:
    """The jobs of one queue that have a record."""

    def __init__(self) -> None:
        self.waiting: deque[_TrackedJob] = deque()
        self.blocked: list[_TrackedJob] = []
        """The jobs whose record is claimed by another job."""
        self.admitted: list[_TrackedJob] = []
        """The jobs that have a claim, or are asking for one."""


class ResultGate:
    """Claims records, and while their jobs run, renews the claims and looks for cancellations.

    It must be the last gate that can keep a job waiting for long.
    """

    def __init__(
        self,
        store: ResultStore,
        follow_up: Callable[[Updated], None],
        on_lost: Callable[[Sequence[Delivery]], None],
    ) -> None:
        self._store = store
        self._follow_up = follow_up
        self._on_lost = on_lost
        self._queues: dict[LocalQueue, _QueueState] = {}
        self._has_waiting = False
        self._is_ticking = False
        self._claimer = Batcher("Marking messages as running", self._claim, _retry_later)
        self._admitter = SupervisedLoop("Admitting messages that have results", self._admit_next)
        self._ticker = SupervisedLoop("Renewing the claims on results", self._tick)
        self.loops = self._claimer, self._admitter, self._ticker

    def applies_to(self, queue: LocalQueue, has_headers: bool) -> bool:
        return may_have_records(queue, has_headers)

    def admit(self, queue: LocalQueue, jobs: list[Job], proceed: Proceed) -> None:
        if entries := [
            _TrackedJob(job, job.tracking, queue, proceed) for job in jobs if job.tracking
        ]:
            self._queues.setdefault(queue, _QueueState()).waiting += entries
            self._has_waiting = True
            self._admitter.wake()
            if not self._is_ticking:
                self._is_ticking = True
                self._ticker.wake()
            jobs = [job for job in jobs if job.tracking is None]
        if jobs:
            proceed(jobs)

    def on_call_ended(self) -> None:
        """Admit another job, now that there is room for one. Any thread may call this."""
        if self._has_waiting:
            self._admitter.wake_threadsafe()

    async def _admit_next(self) -> None:
        for queue, state in self._queues.items():
            if not state.waiting:
                continue
            state.admitted = [each for each in state.admitted if not each.job.is_finalized]
            room = _capacity(queue) - sum([each.job.outcome is None for each in state.admitted])
            while room > 0 and state.waiting:
                entry = state.waiting.popleft()
                if entry.job.outcome is None:
                    room -= 1
                    state.admitted.append(entry)
                    self._claimer.add(entry)
        self._has_waiting = any(state.waiting for state in self._queues.values())

    async def _claim(self, entries: list[_TrackedJob]) -> None:
        store = self._store
        updated = await store.update(map(_claim_change, entries))
        self._follow_up(updated)
        records = [updated[entry.tracking.send.name] for entry in entries]
        await self._find_duplicates(entries, records)
        await self._read_steps(entries, records)
        admitted: dict[Proceed, list[Job]] = {}
        now, to_release = store.now(), []
        for entry, record in zip(entries, records, strict=True):
            job, tracking = entry.job, entry.tracking
            verdict = transitions.verdict(tracking.send, tracking.owner, record, now)
            if job.outcome is not None:  # The job went back to the broker during the request.
                if verdict is Verdict.RUN and not tracking.record:
                    to_release.append(tracking)
            elif verdict is Verdict.WAIT:
                state = self._queues[entry.queue]
                state.admitted.remove(entry)
                state.blocked.append(entry)
                self.on_call_ended()
            elif verdict is not Verdict.RUN:
                tracking.settle_as(record)
                job.finish(outcome_of_ended(job, verdict, record))
            elif tracking.record is None:
                tracking.record, tracking.claimed_at = record, time.monotonic()
                if record and record.has_begun:  # `expires` limits only the start of a workflow.
                    job.expires_at = math.inf
                if job.is_duplicate:
                    job.finish(Ack(job.delivery))
                else:
                    admitted.setdefault(entry.proceed, []).append(job)
        for proceed, jobs in admitted.items():
            proceed(jobs)
        release = (
            (each.send.name, partial(transitions.fail, each.owner, None, 0, None))
            for each in to_release
        )
        self._follow_up(await store.update(release))

    async def _find_duplicates(
        self, entries: list[_TrackedJob], records: list[Result | None]
    ) -> None:
        """Point the `once` record of each claimed job at that job, unless it is a duplicate."""
        taking = [
            (entry, once_record_name(record.once), record)
            for entry, record in zip(entries, records, strict=True)
            if record and record.once and record.is_owned_by(entry.tracking.owner)
            if not entry.job.is_duplicate
        ]
        firsts = await self._store.update(
            (name, partial(duplicates.take_once, entry.tracking.send)) for entry, name, _ in taking
        )
        self._follow_up(firsts)
        for entry, name, record in taking:
            first = firsts[name]
            if first and (first.has_ended or first.send != record.send) and not record.has_begun:
                entry.tracking.is_duplicate = True

    async def _read_steps(self, entries: list[_TrackedJob], records: list[Result | None]) -> None:
        """Read the steps of all the small workflows at once. A large one reads its own later."""
        names = [
            (tracking, step_names(tracking.send.name, record.send, record.workflow.steps))
            for (_, tracking, _, _), record in zip(entries, records, strict=True)
            if record and record.workflow and record.is_owned_by(tracking.owner)
            if record.workflow.steps <= _MAX_STEPS_READ_AHEAD
        ]
        steps = iter(await self._store.read([name for _, own in names for name in own]))
        for tracking, own in names:
            tracking.steps = list(islice(steps, len(own)))

    async def _tick(self) -> float | None:
        now, claimed = time.monotonic(), []
        for queue, state in self._queues.items():
            state.admitted = [each for each in state.admitted if not each.job.is_finalized]
            claimed += [each for each in state.admitted if now - each.tracking.claimed_at > _TICK]
            _release_surplus(queue, state, now)
            queue.set_blocked(self, len(state.blocked))
            state.waiting.extendleft(reversed(state.blocked))
            state.blocked = []
        self._admitter.wake()
        await self._renew(claimed)
        self._is_ticking = any(s.waiting or s.admitted or s.blocked for s in self._queues.values())
        return _TICK if self._is_ticking else None

    async def _renew(self, entries: list[_TrackedJob]) -> None:
        """Store each job's progress, extend its claim, and tell it what its record now says."""
        records = await self._store.update(
            (
                tracking.send.name,
                partial(
                    transitions.renew, tracking.owner, queue.options.lease, job.message._progress
                ),
            )
            for job, tracking, queue, _ in entries
        )
        for job, tracking, _, _ in entries:
            record = records[tracking.send.name]
            if job.outcome is not None or job.dead_letter is not None:
                continue
            if record is None or not record.is_owned_by(tracking.owner):
                self._on_lost([job.delivery])
            elif record.is_cancel_requested and not tracking.send.is_workflow:
                job.interrupt(Interruption.CANCEL, time.monotonic())


def outcome_of_ended(job: Job, verdict: Verdict, record: Result | None) -> Ack | Dead:
    """The outcome of a job whose record says that it must not run again."""
    if verdict is Verdict.SKIP:
        return Ack(job.delivery)
    if record is None:
        error = (
            "The store has no record of this workflow. It has expired, or this is another store."
        )
        log_message(logging.ERROR, job.delivery, f"Dead-lettered: {error}")
        return Dead(job.delivery, error, "", 0)
    return Dead(job.delivery, record.error or "", "", record.attempt)


def _claim_change(entry: _TrackedJob) -> Change:
    send, delivery = entry.tracking.send, entry.job.delivery
    return send.name, partial(
        transitions.claim,
        send,
        entry.tracking.owner,
        delivery.attempt,
        delivery.crashes,
        entry.queue.options.lease,
    )


def _capacity(queue: LocalQueue) -> int:
    """How many of the queue's jobs may have a claim at once. See `_CLAIM_AHEAD`."""
    concurrency, handler_time = queue.options.concurrency, queue.handler_time
    if handler_time is None:
        return concurrency
    return concurrency + int(concurrency * _CLAIM_AHEAD / max(handler_time, 1e-6))


def _release_surplus(queue: LocalQueue, state: _QueueState, now: float) -> None:
    """When a quick handler turns slow, give back the jobs that were claimed or fetched ahead."""
    running = queue.running_jobs(now)
    if not running or (shortest := queue.time_without_progress(running, now)) < _TICK:
        return
    queue.note_slow_calls(shortest)
    unfinished = [each.job for each in state.admitted if each.job.outcome is None]
    for job in unfinished[_capacity(queue) :]:
        if job not in queue.gated and queue.withdraw(job):
            job.release()
    while shortest > _SLOW_CALL and len(state.waiting) > prefetch_depth(queue.options, shortest):
        state.waiting.pop().job.release()


def _retry_later(entry: _TrackedJob, error: BaseException) -> None:
    if entry.tracking.record is None:
        retry_after_error(entry.job, error)


def retry_after_error(job: Job, error: BaseException) -> None:
    """Give back a job for which a gate's own code has failed."""
    job.error_summary = summarise(error)
    log_message(logging.ERROR, job.delivery, f"The worker failed: {job.error_summary}", error)
    job.finish(RetryLater(job.delivery, _RETRY_DELAY))
