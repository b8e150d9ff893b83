"""Runs one handler's jobs, on threads or as tasks, and turns what happens into an outcome."""

import asyncio
import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, ExitStack, suppress
from contextvars import Context, copy_context
from dataclasses import dataclass
from functools import partial
from inspect import isawaitable, iscoroutinefunction
from time import monotonic
from typing import Any

from postroad.client.blobs import Blobs
from postroad.core.blob_refs import PREFIX
from postroad.core.errors import ConfigError, PostroadError, Reject
from postroad.core.hooks import Hook as Wrapper
from postroad.core.log import log
from postroad.core.message import handled_message
from postroad.core.options import Options
from postroad.core.outcomes import Ack, Dead, Outcome, Release, RetryLater
from postroad.core.retry import Retry, after_failure, is_healthy
from postroad.core.text import counted, summarise
from postroad.telemetry.logs import note
from postroad.worker.bridge import entered_on_loop, on_loop, on_thread
from postroad.worker.capacity import Capacity
from postroad.worker.job import Interruption, Job
from postroad.worker.local_queue import LocalQueue


@dataclass(frozen=True)
class ExecutionContext:
    """Where handlers run."""

    loop: asyncio.AbstractEventLoop
    context: Context
    """Each call gets a copy, so that no context variable leaks from one message to the next."""
    capacity: Capacity
    middleware: Sequence[Wrapper]
    blobs: Blobs | None


def cut_short(job: Job, options: Options) -> TimeoutError:
    if job.interruption is Interruption.STOP:
        return TimeoutError("the worker stopped first, and an acked message cannot go back")
    return TimeoutError(f"the handler ran past its timeout of {options.timeout:g} s")


class Runner(ABC):
    def __init__(
        self, intake: LocalQueue, stage: ExecutionContext, finish: Callable[[Job, Outcome], None]
    ) -> None:
        self._intake = intake
        self._handler = intake.handler
        self._options = intake.options
        self._stage = stage
        self._finish = finish

    @abstractmethod
    def kick(self) -> None:
        """Jobs are waiting: start as many as concurrency allows. Call from any thread."""

    def _begin(self, job: Job) -> bool:
        """Start the clock, unless the job must go back untouched."""
        now, intake = monotonic(), self._intake
        if job.delivery.receipt is None:
            if job.interruption:
                job.error = cut_short(job, self._options)
        elif (
            # After a suspension this thread may wake before the I/O thread has noticed.
            now > job.lease_ends
            or now > job.lock_ends
            or job.interruption
            or intake.paused
            or not intake.starting
            or (intake.circuit and not intake.circuit.admit(job))
        ):
            self._finish(job, Release(job.delivery))
            return False
        job.started_at = now
        handled_message.set(job.message)
        return True

    def _fetch_blob(self, job: Job) -> None:
        """Blocks. Not for a job that has failed already: this may be what killed its workers."""
        if job.error is not None:
            raise job.error
        if self._stage.blobs is None:
            raise ConfigError("The body is stored as a blob. Set POSTROAD_BLOBS for this worker.")
        job.message._body = self._stage.blobs.fetch(job.delivery.envelope.body)

    def _note_blob_handled(self, job: Job) -> None:
        assert self._stage.blobs is not None
        with suppress(Exception):  # Then the blob is only kept for longer.
            self._stage.blobs.mark_handled(job.delivery.envelope.body, job.delivery.queue)

    def _conclude(self, job: Job) -> Outcome:
        job.ended_at = monotonic()
        job.duration = job.ended_at - job.started_at
        outcome = self._outcome(job, job.duration)
        if circuit := self._intake.circuit:
            silent = isinstance(outcome, Release) or job.is_duplicate
            circuit.report(job, None if silent else is_healthy(job.error))
        return outcome

    def _outcome(self, job: Job, duration: float) -> Outcome:
        delivery, options = job.delivery, self._options
        # Even a call that returned may have seen `cancelled` and left its work undone.
        if job.interruption or (options.timeout and duration > options.timeout):
            blameless = job.interruption in (Interruption.LOST, Interruption.STOP)
            if blameless and delivery.receipt is not None:
                return Release(delivery)
            late = cut_short(job, options)
            late.__cause__, job.error = job.error, late
        if job.error is None or job.is_duplicate:
            if log.isEnabledFor(logging.DEBUG):
                note(logging.DEBUG, delivery, f"Handled in {duration:.3f} s")
            return Ack(delivery)
        outcome = after_failure(delivery, options, job.error)
        _log_failure(outcome, job.error)
        return outcome

    def _recovery(self, job: Job, outcome: Outcome) -> Callable[[], Any] | None:
        if not isinstance(outcome, Dead) or self._options.recover is None:
            return None
        job.verdict = outcome
        job.restart_clock(monotonic())
        return partial(self._options.recover, job.message, job.error)


