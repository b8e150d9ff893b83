"""Calling a handler in this process, and deciding the outcome from how the call ended."""

import asyncio
import logging
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from contextvars import copy_context
from functools import partial
from inspect import isawaitable, iscoroutinefunction
from time import monotonic, time
from traceback import walk_tb
from typing import Protocol

from postroad.core.blob_refs import PREFIX
from postroad.core.errors import ConfigError, PostroadError, Reject
from postroad.core.handler import Handler
from postroad.core.log import log
from postroad.core.message import handled_message
from postroad.core.options import Options
from postroad.core.outcomes import Ack, Dead, Outcome, Release, RetryLater
from postroad.core.retry import (
    Retry,
    Snooze,
    after_failure,
    explains_itself,
    has_expired_by,
    is_broker_full,
    is_healthy,
    is_outside_retry_on,
    refuse_snooze,
    snooze,
    unwrap_group,
    wait_for_room,
)
from postroad.core.text import counted, summarise
from postroad.runtime.threads import run_blocking
from postroad.telemetry import sentry
from postroad.telemetry.logs import log_message
from postroad.worker.bridge import EnteredOnLoop, on_loop, on_thread
from postroad.worker.context import ExecutionContext
from postroad.worker.job import BatchJob, Interruption, Job
from postroad.worker.process import programs
from postroad.worker.results.calls import TrackedCall


class Call(Protocol):
    """A way to run a job from a thread: in this process, or in a child."""

    def attempt(self, job: Job) -> Outcome:
        """Decode the message and call its handler inside the middleware."""

    def recover(self, job: Job) -> None:
        """Call the `recover` function of a message that has been given up."""


