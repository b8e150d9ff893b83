"""Keeps worker processes alive, and stops them together."""

import math
import os
import queue
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Protocol

import msgspec
from msgspec.structs import replace

from postroad.core.log import log
from postroad.telemetry.heartbeats import ProcessMetrics
from postroad.worker.process.launch import Child, Exit, Launch, describe_exit, read_frame

_HEALTHY_AFTER = 10.0
_LONGEST_PAUSE = 5.0
_KILL_MARGIN = 10.0
"""After the grace: time to cancel handlers, settle and end lifespans."""


class Monitor(Protocol):
    """Hears from the processes, on threads of ours."""

    def heard(self, slot: int, pulse: ProcessMetrics) -> None: ...

    def ended(self, slot: int) -> None: ...


class Slot:
    """One place for a process."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.child: Child | None = None
        self.start_at = 0.0
        self.kill_at = math.inf
        self.deaths = 0
        self.ever_replaced = False


class Supervisor:
    """All state changes on the main thread: signals and other threads only post to it."""

    def __init__(
        self, launch: Launch, processes: int, reload: bool, monitor: Monitor | None
    ) -> None:
        self._monitor = monitor
        self._launch = launch
        self._slots = [Slot(number) for number in range(processes)]
        self._reload = reload
        self._posts: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._stopping = False
        self._exit_code = 0

    def run(self) -> int:
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, lambda number, _: self._post(self._on_signal, number))
        done = threading.Event()
        watcher = threading.Thread(target=self._watch_files, args=[done])
        if self._reload:
            watcher.start()
        try:
            while self._slots:
                for slot in self._slots:
                    self._tend(slot)
                with suppress(queue.Empty):
                    self._posts.get(timeout=0.1)()
        finally:
            done.set()
        return self._exit_code

    def _post(self, action: Callable[..., None], *args: object) -> None:
        self._posts.put(partial(action, *args))

    def _tend(self, slot: Slot) -> None:
        now = time.monotonic()
        if slot.child is None and now >= slot.start_at:
            slot.child, slot.start_at = self._start(slot), now
        elif slot.child is not None and now >= slot.kill_at:
            log.error("Process %d did not stop in time, so it is killed", slot.child.process.pid)
            slot.child.process.kill()
            slot.kill_at = time.monotonic() + _KILL_MARGIN

    def _start(self, slot: Slot) -> Child:
        listening = None
        if self._monitor is None:
            child = Child(self._launch)
        else:
            ours, theirs = os.pipe()
            child = Child(replace(self._launch, pulse_pipe=theirs, measures=slot.number == 0))
            os.close(theirs)
            listening = _in_background(_listen, ours, partial(self._monitor.heard, slot.number))
        _in_background(self._await_exit, slot, child, listening)
        return child

    def _await_exit(self, slot: Slot, child: Child, listening: threading.Thread | None) -> None:
        child.process.wait()
        if listening and self._monitor:
            listening.join(timeout=1)  # A handler's fork may keep the pipe open.
            self._monitor.ended(slot.number)
        self._post(self._on_exit, slot, child)

    def _on_exit(self, slot: Slot, child: Child) -> None:
        code, asked = child.reap(), slot.kill_at < math.inf
        slot.child, slot.kill_at = None, math.inf
        if self._stopping or code == Exit.DRAINED:
            self._slots.remove(slot)
        elif asked:
            slot.start_at = 0
        elif code == Exit.CANNOT_START and self._reload:
            log.warning("Waiting for a file to change")
            slot.start_at = math.inf
        elif code == Exit.CANNOT_START and not slot.ever_replaced:
            self._exit_code = 2
            self._stop()
        else:
            log.warning(
                "Process %d ended with %s, and is replaced", child.process.pid, describe_exit(code)
            )
            self._schedule_replacement(slot)

    def _schedule_replacement(self, slot: Slot) -> None:
        now = time.monotonic()
        slot.deaths = 0 if now - slot.start_at > _HEALTHY_AFTER else min(slot.deaths + 1, 16)
        slot.start_at = now + min(0.02 * 2**slot.deaths, _LONGEST_PAUSE)
        slot.ever_replaced = True

    def _on_signal(self, number: int) -> None:
        if not self._stopping:
            log.info("Stopping: handlers have %g s to finish", self._launch.grace)
            self._stop()
        elif number == signal.SIGINT:
            log.info("Stopping now")
            for slot in self._slots:
                if slot.child is not None:
                    slot.child.hang_up()

    def _stop(self) -> None:
        self._stopping = True
        self._slots = [slot for slot in self._slots if slot.child is not None]
        self._retire_all()

    def _retire_all(self) -> None:
        for slot in self._slots:
            if slot.child is None:
                slot.start_at = 0
            else:
                slot.child.ask_to_stop()
                deadline = time.monotonic() + self._launch.grace + _KILL_MARGIN
                slot.kill_at = min(slot.kill_at, deadline)

    def _watch_files(self, done: threading.Event) -> None:
        from watchfiles import PythonFilter, watch

        for changes in watch(Path.cwd(), watch_filter=PythonFilter(), stop_event=done):
            log.info("Reloading: %s changed", min(path for _, path in changes))
            self._post(self._retire_all)


def _listen(descriptor: int, hear: Callable[[ProcessMetrics], None]) -> None:
    with os.fdopen(descriptor, "rb") as pipe:
        while frame := read_frame(pipe):
            hear(msgspec.msgpack.decode(frame, type=ProcessMetrics))


def _in_background(work: Callable[..., None], *args: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=args, daemon=True)
    thread.start()
    return thread
