"""Running a queue's ready jobs, at most `concurrency` at once, on threads or as asyncio tasks."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from contextvars import Context
from typing import Any, Protocol

from postroad.runtime.threads import ThreadPool
from postroad.worker.context import ProcessContext
from postroad.worker.job import Job
from postroad.worker.local_queue import LocalQueue

_SWEEP_INTERVAL = 0.25


class Slots(Protocol):
    """A slot is the right to run one call. A queue has `concurrency` of them.

    Slots are given two functions: `run` makes a job's call, and `fail` takes a job whose call could
    not be started. Neither of them raises.
    """

    def fill(self) -> None:
        """Start as many ready jobs as there are free slots. Call from any thread."""


class ThreadSlots:
    """Runs a queue's jobs on the threads of a shared pool.

    Each queue waits for at most one thread at a time, so queues take turns when the pool is full.
    """

    def __init__(
        self,
        queue: LocalQueue,
        process: ProcessContext,
        threads: ThreadPool,
        run: Callable[[Job], None],
        fail: Callable[[Job, BaseException], None],
    ) -> None:
        self._queue = queue
        self._process = process
        self._threads = threads
        self._run = run
        self._fail = fail
        self._lock = threading.Lock()
        self._awaits_thread = False

    def fill(self) -> None:
        queue = self._queue
        with self._lock:
            if self._awaits_thread or not queue.ready or queue.running >= queue.options.concurrency:
                return
            self._awaits_thread = True
        try:
            self._threads.submit(self._work)
        except BaseException as error:
            with self._lock:
                self._awaits_thread = False
            while job := queue.next_job():  # No thread may ever come for them.
                self._fail(job, error)

    def _work(self) -> None:
        with self._lock:
            self._awaits_thread = False
            if self._queue.running >= self._queue.options.concurrency:
                return  # The pool has kept this call although `submit` raised.
            self._queue.running += 1
        try:
            job = self._queue.next_job()
            self.fill()
            while job is not None:
                try:
                    self._process.new_variables().run(self._run, job)
                except BaseException as error:
                    self._fail(job, error)
                if self._threads.has_waiting_calls:
                    break
                job = self._queue.next_job()
        finally:
            with self._lock:
                self._queue.running -= 1
            self.fill()


class TaskSlots:
    """Runs a queue's jobs on the handlers' event loop.

    Each call is a task of its own, so that it has its own context and can be cancelled.
    """

    def __init__(
        self,
        queue: LocalQueue,
        process: ProcessContext,
        run: Callable[[Job], Coroutine[Any, Any, None]],
        fail: Callable[[Job, BaseException], None],
    ) -> None:
        self._queue = queue
        self._process = process
        self._run = run
        self._fail = fail
        self._tasks: dict[Job, asyncio.Task[None]] = {}
        self._is_starting = False
        self._sweep_timer: asyncio.TimerHandle | None = None

    def fill(self) -> None:
        try:
            self._process.loop.call_soon_threadsafe(self._start_tasks)
        except RuntimeError:  # The user's loop is closed, so another worker must run the jobs.
            self._queue.stop()

    def _start_tasks(self) -> None:
        if self._is_starting:  # An eager task factory runs each task inside `create_task`.
            return
        queue, process = self._queue, self._process
        self._is_starting = True
        while queue.running < queue.options.concurrency and (job := queue.next_job()):
            queue.running += 1
            try:
                variables = process.new_variables()
                self._tasks[job] = process.loop.create_task(self._run(job), context=variables)
            except BaseException as error:  # The user may have set a task factory.
                queue.running -= 1
                self._fail(job, error)
        self._is_starting = False
        if self._sweep_timer is None and self._tasks:
            # A copy of the current context would keep a finished call's message in memory.
            empty = Context()
            self._sweep_timer = process.loop.call_later(_SWEEP_INTERVAL, self._sweep, context=empty)

    def free(self, job: Job) -> None:
        """Free the job's slot. `run` must call this last, as a wrapper would slow every message."""
        self._tasks.pop(job, None)
        self._queue.running -= 1
        self._start_tasks()

    def _sweep(self) -> None:
        """Free the slots of tasks that other code on the loop cancelled before their first step.

        A done callback on each task would do the same, but would slow every message down.
        """
        self._sweep_timer = None
        for job in [job for job, task in self._tasks.items() if task.done()]:
            if self._tasks.pop(job).cancelled():
                self._queue.running -= 1
                self._queue.ready.appendleft(job)
        self._start_tasks()
