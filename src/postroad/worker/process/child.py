"""A child process: it runs one call at a time for its worker, which keeps the message's lease."""

import asyncio
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import Context
from queue import SimpleQueue
from typing import NamedTuple

from msgspec.structs import replace

from postroad.client.registry import Registry
from postroad.core.envelope import Delivery
from postroad.core.handler import Handler
from postroad.core.outcomes import Outcome
from postroad.core.results.record import ProgressFields
from postroad.telemetry import sentry
from postroad.worker.bridge import on_loop
from postroad.worker.call import LocalCall
from postroad.worker.context import ExecutionContext, ProcessContext
from postroad.worker.job import BatchJob, Job
from postroad.worker.lifespans import lifespans
from postroad.worker.process import programs, startup
from postroad.worker.process.child_protocol import (
    AttemptReply,
    AttemptRequest,
    CancelRequest,
    ProgressNotice,
    RecoverRequest,
)
from postroad.worker.process.launch import Launch, Notice, ParentCommand, Pipe
from postroad.worker.process.limits import ProcessLimits

_PROGRESS_INTERVAL = 0.2


class _PendingCall(NamedTuple):
    """An attempt or a `recover` that the worker has asked for, and that has not started yet."""

    job: Job
    is_recovery: bool


class _ProgressSender:
    """Passes a call's progress to the worker from a thread, so that `progress()` never blocks."""

    def __init__(self, replies: Pipe) -> None:
        self._replies = replies
        self._lock = threading.Lock()
        self._job: Job | None = None
        self._sent: ProgressFields | None = None
        self._thread: threading.Thread | None = None

    @contextmanager
    def of(self, job: Job) -> Iterator[None]:
        if job.tracking is not None:
            self._thread = self._thread or _start_thread(self._keep_sending)
            self._job, self._sent = job, None
        try:
            yield
        finally:
            self._send(is_last=True)

    def _keep_sending(self) -> None:
        while True:
            time.sleep(_PROGRESS_INTERVAL)
            self._send()

    def _send(self, is_last: bool = False) -> None:
        with self._lock:  # A notice must not follow the reply, or the next call would get it.
            progress = self._job and self._job.message._progress
            if progress and progress != self._sent:
                self._sent = progress
                self._replies.send(ProgressNotice(progress))
            if is_last:
                self._job = None


