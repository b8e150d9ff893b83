"""Starting one of Postroad's processes, and the pipes between it and its parent.

The parent sends commands to the process's stdin, beginning with a `Launch`. The process answers on
a pipe of its own. When stdin closes, the parent has gone, and so no process outlives its parent.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from enum import Enum, IntEnum
from pathlib import Path
from typing import Any
from weakref import WeakSet

from msgspec import Struct, field
from msgspec.structs import replace

from postroad.core.urls import ConnectionURLs
from postroad.worker.process import programs

DEFAULT_GRACE = 25.0

CAN_PASS_PIPES = hasattr(os, "fork")
"""Whether a new process can inherit a pipe besides its standard streams. On Windows it cannot."""


class ExitCode(IntEnum):
    """The exit codes that tell the supervisor why a worker process ended.

    They are numbers that a handler's own `os._exit` is unlikely to use.
    """

    CANNOT_START = 78
    DRAINED = 79
    """With `--burst`, no work was left."""


class ParentCommand(Enum):
    """What a supervisor tells a worker process, or a worker tells its child, to end it."""

    STOP = "finish the running calls within the grace, and exit"
    RETIRE = "a successor has taken over, so finish the running calls and exit"


class Notice(Enum):
    """What a process tells its parent about its own state."""

    READY = "the apps are loaded and the lifespans have started"
    NEEDS_SUCCESSOR = "this process should be replaced"


def working_directory() -> str:
    try:
        return str(Path.cwd())
    except FileNotFoundError:  # A deploy has deleted the directory.
        return os.curdir


class Launch(Struct, frozen=True):
    """What a new process should load and do."""

    targets: list[str]
    """Apps, as MODULE:APP."""
    import_path: list[str]
    modules: list[str] = []
    """Further modules to import, for an app whose own module does not import all its handlers."""
    directory: str = field(default_factory=working_directory)
    """Where a child starts, even if its worker has moved. Relative paths in URLs depend on it."""
    urls: ConnectionURLs = ConnectionURLs()
    """The URLs that override the apps' own. One that is None overrides nothing."""
    only: list[str] = []
    excluded: list[str] = []
    burst: bool = False
    grace: float = DEFAULT_GRACE
    threads: int | None = None
    max_messages: int | None = None
    max_memory: int | None = None
    json_logs: bool = False
    reports_metrics: bool = False
    measures_queues: bool = False
    """Counting a queue's messages can be costly, so only one of the processes does it."""
    reply_descriptor: int | None = None
    """Where the process answers. `Subprocess` sets this, and 1 means that it must use stdout."""


class Pipe:
    """One end of a pipe that carries pickled objects between two of our own processes."""

    def __init__(self, descriptor: int, mode: str) -> None:
        os.set_inheritable(descriptor, False)
        self._file = os.fdopen(descriptor, mode)
        self._descriptor: int | None = descriptor
        self._lock = threading.Lock()
        _pipes.add(self)

    def send(self, value: object) -> None:
        """Send an object. If the other process has died, this does nothing.

        The parent finds out about a death when it waits for the process.
        """
        data = pickle.dumps(value)
        with self._lock, suppress(OSError, ValueError):
            self._file.write(data)
            self._file.flush()

    def receive(self) -> Any:
        """The next object, or None once the other side has gone."""
        try:
            return pickle.load(self._file)
        except (EOFError, pickle.UnpicklingError, ValueError):  # ValueError: we closed the pipe.
            return None

    def close(self) -> None:
        self._descriptor = None
        with suppress(OSError):
            self._file.close()


_pipes: WeakSet[Pipe] = WeakSet()


def _disconnect_inherited_pipes() -> None:
    """A handler's fork must not keep our pipes open, or a death would go unnoticed."""
    for pipe in list(_pipes):
        if pipe._descriptor is not None:
            null = os.open(os.devnull, os.O_RDWR)
            os.dup2(null, pipe._descriptor, inheritable=False)
            os.close(null)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disconnect_inherited_pipes)


class Subprocess:
    """A worker process or a child process, as its parent sees it."""

    def __init__(self, module: str, launch: Launch, *, needs_replies: bool) -> None:
        """Without `needs_replies`, a system that cannot pass pipes leaves `replies` as None."""
        open_missing_standard_streams()
        self._marker, environment = programs.new_marker()
        their_stdin, our_commands = os.pipe()
        self.commands = Pipe(our_commands, "wb")
        self.replies: Pipe | None = None
        their_replies = None
        try:
            if CAN_PASS_PIPES or needs_replies:
                our_replies, their_replies = os.pipe()
                self.replies = Pipe(our_replies, "rb")
            # With -P, a user's queue.py or email.py cannot hide the standard library's from us.
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.{module}"],
                env=environment,
                stdin=their_stdin,
                stdout=None if CAN_PASS_PIPES else their_replies,
                pass_fds=[their_replies] if CAN_PASS_PIPES and their_replies else [],
            )
        finally:
            for descriptor in (their_stdin, their_replies):
                if descriptor is not None:
                    os.close(descriptor)
        self.pid = self.process.pid
        # The launch goes through the pipe, because anyone can read a command line's passwords.
        descriptor = their_replies if CAN_PASS_PIPES or their_replies is None else 1
        self.commands.send(replace(launch, reply_descriptor=descriptor))

    def kill(self, call_started_at: float | None = None) -> None:
        """End the process, if it still runs, and the programs that it started."""
        root = self.pid if self.process.poll() is None else None
        programs.kill(self._marker, root, call_started_at)
        self.process.kill()

    def wait(self) -> int:
        """Wait for the exit, close the pipes, and return the exit code."""
        code = self.process.wait()
        self.commands.close()
        if self.replies is not None:
            self.replies.close()
        return code


def open_missing_standard_streams() -> None:
    """Open the null device for a closed stdin, stdout or stderr.

    Otherwise the next pipe or socket would get that stream's descriptor number.
    """
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def import_path() -> list[str]:
    """Where users expect their modules to be found: in the working directory first."""
    # If that directory has been deleted, importing from a relative path would raise.
    directory = working_directory()
    if directory == os.curdir:
        return [path for path in sys.path if Path(path).is_absolute()]
    return [directory, *sys.path]


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exit code {code}"
    meaning = "Killed, as when memory runs out" if code == -9 else signal.strsignal(-code)
    return f"signal {-code} ({meaning})"