class LocalCall:
    """Runs the jobs of one handler. Each job needs a copy of the context variables to itself."""

    def __init__(self, handler: Handler, context: ExecutionContext) -> None:
        self._handler = handler
        self._options = handler.options
        self._middleware = context.middleware
        self._blobs = context.blobs
        self._process = context.process
        self._stalls = context.process.stalls
        self._tracked = TrackedCall(handler, context.producer)

    def attempt(self, job: Job) -> Outcome:
        self._start(job)
        try:
            if job.delivery.envelope.body.startswith(PREFIX):
                self._fetch_blob(job)
            self._decode(job)
            if job.error is None and not (job.interruption and job.message.cancelled):
                if self._middleware or job.tracking:
                    self._call_in_middleware(job)
                else:
                    self._await_if_needed(job, self._handler.call(job.argument))
        except BaseException as error:
            job.error = unwrap_group(_original(error))
        return self._end(job)

    async def attempt_async(self, job: Job) -> Outcome:
        job.uses_loop = True
        job.cancel = partial(self._cancel_soon, job, asyncio.current_task(self._process.loop))
        self._start(job)
        try:
            if job.delivery.envelope.body.startswith(PREFIX):
                await run_blocking(self._fetch_blob, job)
            self._decode(job)
            if job.error is None and not (job.interruption and job.message.cancelled):
                if self._middleware or job.tracking:
                    await self._call_in_middleware_async(job)
                else:
                    await self._handler.call(job.argument)
        except BaseException as error:
            job.error = unwrap_group(_original(error))
        job.cancel = None
        return self._end(job)

    def decode_for_recovery(self, job: Job) -> None:
        """Prepare `recover` for a job whose attempt was made in another process."""
        handled_message.set(job.message)
        with suppress(Exception):  # Then `message.payload` is None, as for an invalid body.
            envelope = job.delivery.envelope
            if envelope.body.startswith(PREFIX) and self._blobs:
                job.message._body = self._blobs.fetch(envelope.body)
            job.message._payload = self._handler.decode(envelope, job.message._body)

    def recover(self, job: Job) -> None:
        assert self._options.recover is not None
        job.restart_clock(monotonic())
        try:
            self._await_if_needed(job, self._options.recover(job.message, job.error))
        except BaseException as error:
            log_failed_recovery(job, error)

    async def recover_async(self, job: Job) -> None:
        assert self._options.recover is not None
        recover = partial(self._options.recover, job.message, job.error)
        job.restart_clock(monotonic())
        job.cancel = partial(self._cancel_soon, job, asyncio.current_task(self._process.loop))
        try:
            is_async = iscoroutinefunction(recover)
            result = recover() if is_async else await on_thread(self._process.threads, recover)
            if isawaitable(result):
                await result
        except BaseException as error:
            log_failed_recovery(job, error)
        job.cancel = None

    def _start(self, job: Job) -> None:
        handled_message.set(job.message)
        job.started_at = monotonic()
        self._stalls.recent_starts.append(job.started_at)

    def _end(self, job: Job) -> Outcome:
        # Only the worker times an isolated call, because a timeout must end the child as well.
        now, timeout = monotonic(), None if job.in_child else self._options.timeout
        # A call that holds the GIL or blocks the loop can end before the watchdog has seen it.
        if timeout and now - job.started_at > timeout and self._stalls.is_late(job, timeout, now):
            job.interrupt(Interruption.TIMEOUT, now)
        return decide_outcome(job, self._options, now)

    def _decode(self, job: Job) -> None:
        message, envelope = job.message, job.delivery.envelope
        if self._options.batch_size:
            job.argument = self._decode_batch(job)
        else:
            job.argument = message._payload = self._handler.decode(envelope, message._body)

    def _decode_batch(self, job: Job) -> list[object]:
        """The events of a batch. If some cannot be decoded, the call fails before it begins."""
        decode = self._handler.decode
        if not isinstance(job, BatchJob):
            events = [decode(job.delivery.envelope, job.message._body)]
        else:
            events = []
            for position, member in enumerate(job.members):
                try:
                    events.append(decode(member.delivery.envelope, member.message._body))
                except Exception as error:
                    job.error = error
                    job.undecodable.add(position)
        job.message._payload = events[0] if events else None
        return events

    def _fetch_blob(self, job: Job) -> None:
        if job.error is not None:  # The job has failed already, perhaps because of this very blob.
            raise job.error
        if self._blobs is None:
            raise ConfigError("The body is stored as a blob. Set POSTROAD_BLOBS for this worker.")
        job.message._body = self._blobs.fetch(job.delivery.envelope.body)

    def _call_in_middleware(self, job: Job, index: int = 0) -> None:
        if index == len(self._middleware):
            tracking = job.tracking
            if tracking and self._options.is_workflow:
                self._tracked.run_workflow(job, tracking)
                return
            value = self._await_if_needed(job, self._handler.call(job.argument))
            if tracking:
                self._tracked.keep(tracking, value)
            return
        manager = self._middleware[index](job.message)
        if isinstance(manager, AbstractAsyncContextManager):
            job.uses_loop = True
            manager = EnteredOnLoop(self._process.loop, manager)
        with manager, _KeepOriginalError():
            self._call_in_middleware(job, index + 1)

    async def _call_in_middleware_async(self, job: Job, index: int = 0) -> None:
        if index == len(self._middleware):
            value = await self._handler.call(job.argument)
            if job.tracking:
                await self._tracked.keep_async(job.tracking, value)
            return
        manager = self._middleware[index](job.message)
        if isinstance(manager, AbstractAsyncContextManager):
            async with manager:
                with _KeepOriginalError():
                    await self._call_in_middleware_async(job, index + 1)
        else:
            with manager, _KeepOriginalError():
                await self._call_in_middleware_async(job, index + 1)

    def _await_if_needed(self, job: Job, result: object) -> object:
        # A plain decorator can hide an async function. Acking without awaiting would lose the work.
        if result is not None and isawaitable(result):
            job.uses_loop = True
            return on_loop(self._process.loop, result, copy_context())
        return result

    def _cancel_soon(self, job: Job, task: asyncio.Task[object] | None) -> None:
        def cancel() -> None:
            if task is not None and job.cancel and job.message.cancelled:
                task.cancel()

        self._process.loop.call_soon_threadsafe(cancel)


def _original(error: BaseException) -> BaseException:
    """The handler's own exception, if `error` is only contextlib's failure to modify it.

    contextlib assigns to an exception's `__traceback__`, which a frozen dataclass refuses.
    OpenTelemetry calls its `__str__`, which may raise.
    """
    original, is_exiting = error.__context__, False
    if original is None:
        return error
    for frame, _ in walk_tb(error.__traceback__):
        owner: object = frame.f_locals.get("self")
        if is_exiting and owner is original:
            return original
        is_exiting |= frame.f_code.co_name in ("__exit__", "__aexit__")
    return error