class ThreadRunner(Runner):
    def __init__(
        self, intake: LocalQueue, stage: ExecutionContext, finish: Callable[[Job, Outcome], None]
    ) -> None:
        super().__init__(intake, stage, finish)
        self._lock = threading.Lock()

    def kick(self) -> None:
        with self._lock:
            wanted = min(
                self._options.concurrency - self._intake.running, len(self._intake.waiting)
            )
            self._intake.running += wanted
        for _ in range(wanted):
            self._stage.capacity.threads.submit(self._work)

    def _work(self) -> None:
        while job := self._intake.next_job():
            self._stage.context.copy().run(self._run, job)
            if self._stage.capacity.threads.is_oversubscribed:
                break  # To the back of the line, so that a busy queue cannot keep every thread.
        with self._lock:
            self._intake.running -= 1
        self.kick()

    def _run(self, job: Job) -> None:
        if not self._begin(job):
            return
        message, envelope = job.message, job.delivery.envelope
        is_blob = envelope.body.startswith(PREFIX)
        try:
            if is_blob:
                self._fetch_blob(job)
            message._payload = self._handler.decode(envelope, message._body)
            if job.error is None:
                self._call(job)
        except BaseException as error:
            job.error = error
        outcome = self._conclude(job)
        if is_blob and isinstance(outcome, Ack):
            self._note_blob_handled(job)
        if recover := self._recovery(job, outcome):
            try:
                self._await_if_needed(recover())
            except BaseException as error:
                _log_failed_recovery(job, error)
        self._finish(job, outcome)

    def _call(self, job: Job) -> None:
        if not self._stage.middleware:
            self._await_if_needed(self._handler.call(job.message._payload))
            return
        with ExitStack() as stack:
            for middleware in self._stage.middleware:
                manager = middleware(job.message)
                if isinstance(manager, AbstractAsyncContextManager):
                    manager = entered_on_loop(self._stage.loop, manager)
                stack.enter_context(manager)
            self._await_if_needed(self._handler.call(job.message._payload))

    def _await_if_needed(self, result: object) -> None:
        # A plain decorator hides an async function. Acking its coroutine unrun would lose work.
        if result is not None and isawaitable(result):
            on_loop(self._stage.loop, result, copy_context())


class TaskRunner(Runner):
    def kick(self) -> None:
        self._stage.loop.call_soon_threadsafe(self._fill)

    def _fill(self) -> None:
        while self._intake.running < self._options.concurrency and (job := self._intake.next_job()):
            self._intake.running += 1
            task = self._stage.loop.create_task(self._run(job), context=self._stage.context.copy())
            job.cancel = partial(self._cancel_soon, job, task)

    def _cancel_soon(self, job: Job, task: asyncio.Task[None]) -> None:
        def cancel() -> None:
            # A task cancelled before its first step would never report, and `_begin` stops it.
            if job.interruption and job.started_at <= monotonic():
                task.cancel()

        self._stage.loop.call_soon_threadsafe(cancel)

    async def _run(self, job: Job) -> None:
        if self._begin(job):
            message, envelope = job.message, job.delivery.envelope
            is_blob = envelope.body.startswith(PREFIX)
            try:
                if is_blob:
                    await on_thread(self._stage.capacity.threads, partial(self._fetch_blob, job))
                message._payload = self._handler.decode(envelope, message._body)
                if job.error is None and job.interruption is None:
                    wrapped = self._stage.middleware
                    await (
                        self._call_wrapped(job) if wrapped else self._handler.call(message._payload)
                    )
            except BaseException as error:
                job.error = error
            outcome = self._conclude(job)
            if is_blob and isinstance(outcome, Ack):
                await on_thread(self._stage.capacity.threads, partial(self._note_blob_handled, job))
            if recover := self._recovery(job, outcome):
                await self._recover(job, recover)
            self._finish(job, outcome)
        job.cancel = None
        self._intake.running -= 1
        self._fill()

    async def _call_wrapped(self, job: Job) -> None:
        async with AsyncExitStack() as stack:
            await enter_all(stack, self._stage.middleware, job.message)
            await self._handler.call(job.message._payload)

    async def _recover(self, job: Job, recover: Callable[[], Any]) -> None:
        try:
            is_async = iscoroutinefunction(recover)
            result = (
                recover() if is_async else await on_thread(self._stage.capacity.threads, recover)
            )
            if isawaitable(result):
                await result
        except BaseException as error:
            _log_failed_recovery(job, error)


def runner_for(
    intake: LocalQueue, stage: ExecutionContext, finish: Callable[[Job, Outcome], None]
) -> Runner:
    return (TaskRunner if intake.handler.is_async else ThreadRunner)(intake, stage, finish)


async def enter_all(stack: AsyncExitStack, wrappers: Sequence[Wrapper], *args: object) -> None:
    for wrapper in wrappers:
        manager = wrapper(*args)
        if isinstance(manager, AbstractAsyncContextManager):
            await stack.enter_async_context(manager)
        else:
            stack.enter_context(manager)


def _log_failure(outcome: RetryLater | Dead, error: BaseException) -> None:
    deliberate = isinstance(error, Retry | Reject | PostroadError)
    if isinstance(outcome, Dead):
        level, text = logging.ERROR, f"Dead-lettered after {counted(outcome.attempts, 'attempt')}"
    else:
        level, text = logging.WARNING, f"Failed, to be tried again in {outcome.delay:.3g} s"
    note(level, outcome.delivery, f"{text}: {summarise(error)}", None if deliberate else error)


def _log_failed_recovery(job: Job, error: BaseException) -> None:
    note(logging.ERROR, job.delivery, f"recover failed: {summarise(error)}", error)
