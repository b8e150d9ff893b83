"""Keeps worker processes alive, replaces those that ask for it, and stops them together.

The supervisor imports neither the user's apps nor asyncio, so it starts quickly and stays small.
"""

import math
import queue
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Protocol

from msgspec.structs import replace

from postroad.core.log import log
from postroad.runtime.native import refuse_gevent
from postroad.telemetry.heartbeats import ProcessMetrics
from postroad.worker.process.launch import (
    ExitCode,
    Launch,
    Notice,
    ParentCommand,
    Subprocess,
    describe_exit,
)

_HEALTHY_AFTER = 10.0
"""A process that dies sooner than this after its start doubles the delay before the next
restart."""
_MAX_RESTART_DELAY = 5.0
_KILL_MARGIN = 10.0
"""The time after the grace in which a process cancels handlers, settles and ends its lifespans."""
_SUCCESSOR_TIMEOUT = 30.0
"""A successor may be waiting for a lock or a port that the old process holds. So after this long,
the old process retires even if its successor is not ready."""


class Monitor(Protocol):
    """Receives the metrics of each process, by its pid. It is called on background threads."""

    def record(self, pid: int, metrics: ProcessMetrics) -> None: ...

    def retiring(self, pid: int) -> None:
        """The process has been replaced, so its health no longer matters."""

    def ended(self, pid: int) -> None: ...


@dataclass(eq=False)
class _Slot:
    """A position for one worker process. The supervisor keeps `--processes` of them filled."""

    number: int
    start_at: float = 0
    """When its next process should start. It is infinite while the slot has a process."""
    quick_deaths: int = 0
    has_restarted: bool = False


@dataclass(eq=False)
class _Supervised:
    """A worker process, from its start until it has exited."""

    process: Subprocess
    slot: _Slot
    started_at: float = field(default_factory=time.monotonic)
    is_outgoing: bool = False
    """Whether it has given up its slot to a successor."""
    retire_at: float = math.inf
    """When to tell it to exit, even if its successor is not ready."""
    kill_at: float = math.inf
    """When to kill it. This is infinite until it has been told to stop."""


