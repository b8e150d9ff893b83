"""Ending the programs that handlers have started, so that none runs beside its message's retry.

A program whose parent has died is no longer our descendant. It is recognised by a marker in the
environment, which each of our processes passes on to all that it starts.
"""

import logging
import math
import os
import signal
import time
from contextlib import suppress
from typing import Any, NoReturn

from postroad.core.envelope import new_id

_VARIABLE = "POSTROAD_ANCESTORS"
_MAX_ROUNDS = 5
_CLOCK_SLACK = 1.5
"""The system gives the start time of a process only to about a second."""
_EXIT_TIMEOUT = 1.0
_KILL = getattr(signal, "SIGKILL", signal.SIGTERM)
_SIGNAL_WINDOW = 5.0
"""How long a program may take to exit after a stop signal."""

_signalled_at = -math.inf


def new_marker() -> tuple[str, dict[str, str]]:
    """A marker for a process that is about to start, and the environment that carries it."""
    marker = new_id()
    return marker, os.environ | {_VARIABLE: f"{os.environ.get(_VARIABLE, '')} {marker}".strip()}


def note_stop_signal() -> None:
    """This process got SIGINT or SIGTERM. If its whole group did, so did the programs."""
    global _signalled_at
    _signalled_at = time.monotonic()


def may_have_been_signalled(call_started_at: float) -> bool:
    """Whether a call that fails now may do so only because Ctrl-C has ended its program."""
    return call_started_at <= _signalled_at and time.monotonic() < _signalled_at + _SIGNAL_WINDOW


def suspend_own(call_started_at: float | None) -> list[Any]:
    """Freeze the programs of this process, which is about to exit, and return them."""
    return _suspend(os.environ[_VARIABLE].split()[-1], os.getpid(), call_started_at)


def exit_with_own(code: int, call_started_at: float | None) -> NoReturn:
    """Kill the programs of this process and exit, before a handler can notice that they died."""
    with suppress(Exception):
        logging.shutdown()
    try:
        for pid in [process.pid for process in suspend_own(call_started_at)]:
            with suppress(OSError):
                os.kill(pid, _KILL)  # Unlike psutil, this gives no other thread a turn.
    finally:
        os._exit(code)


def kill(marker: str, root: int | None, call_started_at: float | None) -> None:
    """End the process `root`, its descendants and all that has the marker, and wait for that."""
    import psutil

    processes = _suspend(marker, root, call_started_at)
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    deadline = time.monotonic() + _EXIT_TIMEOUT
    for process in processes:
        with suppress(psutil.Error):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.002)


def _suspend(marker: str, root: int | None, call_started_at: float | None) -> list[Any]:
    """Freeze them all before any is killed, so that none carries on as if its child had finished.

    A program in a session of its own was detached on purpose. It is included only if it began after
    `call_started_at`, the `time.monotonic()` at which the interrupted call started.
    """
    import psutil

    def is_ours(process: Any) -> bool:
        if process.pid == os.getpid() or process.status() == psutil.STATUS_ZOMBIE:
            return False
        if process not in tree and marker not in process.environ().get(_VARIABLE, ""):
            return False
        if not hasattr(os, "getsid") or os.getsid(process.pid) == os.getsid(0):
            return True
        age = time.time() - process.create_time()
        return (
            call_started_at is not None and age < time.monotonic() - call_started_at + _CLOCK_SLACK
        )

    tree: list[Any] = []
    suspended: list[Any] = []
    # A program may start another just before it is frozen, so look again until none is new.
    for _ in range(_MAX_ROUNDS):
        known = len(suspended)
        with suppress(psutil.Error):
            if root is not None:
                tree = [psutil.Process(root), *psutil.Process(root).children(recursive=True)]
        for process in dict.fromkeys([*tree, *psutil.process_iter()]):
            with suppress(psutil.Error, OSError):
                if process not in suspended and is_ours(process):
                    process.suspend()
                    suspended.append(process)
        if len(suspended) == known:
            break
    return suspended
