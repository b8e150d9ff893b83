"""Running a queue's ready jobs, at most `concurrency` at once, on threads or as asyncio tasks."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from typing import Any, Protocol

from postroad.runtime.threads import ThreadPool
from postroad.worker.context import ProcessContext
from postroad.worker.job import Job
from postroad.worker.local_queue import LocalQueue


class Slots(Protocol):
    """A slot is the right to run one call. A queue has `concurrency` of them.

    Slots are given two functions: `run` makes a job's call, and `fail` takes a job whose call could
    not be started. Neither of them raises.
    """

    def fill(self) -> None:
        """Start as many ready jobs as there are free slots. Call from any thread."""


class ThreadSlots:
    """Each queue waits for at most one thread at a time, so queues take turns at a full pool."""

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
    """Each call is a task of its own, so that it has its own context and can be cancelled."""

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
        self._tasks: dict[asyncio.Task[None], Job] = {}

    def fill(self) -> None:
        try:
            self._process.loop.call_soon_threadsafe(self._start_tasks)
        except RuntimeError:  # The host has closed its loop, so another worker must run the jobs.
            self._queue.stop()

    def _start_tasks(self) -> None:
        queue, process = self._queue, self._process
        while queue.running < queue.options.concurrency and (job := queue.next_job()):
            try:
                variables = process.new_variables()
                task = process.loop.create_task(self._run(job), context=variables)
            except BaseException as error:  # The user may have set a task factory.
                self._fail(job, error)
            else:
                queue.running += 1
                self._tasks[task] = job
                task.add_done_callback(self._free_slot)

    def _free_slot(self, task: asyncio.Task[None]) -> None:
        job = self._tasks.pop(task)
        self._queue.running -= 1
        if job.outcome is None:  # Other code on the loop cancelled the task before its first step.
            if job.can_be_released:
                job.release()
            else:
                self._queue.ready.appendleft(job)
        self._start_tasks()