class Supervisor:
    """Starts, restarts and stops the worker processes of `postroad worker`.

    Its state changes only on the main thread. Signals and other threads post actions to that
    thread.
    """

    def __init__(
        self, launch: Launch, processes: int, reload: bool, monitor: Monitor | None
    ) -> None:
        self._launch = launch
        self._reload = reload
        self._monitor = monitor
        self._slots = [_Slot(number) for number in range(processes)]
        self._workers: list[_Supervised] = []
        self._actions: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._is_stopping = False
        self._exit_code = 0

    def run(self) -> int:
        refuse_gevent()  # If manage.py has patched this process, no worker would notice.
        self._handle_signals()
        done = threading.Event()
        if self._reload:
            threading.Thread(target=self._watch_files, args=[done]).start()
        try:
            while self._slots or self._workers:
                self._act_on_deadlines()
                with suppress(queue.Empty):
                    self._actions.get(timeout=0.1)()
        finally:
            done.set()
        return self._exit_code

    def _handle_signals(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, _: self._post(self._on_signal, number))
        # Whatever started us may have blocked signals, or ignored SIGCHLD, which hides exit codes.
        if hasattr(signal, "SIGCHLD"):
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, [])

    def _post(self, action: Callable[..., None], *args: object) -> None:
        self._actions.put(partial(action, *args))

    def _act_on_deadlines(self) -> None:
        now = time.monotonic()
        for slot in self._slots:
            if now >= slot.start_at:
                self._start(slot)
        for worker in self._workers:
            if now >= worker.retire_at:
                self._retire(worker)
            if now >= worker.kill_at:
                log.error("Process %d did not stop in time, so it is killed", worker.process.pid)
                worker.process.kill()
                worker.kill_at = now + _KILL_MARGIN

    def _start(self, slot: _Slot) -> None:
        launch = self._launch
        if self._monitor is not None:
            launch = replace(launch, reports_metrics=True, measures_queues=slot.number == 0)
        process = None
        try:
            process = Subprocess("main", launch, needs_replies=False)
            worker = _Supervised(process, slot)
            threading.Thread(target=self._watch, args=[worker], daemon=True).start()
        except (OSError, RuntimeError) as error:  # The system is out of processes or of memory.
            log.warning("A process could not be started, and will be tried again: %s", error)
            if process is not None:
                process.kill()
                process.wait()
            slot.start_at = time.monotonic() + 1
        else:
            slot.start_at = math.inf
            self._workers.append(worker)

    def _watch(self, worker: _Supervised) -> None:
        """On a thread of its own: pass on what the process reports, until it exits."""
        process, monitor = worker.process, self._monitor
        try:
            while process.replies and (reply := process.replies.receive()) is not None:
                if isinstance(reply, Notice):
                    self._post(self._on_notice, worker, reply)
                elif monitor is not None:
                    try:
                        monitor.record(process.pid, reply)
                    except Exception:  # We must read on, or the process's notices would be lost.
                        log.exception("The metrics of process %d were not recorded", process.pid)
        finally:
            process.process.wait()
            self._post(self._on_exit, worker)

    def _on_notice(self, worker: _Supervised, notice: Notice) -> None:
        if notice is Notice.READY and not worker.is_outgoing:
            self._retire_predecessors(worker.slot)
        elif notice is Notice.NEEDS_SUCCESSOR and worker.kill_at == math.inf:
            worker.is_outgoing = True
            worker.retire_at = time.monotonic() + _SUCCESSOR_TIMEOUT
            worker.slot.start_at, worker.slot.has_restarted = 0, True

    def _retire_predecessors(self, slot: _Slot) -> None:
        for worker in self._workers:
            if worker.slot is slot and worker.retire_at < math.inf:
                self._retire(worker)

    def _retire(self, worker: _Supervised) -> None:
        worker.retire_at = math.inf
        worker.process.commands.send(ParentCommand.RETIRE)
        if self._monitor is not None:
            self._monitor.retiring(worker.process.pid)

    def _on_exit(self, worker: _Supervised) -> None:
        code, slot = worker.process.wait(), worker.slot
        self._workers.remove(worker)
        if self._monitor is not None:
            self._monitor.ended(worker.process.pid)
        if code not in (0, ExitCode.DRAINED):
            worker.process.kill()  # Its programs would run beside the retries of its messages.
        if worker.is_outgoing or self._is_stopping:
            return
        self._retire_predecessors(slot)  # They may hold something that this process needed.
        if code == ExitCode.DRAINED:
            self._slots.remove(slot)
        elif worker.kill_at < math.inf:  # We stopped it, for a reload.
            slot.start_at = 0
        elif code == ExitCode.CANNOT_START and self._reload:
            log.warning("Waiting for a file to change")
        elif code == ExitCode.CANNOT_START and not slot.has_restarted:
            self._exit_code = 2
            self._stop()
        else:
            text = "Process %d ended with %s, and is replaced"
            log.warning(text, worker.process.pid, describe_exit(code))
            self._schedule_restart(slot, lifetime=time.monotonic() - worker.started_at)

    def _schedule_restart(self, slot: _Slot, lifetime: float) -> None:
        slot.quick_deaths = 0 if lifetime > _HEALTHY_AFTER else min(slot.quick_deaths + 1, 16)
        slot.start_at = time.monotonic() + min(0.02 * 2**slot.quick_deaths, _MAX_RESTART_DELAY)
        slot.has_restarted = True

    def _on_signal(self, number: int) -> None:
        if not self._is_stopping:
            log.info("Stopping: handlers have %g s to finish", self._launch.grace)
            self._stop()
        elif number == signal.SIGINT:
            log.info("Stopping now")
            for worker in self._workers:
                worker.process.commands.close()  # It then acts as if we had died.

    def _stop(self) -> None:
        self._is_stopping, self._slots = True, []
        self._stop_workers()

    def _stop_workers(self) -> None:
        deadline = time.monotonic() + self._launch.grace + _KILL_MARGIN
        for worker in self._workers:
            worker.process.commands.send(ParentCommand.STOP)
            worker.kill_at = min(worker.kill_at, deadline)

    def _restart_all(self) -> None:
        filled = {worker.slot for worker in self._workers if not worker.is_outgoing}
        for slot in self._slots:
            if slot not in filled:
                slot.start_at = 0
        self._stop_workers()

    def _watch_files(self, done: threading.Event) -> None:
        from watchfiles import PythonFilter, watch

        for changes in watch(Path.cwd(), watch_filter=PythonFilter(), stop_event=done):
            log.info("Reloading: %s changed", min(path for _, path in changes))
            self._post(self._restart_all)
