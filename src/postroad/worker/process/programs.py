"""Ending the programs that handlers have started, so that none runs beside its message's retry.

A program whose parent has died is no longer our descendant. It is recognised by a marker in the
environment, which each of our processes passes on to all that it starts.
"""

import os
import time
from contextlib import suppress
from typing import Any

from postroad.core.envelope import new_id

_VARIABLE = "POSTROAD_ANCESTORS"
_MAX_ROUNDS = 5
_CLOCK_SLACK = 1.5
"""The system gives the start time of a process only to about a second."""


def new_marker() -> tuple[str, dict[str, str]]:
    """A marker for a process that is about to start, and the environment that carries it."""
    marker = new_id()
    return marker, os.environ | {_VARIABLE: f"{os.environ.get(_VARIABLE, '')} {marker}".strip()}


def kill_own(call_started_at: float | None) -> None:
    """End the programs of this process, which is about to exit."""
    kill(os.environ[_VARIABLE].split()[-1], os.getpid(), call_started_at)


def kill(marker: str, root: int | None, call_started_at: float | None) -> None:
    """End the process `root` unless it is this one, its descendants, and all that has the marker.

    A program in a session of its own was detached on purpose. It is ended only if it began after
    `call_started_at`, the `time.monotonic()` at which the interrupted call started.
    """
    import psutil

    def is_doomed(process: Any) -> bool:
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

    tree = []
    with suppress(psutil.Error):
        if root is not None:
            tree = [psutil.Process(root), *psutil.Process(root).children(recursive=True)]
    # A program may start another just before it is killed, so look again until none is left.
    for _ in range(_MAX_ROUNDS):
        killed = 0
        for process in dict.fromkeys([*tree, *psutil.process_iter()]):
            with suppress(psutil.Error, OSError):
                if is_doomed(process):
                    process.kill()
                    killed += 1
        if not killed:
            return
        time.sleep(0.005)
