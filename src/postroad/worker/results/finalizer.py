"""Storing how a job ended, before it is settled. The stored record then decides its outcome."""

import logging
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from postroad.client.producer import Producer
from postroad.client.results.store import Change, Updated
from postroad.core.outcomes import Ack, Dead, Outcome, Release, RetryLater
from postroad.core.results import duplicates, transitions, workflows
from postroad.core.results.record import Result, once_record_name, record_name
from postroad.core.results.transitions import Transition, Verdict
from postroad.core.text import summarise
from postroad.runtime.batcher import Batcher
from postroad.telemetry.logs import log_message
from postroad.worker.job import Job, Tracking
from postroad.worker.local_queue import LocalQueue
from postroad.worker.results.gate import may_have_records, outcome_of_ended
from postroad.worker.results.steps import send_steps

_RETRY_DELAY = 5.0
_DROP_DELAY = 1.0


class _FinishedJob(NamedTuple):
    """A job whose call is over, and the callback that passes it on to the next finalizer."""

    job: Job
    tracking: Tracking
    proceed: Callable[[Job], None]


class ResultFinalizer:
    """Stores the ends of the jobs of all of a worker's queues, with one round trip for many."""

    def __init__(
        self,
        producer: Producer,
        queues: dict[str, LocalQueue],
        follow_up: Callable[[Updated], None],
        on_call_ended: Callable[[], None],
    ) -> None:
        self._producer = producer
        self._queues = queues
        self._follow_up = follow_up
        self._on_call_ended = on_call_ended
        self.loop = Batcher("Storing results", self._store_endings, _retry_later)

    def applies_to(self, queue: LocalQueue, has_headers: bool) -> bool:
        return may_have_records(queue, has_headers)

    def finalize(self, job: Job, proceed: Callable[[Job], None]) -> None:
        tracking = job.tracking
        if tracking is None:
            proceed(job)
            return
        self._on_call_ended()
        # A job can be dropped or given up before it has claimed its record.
        is_last = job.dropped_as or isinstance(job.outcome, Dead)
        if tracking.record or (is_last and not tracking.is_settled):
            self.loop.add(_FinishedJob(job, tracking, proceed))
        else:
            proceed(job)

    async def _store_endings(self, entries: list[_FinishedJob]) -> None:
        entries = [entry for entry in entries if not entry.tracking.is_settled]
        producer = self._producer
        store = producer.results.store
        with_steps = [job for job, tracking, _ in entries if tracking.run and tracking.run.unsent]
        await send_steps(producer, with_steps, self._queues, self._follow_up)
        firsts = await store.update(
            (once_record_name(once), partial(duplicates.add_follower, tracking.send))
            for job, tracking, _ in entries
            if job.is_duplicate and (once := tracking.record and tracking.record.once)
        )
        changes: list[Change] = []
        for job, tracking, _ in entries:
            changes += ((tracking.send.name, each) for each in self._changes(job, tracking, firsts))
        guesses = {each.send.name: each.record for _, each, _ in entries if each.record}
        updated = await store.update(changes, guesses)
        self._follow_up(firsts)
        self._follow_up(updated)
        now = store.now()
        for job, tracking, proceed in entries:
            record = updated[tracking.send.name]
            job.outcome = _outcome(job, tracking, record, now)
            tracking.settle_as(record)
            proceed(job)

    def _changes(self, job: Job, tracking: Tracking, firsts: Updated) -> Iterator[Transition]:
        outcome, owner, run = job.outcome, tracking.owner, tracking.run
        progress = job.message._progress
        lease, delivery = self._queues[job.delivery.queue].options.lease, job.delivery
        claim = partial(
            transitions.claim, tracking.send, owner, delivery.attempt, delivery.crashes, lease
        )
        if job.dropped_as:
            yield partial(transitions.drop, claim, owner, job.dropped_as)
            return
        if tracking.record is None:
            yield claim
        if run and not run.unsent:
            yield partial(workflows.record_run, owner, run)
        if run:
            yield partial(workflows.confirm_steps, owner, run)
        if isinstance(outcome, Dead):
            yield partial(transitions.fail, owner, outcome.error, None, progress)
        elif isinstance(outcome, RetryLater | Release):
            yield partial(transitions.fail, owner, job.error_summary, outcome.delay, progress)
        elif run and run.wait:
            yield partial(workflows.suspend, owner, run)
        elif job.is_duplicate and (first := _first_of(tracking, firsts)):
            yield partial(duplicates.become_follower, owner, first)
        else:
            yield partial(transitions.succeed, owner, tracking.value, progress)
        yield partial(transitions.skip_if_cancelled, tracking.send)


def _first_of(tracking: Tracking, firsts: Updated) -> str | None:
    """The record of the message from which a duplicate gets its outcome, if there is one."""
    once, send = tracking.record and tracking.record.once, tracking.send
    first = firsts[once_record_name(once)] if once else None
    is_follower = first is not None and (send.name, send.token) in first.followers
    return record_name(first.queue, first.id) if first and is_follower else None


def _outcome(job: Job, tracking: Tracking, record: Result | None, now: float) -> Outcome:
    """What to tell the broker, given the record after the job's end was stored."""
    outcome = job.outcome
    if record is None:
        return Release(job.delivery) if outcome is None or isinstance(outcome, Ack) else outcome
    verdict = transitions.verdict(tracking.send, tracking.owner, record, now)
    if verdict is Verdict.DEAD_LETTER and isinstance(outcome, Dead):
        return outcome
    if verdict is not Verdict.WAIT:
        return outcome_of_ended(job, verdict, record)
    if isinstance(outcome, RetryLater | Release):
        return outcome
    if job.dropped_as:  # It cannot end while another job runs under its id.
        return RetryLater(job.delivery, _DROP_DELAY, is_snooze=True)
    if job.is_duplicate and record.queued_at is None:
        return Ack(job.delivery)
    # Another job has taken the record over, or a workflow's run was discarded.
    return Release(job.delivery)


def _retry_later(entry: _FinishedJob, error: BaseException) -> None:
    job = entry.job
    if not entry.tracking.is_settled:
        job.outcome, job.error_summary = RetryLater(job.delivery, _RETRY_DELAY), summarise(error)
        log_message(logging.ERROR, job.delivery, f"The worker failed: {job.error_summary}", error)
        entry.proceed(job)