class ChildProcess:
    """Loads the app and runs its lifespans as a worker does, but never consumes a queue."""

    def __init__(self, launch: Launch, replies: Pipe) -> None:
        self._launch = launch
        self._replies = replies
        self._pending: SimpleQueue[_PendingCall | None] = SimpleQueue()
        self._job: Job | None = None
        self._progress = _ProgressSender(replies)
        self._calls: dict[str, tuple[Handler, LocalCall]] = {}
        self._limit_reached: str | None = None
        self._limits = None
        if launch.max_messages or launch.max_memory:
            self._limits = ProcessLimits(launch.max_messages, launch.max_memory, self._note_limit)

    def run(self, loop: asyncio.AbstractEventLoop) -> int:
        with suppress(OSError):  # A deploy may have deleted the directory.
            os.chdir(self._launch.directory)
        handlers = startup.load_handlers(self._launch)
        started, finished = loop.create_future(), Future[None]()
        lifespan_task = loop.create_task(self._keep_lifespans_open(handlers, started, finished))
        startup.run_loop_until(loop, started)
        if started.result():
            # Sync isolated handlers get the main thread, where they may use `signal` as a script
            # does. Otherwise the loop keeps it, as in the worker.
            if all(h.options.isolate and not h.is_async for h, _ in self._calls.values()):
                asyncio.set_event_loop(None)  # The loop is about to leave this thread.
                served = loop.create_future()
                loop_thread = _start_thread(lambda: startup.run_loop_until(loop, served))
                self._serve(lambda: loop.call_soon_threadsafe(served.set_result, None))
                loop_thread.join()
                finished.set_result(None)
            else:
                _start_thread(lambda: self._serve(lambda: finished.set_result(None)))
        startup.run_loop_until(loop, lifespan_task)
        lifespan_task.result()
        return 0

    def listen(self, commands: Pipe) -> None:
        """On a thread of its own: read the worker's requests, and exit if the worker dies."""
        while (request := commands.receive()) is not None:
            match request:
                case AttemptRequest():
                    self._pending.put(_PendingCall(self._new_job(request), is_recovery=False))
                case RecoverRequest(failed_attempt=failed):
                    job = self._job if failed is None else self._new_job(failed)
                    assert job is not None
                    self._pending.put(_PendingCall(job, is_recovery=True))
                case CancelRequest() if self._job is not None:
                    self._job.interrupt(request.why, time.monotonic())
                case ParentCommand.STOP:
                    self._pending.put(None)
        # The worker has died, and the lease with it, so the call must not go on.
        programs.exit_with_own(1, self._job.started_at if self._job else None)

    async def _keep_lifespans_open(
        self,
        handlers: dict[Registry, list[Handler]],
        started: asyncio.Future[bool],
        finished: Future[None],
    ) -> None:
        """Keep the lifespans open, in one task from their start to their end."""
        try:
            async with lifespans(registry for registry, own in handlers.items() if own):
                self._process = ProcessContext([])
                for registry, own in handlers.items():
                    context = ExecutionContext.of(registry, self._process)
                    self._calls |= {h.spec.name: (h, LocalCall(h, context)) for h in own}
                started.set_result(True)
                await startup.despite_cancellation(finished)
        finally:
            if not started.done():
                started.set_result(False)

    def _serve(self, on_done: Callable[[], object]) -> None:
        self._replies.send(Notice.READY)
        previous, variables = None, Context()
        try:
            while pending := self._pending.get():
                if pending.job is not previous:
                    previous, variables = pending.job, self._process.new_variables()
                if pending.is_recovery:
                    self._recover(pending.job, variables)
                    self._replies.send(True)
                else:
                    self._replies.send(self._attempt(pending.job, variables))
                    if pending.job.is_reported:
                        sentry.flush()  # The next call may have this process killed.
        finally:
            on_done()

    def _attempt(self, job: Job, variables: Context) -> AttemptReply:
        handler, call = self._calls[job.delivery.queue]
        job.in_child = handler.options.isolate
        # A child has no watchdog, and the lack of its ticks must not be taken for a freeze.
        self._process.stalls.resume()
        with self._progress.of(job):
            if handler.is_async:
                outcome: Outcome = on_loop(self._process.loop, call.attempt_async(job), variables)
            else:
                outcome = variables.run(call.attempt, job)
        if self._limits:
            self._limits.count_call()
            self._limits.check_memory()
        return AttemptReply(
            replace(outcome, delivery=None),
            job.error_summary,
            job.is_healthy,
            job.is_reported,
            job.is_duplicate,
            self._limit_reached,
            job.tracking,
            job.undecodable if isinstance(job, BatchJob) else set(),
        )

    def _recover(self, job: Job, variables: Context) -> None:
        handler, call = self._calls[job.delivery.queue]
        if job.duration is None:  # Another process made the attempt.
            variables.run(call.decode_for_recovery, job)
        if handler.is_async:
            on_loop(self._process.loop, call.recover_async(job), variables)
        else:
            variables.run(call.recover, job)

    def _new_job(self, request: AttemptRequest) -> Job:
        members = list(map(_job_of, request.members))
        job = BatchJob(members, lambda _: None) if members else _job_of(request.delivery)
        self._job = job
        job.message._once, job.error = request.once, request.error
        job.tracking = request.tracking
        return job

    def _note_limit(self, reason: str) -> None:
        self._limit_reached = reason


def _job_of(delivery: Delivery) -> Job:
    return Job(delivery, time.monotonic(), math.inf, lambda _: None)


def _start_thread(target: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=target, daemon=True)
    thread.start()
    return thread


def main() -> int:
    launch, commands, replies = startup.connect_to_parent()
    assert replies is not None
    child = ChildProcess(launch, replies)
    # A signal to the whole process group is meant for the worker, which decides when we stop.
    startup.on_stop_signals(lambda: None)
    _start_thread(lambda: child.listen(commands))
    return startup.run_main(child.run)


if __name__ == "__main__":
    sys.exit(main())
