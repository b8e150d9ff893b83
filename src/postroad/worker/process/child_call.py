"""Running one job in a child process, as the worker sees it."""

import dataclasses
import logging
import math
import threading
import time
from functools import partial
from typing import Any, Self

from msgspec.structs import replace

from postroad.core.envelope import new_id
from postroad.core.errors import ChildDied, WorkerKilled
from postroad.core.log import log
from postroad.core.outcomes import Ack, Outcome, Release
from postroad.runtime import io_thread
from postroad.runtime.threads import run_blocking
from postroad.telemetry.logs import log_message
from postroad.worker.call import decide_outcome, interruption_error, log_failed_recovery
from postroad.worker.job import BatchJob, Interruption, Job
from postroad.worker.local_queue import LocalQueue
from postroad.worker.process.child_pool import ChildPool
from postroad.worker.process.child_protocol import (
    AttemptReply,
    AttemptRequest,
    CancelRequest,
    ProgressNotice,
    RecoverRequest,
)
from postroad.worker.process.launch import Subprocess, describe_exit

_MAX_CHILD_DEATHS = 2
"""How many children a suspect must kill before it is given up. One death could be bad luck."""
_POLL_INTERVAL = 0.1


class ChildCall:
    """A `Call` that borrows a child from the pool. Use it as a context manager, on a thread."""

    def __init__(self, pool: ChildPool, queue: LocalQueue, job: Job) -> None:
        self._pool = pool
        self._queue = queue
        self._options = queue.options
        self._job = job
        self._child: Subprocess | None = None
        self._lock = threading.Lock()
        self._awaits_reply = False
        self._has_replied = False
        self._was_cancelled = False
        self._is_being_killed = False
        self._limit_reached: str | None = None
        self._death = ""

    def __enter__(self) -> Self:
        self._acquire()
        return self

    def __exit__(self, *_: object) -> None:
        child, self._child = self._child, None
        if child is None:
            return
        if self._awaits_reply or self._was_cancelled:  # A late request could reach its next call.
            self._pool.retire(child)
        elif self._limit_reached:
            log.info("Child process %d is replaced, since %s", child.pid, self._limit_reached)
            self._pool.replace(self._job, child)
        else:
            self._pool.release(self._job, child)

    @property
    def is_possible(self) -> bool:
        """False for a suspect for which no child can start. It then runs in the worker."""
        return bool(self._child or self._options.isolate or self._job.interruption)

    def attempt(self, job: Job) -> Outcome:
        for deaths in range(1, _MAX_CHILD_DEATHS + 1):
            if not self._acquire() or job.interruption or self._must_go_back():
                return self._outcome_without_call(job)
            if time.monotonic() > job.expires_at:  # A child can take seconds to start.
                job.dropped_as = "expired"
                return Ack(job.delivery)
            reply = self._ask(self._attempt_request(job))
            if reply is not None:
                return self._outcome_of(job, reply)
            if job.interruption:
                job.message._saw_cancellation = True
            elif job.error is not None:  # It was given up already, and decoding it was fatal.
                pass
            elif self._options.isolate:
                job.error = ChildDied(f"the process that ran this call died, with {self._death}")
            elif deaths < _MAX_CHILD_DEATHS and job.can_be_released:
                log_message(logging.WARNING, job.delivery, f"Its process died, with {self._death}")
                job.started_at = math.inf
                continue
            else:
                why = f"the process that ran this message alone died, with {self._death}"
                job.error = WorkerKilled(why)
            break
        return decide_outcome(job, self._options, time.monotonic())

    def recover(self, job: Job) -> None:
        job.restart_clock(math.inf)
        # The child that made the attempt still has the handler's exception. Any other gets ours.
        has_exception = self._child is not None and self._has_replied
        request = RecoverRequest(None if has_exception else self._attempt_request(job))
        if not self._acquire():
            log_failed_recovery(job, ChildDied("no child process could be started"))
        elif self._ask(request) is None:
            log_failed_recovery(job, ChildDied(f"its process died, with {self._death}"))

    def _acquire(self) -> bool:
        """Borrow a child, unless we have one. An isolated call waits until one can start."""
        job = self._job
        while self._child is None and not job.interruption:
            self._child = self._pool.acquire(job)
            self._was_cancelled = self._is_being_killed = False
            may_wait = self._options.isolate and not job.dead_letter and self._queue.is_starting
            if self._child or not may_wait or self._must_go_back():
                break
            time.sleep(_POLL_INTERVAL)
        return self._child is not None

    def _must_go_back(self) -> bool:
        """Whether a lease ran out, or the queue was paused or its breaker opened, as we waited."""
        job, queue = self._job, self._queue
        return job.can_be_released and (
            job.has_lapsed(time.monotonic())
            or queue.is_paused
            or (queue.breaker is not None and queue.breaker.state == "open")
        )

    def _attempt_request(self, job: Job) -> AttemptRequest:
        delivery = replace(job.delivery, receipt=job.can_be_released or None)
        # Each call gets a new token. With the old one, it would take the record that a dead child
        # committed for its own, and repeat that transaction.
        once = job.message._once and dataclasses.replace(job.message._once, token=new_id())
        members = [replace(member.delivery, receipt=True) for member in job.members]
        return AttemptRequest(delivery, once, job.error, job.tracking, members)

    def _ask(self, request: AttemptRequest | RecoverRequest) -> Any:
        """Send a request and wait for the reply. Returns None if the child died first."""
        job, child = self._job, self._child
        assert child is not None
        assert child.replies is not None
        self._awaits_reply = True
        job.started_at = time.monotonic()
        job.kill = partial(self._kill, child)
        child.commands.send(request)
        job.cancel = job.kill if self._options.isolate else partial(self._cancel, child)
        if job.interruption:
            job.cancel()
        while isinstance(reply := child.replies.receive(), ProgressNotice):
            job.message._progress = reply.progress
        with self._lock:
            self._awaits_reply = False
            job.cancel = job.kill = None
        if reply is None or self._is_being_killed:
            # The outcome must wait until the programs that the call started are gone too.
            self._child = None
            child.kill(job.started_at)
            self._death = describe_exit(child.wait())
        return None if self._is_being_killed and job.interruption else reply

    def _kill(self, child: Subprocess) -> None:
        with self._lock:
            if not self._awaits_reply or self._is_being_killed:
                return
            self._is_being_killed = True
        io_thread.submit(_kill_in_background(child, self._job.started_at))

    def _cancel(self, child: Subprocess) -> None:
        """Ask the child to interrupt a suspect's call, as the worker would its own."""
        with self._lock:
            if not self._awaits_reply:
                return
            self._was_cancelled = True
        child.commands.send(CancelRequest(self._job.interruption or Interruption.STOP))

    def _outcome_of(self, job: Job, reply: AttemptReply) -> Outcome:
        self._has_replied = True
        job.ended_at = time.monotonic()
        job.duration = job.ended_at - job.started_at
        job.error_summary, job.is_healthy = reply.error_summary, reply.is_healthy
        job.is_reported = reply.is_reported
        if job.message._once is not None:
            job.message._once.is_duplicate = reply.is_duplicate
        if job.tracking and reply.tracking:
            job.tracking.value, job.tracking.run = reply.tracking.value, reply.tracking.run
        if isinstance(job, BatchJob):
            job.undecodable = reply.undecodable
        self._limit_reached = reply.limit_reached
        return replace(reply.outcome, delivery=job.delivery)

    def _outcome_without_call(self, job: Job) -> Outcome:
        if job.can_be_released:
            return Release(job.delivery)
        job.started_at = time.monotonic()
        job.error = (
            interruption_error(job, self._options)
            if job.interruption
            else ChildDied("no child process could be started")
        )
        return decide_outcome(job, self._options, job.started_at)


async def _kill_in_background(child: Subprocess, call_started_at: float) -> None:
    try:
        await run_blocking(child.kill, call_started_at)
    finally:
        child.process.kill()  # Even if no thread could be started.
