"""The life of a message in a worker, from top to bottom: gates, the call, finalizers, settlement.

Whatever is raised at any step, the job gets an outcome and its slot is freed.
"""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from operator import attrgetter
from time import monotonic
from typing import Protocol

from postroad.core.envelope import Delivery
from postroad.core.outcomes import Ack, Dead, Outcome, RetryLater
from postroad.core.priorities import PRIORITY
from postroad.core.retry import after_failure, is_exhausted
from postroad.core.tenants import TENANT
from postroad.core.text import summarise
from postroad.telemetry.logs import log_message
from postroad.worker.bridge import on_thread
from postroad.worker.call import Call, LocalCall, interruption_error
from postroad.worker.context import ExecutionContext
from postroad.worker.job import LARGE_BODY, Job
from postroad.worker.local_queue import LocalQueue
from postroad.worker.process.child_call import ChildCall
from postroad.worker.process.child_pool import ChildPool
from postroad.worker.slots import Slots, TaskSlots, ThreadSlots

_headers_of = attrgetter("envelope.headers")
_ONLY_FOR_TURNS = frozenset({PRIORITY, TENANT})
"""These headers ask for no stage, so a message that has only them counts as having none."""


class Gate(Protocol):
    """A check that jobs must pass before they start. It runs on the I/O thread."""

    def applies_to(self, queue: LocalQueue, has_headers: bool) -> bool:
        """Whether the queue's jobs must pass this gate.

        A message's headers can ask for more than the queue's options do, as with `using(expires=)`.
        """

    def admit(
        self, queue: LocalQueue, jobs: list[Job], proceed: Callable[[list[Job]], None]
    ) -> None:
        """For each job, now or later: pass it to `proceed`, or finish it.

        A job may also be finished by someone else while it waits, such as at a stop.
        """


class Finalizer(Protocol):
    """A step that runs after a job has its outcome, and before the broker is told."""

    def applies_to(self, queue: LocalQueue, has_headers: bool) -> bool: ...

    def finalize(self, job: Job, proceed: Callable[[Job], None]) -> None:
        """Pass the job to `proceed`, now or later. This may be called on any thread."""


