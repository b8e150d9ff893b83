"""Starting a worker process, and the pipes between it and its parent.

The parent writes frames to the child's stdin: first a `Launch`, later an empty frame to ask for a
clean stop. When the pipe closes the parent is gone, which is how no child outlives it.
"""

import os
import subprocess
import sys
from contextlib import suppress
from enum import IntEnum
from pathlib import Path
from typing import IO

import msgspec
from msgspec import Struct

from postroad.core.urls import ConnectionURLs

DEFAULT_GRACE = 25.0


class Exit(IntEnum):
    """Codes that a handler's own `os._exit` is unlikely to use. Any other counts as a death."""

    CANNOT_START = 78
    DRAINED = 79


class Launch(Struct, frozen=True):
    targets: list[str]
    """Apps, as MODULE:APP."""
    import_path: list[str]
    modules: list[str] = []
    """More to import, where an app's own module does not import all its handlers."""
    addresses: ConnectionURLs = ConnectionURLs()
    """Those given override the apps' own."""
    only: list[str] = []
    burst: bool = False
    grace: float = DEFAULT_GRACE
    isolated: bool = False
    """Take deliveries from the parent, and answer on stdout."""
    json_logs: bool = False
    pulse_pipe: int | None = None
    """The descriptor on which the supervisor listens for metrics."""
    measures: bool = False
    """Whether this is the process that measures the queues for them."""


class Child:
    def __init__(self, launch: Launch) -> None:
        # -P: a user's queue.py or email.py must not shadow the standard library's for us.
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "postroad.worker.process.main"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE if launch.isolated else None,
            pass_fds=[] if launch.pulse_pipe is None else [launch.pulse_pipe],
        )
        # Through the pipe, since a command line would show the broker's password to all.
        self.tell(msgspec.msgpack.encode(launch))

    def tell(self, frame: bytes) -> None:
        assert self.process.stdin is not None
        with suppress(OSError, ValueError):  # It is dead, which its owner finds out by waiting.
            write_frame(self.process.stdin, frame)

    def hear(self) -> bytes | None:
        assert self.process.stdout is not None
        return read_frame(self.process.stdout)

    def ask_to_stop(self) -> None:
        self.tell(b"")

    def hang_up(self) -> None:
        """Make it stop as if its parent had died: almost at once."""
        assert self.process.stdin is not None
        with suppress(OSError):
            self.process.stdin.close()

    def reap(self) -> int:
        self.hang_up()
        code = self.process.wait()
        if self.process.stdout is not None:
            self.process.stdout.close()
        return code


def import_path() -> list[str]:
    """Where users expect their modules to be found: here first."""
    return [str(Path.cwd()), *sys.path]


def describe_exit(code: int) -> str:
    return f"signal {-code}" if code < 0 else f"exit code {code}"


def write_frame(pipe: IO[bytes], frame: bytes) -> None:
    pipe.write(len(frame).to_bytes(4) + frame)
    pipe.flush()


def read_frame(pipe: IO[bytes]) -> bytes | None:
    """The next frame, or None once the other side has gone."""
    header = pipe.read(4)
    frame = pipe.read(int.from_bytes(header))
    return frame if len(header) == 4 and len(frame) == int.from_bytes(header) else None


def take_over(descriptor: int, mode: str, replacement: int) -> IO[bytes]:
    """Keep a standard stream for ourselves, where handlers and their children cannot touch it."""
    pipe = os.fdopen(os.dup(descriptor), mode)
    os.dup2(replacement, descriptor)
    return pipe
