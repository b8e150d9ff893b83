"""A worker's child processes, for handlers with `isolate=True` and for suspected messages."""

import asyncio
import os
import subprocess
import threading
import time
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from postroad.client.registry import Registry
from postroad.core.handler import Handler
from postroad.core.log import log
from postroad.runtime import io_thread
from postroad.runtime.loops import SupervisedLoop, spawn
from postroad.runtime.threads import run_blocking
from postroad.worker.job import Job
from postroad.worker.process.launch import Launch, Notice, ParentCommand, Subprocess, describe_exit

_START_TIMEOUT = 120.0
_MAX_START_DELAY = 30.0
_STOP_TIMEOUT = 3.0
"""How long a child's lifespans get to end."""
_SUSPECT_IDLE_TIMEOUT = 2.0
"""How long an idle child waits for more suspects, which tend to come in groups."""


class _Kind(NamedTuple):
    """Children of one kind have loaded the same queues, and can stand in for each other."""

    queues: tuple[str, ...]
    is_for_suspects: bool


@dataclass
class _StartFailure:
    """Children of one kind cannot start. Each try loads the app, so tries are spaced out."""

    delay: float
    retry_at: float
    trouble: str | None
    """What the heartbeat reports. None while messages are still handled, in spite of the
    failure."""


class ChildPool:
    """Lends children to the threads that run jobs. A child starts when a job finds none idle.

    Each isolated queue has children of its own, which keep running while they are idle. The
    suspects of an app share other children, which are stopped soon after they become idle.
    """

    def __init__(self, launch: Launch, handlers: dict[Registry, list[Handler]]) -> None:
        self._launch = launch
        self._kinds: dict[str, _Kind] = {}
        for own in handlers.values():
            shared = _Kind(tuple(h.spec.name for h in own if not h.options.isolate), True)
            for handler in own:
                name = handler.spec.name
                self._kinds[name] = _Kind((name,), False) if handler.options.isolate else shared
        self._changed = threading.Condition()
        self._idle: dict[_Kind, list[tuple[Subprocess, float]]] = defaultdict(list)
        self._starting: dict[Subprocess, _Kind] = {}
        self._wanted = Counter[_Kind]()
        self._failures: dict[_Kind, _StartFailure] = {}
        self._stopping: set[asyncio.Task[None]] = set()
        self._is_closed = False
        self._protected: list[Job] = []
        self._reaper = SupervisedLoop("Stopping idle child processes", self._stop_idle)

    @property
    def trouble(self) -> str | None:
        """Why the messages of an isolated queue cannot be handled, if that is so."""
        return next(filter(None, [each.trouble for each in list(self._failures.values())]), None)

    def can_start_for(self, job: Job) -> bool:
        """False if the latest child for this job's queue failed to start."""
        return self._kinds[job.delivery.queue] not in self._failures

    def protect(self, job: Job) -> None:
        """Until this job ends, run every call in a child, so that none can kill the worker."""
        self._protected = [each for each in self._protected if each.outcome is None] + [job]

    @property
    def takes_every_call(self) -> bool:
        return bool(self._protected) and any(job.outcome is None for job in self._protected)

    def acquire(self, job: Job) -> Subprocess | None:
        """Wait for an idle child. Returns None if none can start, or if the job is interrupted."""
        kind = self._kinds[job.delivery.queue]
        with self._changed:
            self._wanted[kind] += 1
            try:
                while not job.interruption and not self._is_closed:
                    if child := self._take_idle(kind):
                        return child
                    if kind in self._failures and time.monotonic() < self._failures[kind].retry_at:
                        break
                    if self._may_start_another(kind):
                        self._start(kind)
                    self._changed.wait(0.05)
                return None
            finally:
                self._wanted[kind] -= 1

    def release(self, job: Job, child: Subprocess) -> None:
        """Take back a child that can run another call."""
        kind = self._kinds[job.delivery.queue]
        with self._changed:
            if failure := self._failures.get(kind):
                failure.trouble = None
            self._add_idle(kind, child)

    def replace(self, job: Job, child: Subprocess) -> None:
        """Start a successor to a child that has reached a limit, and then stop the child."""
        kind = self._kinds[job.delivery.queue]
        with self._changed:
            if not kind.is_for_suspects and not self._is_closed:
                self._start(kind)
        self.retire(child)

    def retire(self, child: Subprocess) -> None:
        """Have a child end its lifespans and exit, in the background. Call from any thread."""

        def begin() -> None:
            task = spawn("Stopping a child process", run_blocking(_stop, child))
            self._stopping.add(task)
            task.add_done_callback(self._stopping.discard)

        io_thread.loop().call_soon_threadsafe(begin)

    async def close(self) -> None:
        self._reaper.cancel()
        with self._changed:
            self._is_closed = True
            idle = [child for each in self._idle.values() for child, _ in each]
            self._idle.clear()
            for child in [*idle, *self._starting]:
                self.retire(child)
        await asyncio.sleep(0)
        await asyncio.gather(*self._stopping, return_exceptions=True)

    def _take_idle(self, kind: _Kind) -> Subprocess | None:
        while self._idle[kind]:
            child, _ = self._idle[kind].pop()
            if child.process.poll() is None:
                return child
            self.retire(child)  # It died while it was idle, which is no message's fault.
        return None

    def _add_idle(self, kind: _Kind, child: Subprocess) -> None:
        if self._is_closed:
            self.retire(child)
            return
        self._idle[kind].append((child, time.monotonic()))
        self._changed.notify_all()
        if kind.is_for_suspects:
            self._reaper.wake_threadsafe()

    def _may_start_another(self, kind: _Kind) -> bool:
        # Loading an app takes a core for a while, and a busy child may become idle meanwhile.
        at_once = 1 if kind.is_for_suspects or kind in self._failures else os.cpu_count() or 1
        starting = sum(each == kind for each in self._starting.values())
        return starting < min(self._wanted[kind], at_once)

    def _start(self, kind: _Kind) -> None:
        launch = replace(self._launch, only=list(kind.queues), excluded=[])
        try:
            child = Subprocess("child", launch, needs_replies=True)
        except OSError as error:
            self._note_failure(kind, str(error))
        else:
            self._starting[child] = kind
            io_thread.submit(self._await_ready(kind, child))

    async def _await_ready(self, kind: _Kind, child: Subprocess) -> None:
        assert child.replies is not None
        try:
            async with asyncio.timeout(_START_TIMEOUT):
                is_ready = await run_blocking(child.replies.receive) is Notice.READY
                failure = None if is_ready else describe_exit(await run_blocking(child.wait))
        except TimeoutError:
            failure = f"it was not ready within {_START_TIMEOUT:g} s"
        except RuntimeError as error:  # No thread can be started.
            failure = str(error)
        self._finish_start(kind, child, failure)

    def _finish_start(self, kind: _Kind, child: Subprocess, failure: str | None) -> None:
        with self._changed:
            del self._starting[child]
            if self._is_closed:  # `close` is already stopping it.
                return
            if failure is None:
                self._failures.pop(kind, None)
                self._add_idle(kind, child)
            else:
                self._note_failure(kind, failure)
                self.retire(child)

    def _note_failure(self, kind: _Kind, reason: str) -> None:
        text = f"A child process for {', '.join(kind.queues)} cannot start: {reason}"
        log.warning("%s", text)
        previous = self._failures.get(kind)
        delay = min(previous.delay * 2, _MAX_START_DELAY) if previous else 1.0
        trouble = None if kind.is_for_suspects else text  # Suspects run in the worker instead.
        self._failures[kind] = _StartFailure(delay, time.monotonic() + delay, trouble)
        self._changed.notify_all()

    async def _stop_idle(self) -> float | None:
        cutoff = time.monotonic() - _SUSPECT_IDLE_TIMEOUT
        with self._changed:
            shared = [idle for kind, idle in self._idle.items() if kind.is_for_suspects]
            for idle in shared:
                while idle and idle[0][1] < cutoff:
                    self.retire(idle.pop(0)[0])
            return _SUSPECT_IDLE_TIMEOUT / 4 if any(shared) else None


def _stop(child: Subprocess) -> None:
    child.commands.send(ParentCommand.STOP)
    with suppress(subprocess.TimeoutExpired):
        child.process.wait(_STOP_TIMEOUT)
    if child.process.returncode != 0:
        child.kill()
    child.wait()