class Executor:
    """Takes the deliveries of one queue through every step."""

    def __init__(
        self,
        queue: LocalQueue,
        context: ExecutionContext,
        children: ChildPool | None,
        gates: Sequence[Gate],
        finalizers: Sequence[Finalizer],
        settle: Callable[[Job], None],
    ) -> None:
        self._queue = queue
        self._children = children
        # The keys say whether messages have headers. Those that have none can skip some stages.
        self._gates = {h: [g for g in gates if g.applies_to(queue, h)] for h in (False, True)}
        self._finalizers = {
            h: [f for f in finalizers if f.applies_to(queue, h)] for h in (False, True)
        }
        self._settle = settle
        self._process = process = context.process
        self._local_call = LocalCall(queue.handler, context)
        self._slots: Slots
        is_isolated = queue.options.isolate and children is not None
        if queue.handler.is_async and not is_isolated:
            self._slots = self._task_slots = TaskSlots(
                queue, process, self._run_as_task, self._fail
            )
        else:
            threads = process.child_threads if is_isolated else process.threads
            self._slots = ThreadSlots(queue, process, threads, self._run_on_thread, self._fail)

    # 1. The fetcher hands over new deliveries, on the I/O thread.

    def accept(self, deliveries: list[Delivery], leased_at: float) -> None:
        queue, now = self._queue, monotonic()
        has_headers = not all(
            map(_ONLY_FOR_TURNS.issuperset, filter(None, map(_headers_of, deliveries)))
        )
        finalizers = self._finalizers[has_headers]
        finalize = partial(self._finalize, finalizers)
        lease_ends = math.inf if queue.spec.ack_first else leased_at + queue.options.lease
        jobs = [Job(delivery, now, lease_ends, finalize) for delivery in deliveries]
        queue.hold(jobs)
        if queue.is_starting:
            queue.gated.update(jobs)
            self._pass_gates(self._gates[has_headers], jobs)
        else:
            for job in jobs:
                job.release()

    # 2. The jobs pass each gate in turn, and then wait for a free slot.

    def _pass_gates(self, gates: list[Gate], jobs: list[Job]) -> None:
        try:
            if gates:
                gates[0].admit(self._queue, jobs, partial(self._pass_gates, gates[1:]))
            else:
                self.make_ready(jobs)
        except BaseException as error:
            for job in jobs:
                if self._queue.withdraw(job):
                    self._fail(job, error)

    def make_ready(self, jobs: list[Job]) -> None:
        # At a stop, `Worker.drain` moves some jobs here while a gate still has them. That gate may
        # pass them again later, so keep only those that are still gated.
        jobs = [job for job in jobs if job in self._queue.gated]
        self._queue.gated.difference_update(jobs)
        self._queue.ready.extend(jobs)
        self._slots.fill()

    # 3. A slot runs the job: on a thread, or as a task on the handlers' event loop.

    def _run_on_thread(self, job: Job) -> None:
        try:
            if self._may_start(job):
                if job.in_child:
                    self._run_in_child(job)
                if job.outcome is None:
                    job.finish(self._call(self._local_call, job))
        except BaseException as error:
            self._fail(job, error)

    async def _run_as_task(self, job: Job) -> None:
        try:
            if self._may_start(job):
                if job.in_child:  # The thread finishes the job, since this loop may be blocked.
                    await on_thread(self._process.child_threads, partial(self._run_in_child, job))
                if job.outcome is None:
                    outcome = await self._local_call.attempt_async(job)
                    if self._after_attempt(job, outcome):
                        await self._local_call.recover_async(job)
                    job.finish(outcome)
        except BaseException as error:
            self._fail(job, error)
        self._task_slots.free(job)

    def _may_start(self, job: Job) -> bool:
        """Check the job one last time. If it may not start, it goes back to the broker."""
        queue, now = self._queue, monotonic()
        if now > job.expires_at:
            job.drop("expired")
        if job.outcome is not None:
            return False
        if (children := self._children) and (queue.options.isolate or children.takes_every_call):
            job.in_child = True
        # Each child process counts its own calls.
        is_within_limits = queue.limits is None or job.in_child or queue.limits.count_call()
        if job.delivery.receipt is None:  # It was acked on receipt, so it cannot go back.
            if job.interruption:
                job.error = interruption_error(job, queue.options)
        elif (
            # After the process was suspended, this thread may wake before the watchdog does.
            job.has_lapsed(now)
            or job.interruption
            or queue.is_paused
            or not queue.is_starting
            or not is_within_limits
            or (queue.breaker and not queue.breaker.admit(job))
        ):
            job.release()
            return False
        if job.delivery.attempt > 1 and is_exhausted(job.delivery, queue.options):
            job.error = job.error or TimeoutError(
                "no attempt is left: the last one never returned, or attempts was lowered"
            )
        return True

    # 4. The call: one attempt at the handler, and `recover` if the message is given up.

    def _call(self, call: Call, job: Job) -> Outcome:
        outcome = call.attempt(job)
        if self._after_attempt(job, outcome):
            call.recover(job)
        return outcome

    def _run_in_child(self, job: Job) -> None:
        """Run and finish the job in a child. If no child can run it, the job is left unfinished."""
        if self._children is not None:
            with ChildCall(self._children, self._queue, job) as call:
                job.in_child = call.is_possible
                outcome = self._call(call, job) if job.in_child else None
            if outcome is not None:  # Only now, so that a stop finds the child back in its pool.
                job.finish(outcome)

    def _after_attempt(self, job: Job, outcome: Outcome) -> bool:
        """Tell the circuit breaker and the process limits. Returns whether `recover` must run."""
        queue = self._queue
        try:
            if queue.breaker:
                queue.breaker.report(job, job.is_healthy)
            if queue.limits:
                queue.limits.check_memory()
        except BaseException as error:  # The call has been made, so its outcome stands.
            self._report_failure(job, error)
        if not isinstance(outcome, Dead) or queue.options.recover is None:
            return False
        job.dead_letter = outcome
        return True

    # 5. Every job that has an outcome passes each finalizer, and then the fetcher settles it.

    def _finalize(self, finalizers: list[Finalizer], job: Job) -> None:
        is_last = not finalizers
        try:
            if is_last:
                if len(job.message._body) > LARGE_BODY:
                    job.free_payload()
                self._settle(job)
            else:
                finalizers[0].finalize(job, partial(self._finalize, finalizers[1:]))
        except BaseException as error:
            self._report_failure(job, error)
            if job.tracking and not job.tracking.is_settled:  # Its end must be stored first.
                job.outcome = RetryLater(job.delivery, 1)
            elif isinstance(job.outcome, Ack) and not is_last:
                # A job may be acked only after every finalizer has run.
                job.outcome = self._outcome_of_failure(job, error)
            self._settle(job)

    # An error in the worker's own code counts as a failed attempt, so it cannot repeat for ever.

    def _fail(self, job: Job, error: BaseException) -> None:
        self._report_failure(job, error)
        if job.outcome is None:
            job.finish(self._outcome_of_failure(job, error))

    def _report_failure(self, job: Job, error: BaseException) -> None:
        if breaker := self._queue.breaker:
            breaker.forget(job)
        with suppress(BaseException):  # Logging, or describing an error, may be what failed.
            text = f"The worker failed: {summarise(error)}"
            log_message(logging.ERROR, job.delivery, text, error)

    def _outcome_of_failure(self, job: Job, error: BaseException) -> Outcome:
        delivery, options = job.delivery, self._queue.options
        try:
            job.error_summary = summarise(error)
            # `retry_on` is about the handler's errors, and this one is the worker's.
            any_error = replace(options, retry_on=None)
            return job.dead_letter or after_failure(delivery, any_error, error)
        except BaseException:
            if job.can_be_released and delivery.attempt < (options.attempts or math.inf):
                return RetryLater(delivery, 1)
            return Dead(delivery, type(error).__name__, "", delivery.attempt)