class _KeepOriginalError:
    """Lets each middleware see the handler's own exception, whatever an inner one made of it."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is not None and (original := _original(error)) is not error:
            raise original from original.__cause__


def decide_outcome(job: Job, options: Options, now: float) -> Outcome:
    """Turn a call's end into an outcome, and log it if it is a failure."""
    delivery = job.delivery
    job.ended_at, job.duration = now, now - job.started_at
    if job.interruption and _was_cut_short(job):
        if job.interruption is not Interruption.TIMEOUT and job.can_be_released:
            return Release(delivery)
        error = interruption_error(job, options)
        error.__cause__, job.error = job.error, error
    once = job.message._once
    is_duplicate = once is not None and once.is_duplicate
    if job.error is None or is_duplicate:
        job.is_healthy = None if is_duplicate else True
        if log.isEnabledFor(logging.DEBUG):
            verb = "Ran" if job.tracking and job.tracking.run else "Handled"
            log_message(logging.DEBUG, delivery, f"{verb} in {job.duration:.3f} s")
        return Ack(delivery)
    if isinstance(job.error, Snooze):
        if job.can_be_released:
            delay = job.error._retry_after
            if job.members:  # `BatchGate` shortens the delay for each event that expires sooner.
                return RetryLater(delivery, delay, is_snooze=True)
            return snooze(delivery, options, delay)
        job.error = refuse_snooze(job.error)
    if _may_be_due_to_a_stop_signal(job):
        return Release(delivery)
    job.error_summary = summarise(job.error)
    waits = job.can_be_released and is_broker_full(job.error)
    if job.members and not waits:  # No event is to blame yet, so `BatchGate` splits the batch.
        return RetryLater(delivery, 0)
    job.is_healthy = is_healthy(job.error)
    outcome = wait_for_room(delivery) if waits else after_failure(delivery, options, job.error)
    if isinstance(outcome, Dead):
        level, text = logging.ERROR, f"Dead-lettered after {counted(outcome.attempts, 'attempt')}"
        if is_outside_retry_on(job.error, options):
            text += ", since retry_on= does not list the error"
    elif has_expired_by(time() + outcome.delay, delivery, options):
        level, text = logging.WARNING, "Failed, and expires before its next attempt"
    else:
        level, text = logging.WARNING, f"Failed, to be tried again in {outcome.delay:.3g} s"
    shown = None if explains_itself(job.error) else job.error
    reporting = sentry.reporting(outcome, job.error) if isinstance(outcome, Dead) else None
    with reporting or nullcontext(False) as job.is_reported:
        log_message(level, delivery, f"{text}: {job.error_summary}", shown)
    return outcome


def _was_cut_short(job: Job) -> bool:
    """Whether an interrupted call may have left its work undone, even if it returned."""
    if job.interruption is Interruption.TIMEOUT or job.message._saw_cancellation:
        return True
    # The call ran to its end. Its own outcome is true, and the broker ignores that outcome if
    # another worker has the message now. But at a stop, an error may come from the stop itself,
    # and a cancelled message is not tried again.
    return job.interruption is not Interruption.LOST and job.error is not None


def _may_be_due_to_a_stop_signal(job: Job) -> bool:
    """Ctrl-C reaches a handler's programs too, and a stop must not cost an attempt."""
    is_deliberate = isinstance(job.error, Retry | Reject | PostroadError) or job.interruption
    return (
        job.can_be_released
        and not is_deliberate
        and programs.may_have_been_signalled(job.started_at)
    )


def interruption_error(job: Job, options: Options) -> TimeoutError:
    if job.interruption is Interruption.STOP:
        return TimeoutError("the worker stopped first, and an acked message cannot go back")
    return TimeoutError(f"the handler ran past its timeout of {options.timeout:g} s")


def log_failed_recovery(job: Job, error: BaseException) -> None:
    log_message(logging.ERROR, job.delivery, f"recover failed: {summarise(error)}", error)
