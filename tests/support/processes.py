"""Starting, watching and killing real processes."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.waiting import TIMEOUT, until

ROOT = Path(__file__).parents[2]
POSTROAD = [sys.executable, "-m", "postroad"]

_EXIT_TIMEOUT = 5 * TIMEOUT
"""It is long, because a command such as the demo does a whole test's work before it exits."""


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _session_of(pid):
    try:
        return os.getsid(pid)
    except ProcessLookupError:
        return None


def run_cli(*args, env=None, cwd=ROOT, stdin=b""):
    """Run the `postroad` command as a process, and return its exit code and output."""
    done = subprocess.run(
        [*POSTROAD, *map(str, args)],
        env=os.environ | (env or {}),
        cwd=cwd,
        input=stdin,
        capture_output=True,
        timeout=_EXIT_TIMEOUT,
    )
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
    return done


class Process:
    """A command in a process group of its own, with its output in a file."""

    def __init__(self, command, log_path, env=None, cwd=ROOT):
        self._log_path = log_path
        with log_path.open("wb") as log:
            self._popen = subprocess.Popen(
                command,
                env=os.environ | (env or {}),
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.pid = self._popen.pid

    @property
    def log(self):
        return self._log_path.read_text(errors="replace")

    @property
    def consumers(self):
        """The ids of the worker processes that have started to consume, in order."""
        return list(
            map(int, dict.fromkeys(re.findall(r"\[(\d+)\] postroad: Consuming from", self.log)))
        )

    def is_running(self):
        return self._popen.poll() is None

    def send(self, signal_number):
        self._popen.send_signal(signal_number)

    def send_to_group(self, signal_number):
        if self._popen.returncode is not None and psutil.pid_exists(self.pid):
            return  # Our group is gone, and its id has been given to another process.
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal_number)

    def wait(self):
        return self._popen.wait(_EXIT_TIMEOUT)

    def stop(self):
        self.send(signal.SIGTERM)
        return self.wait()

    def kill(self):
        """SIGKILL all of it, as when its machine is lost."""
        self.send_to_group(signal.SIGKILL)
        self.wait()
        until(lambda: not self._live_consumers())

    def freeze(self):
        self.send_to_group(signal.SIGSTOP)
        for pid in self._live_consumers():
            until(lambda pid=pid: psutil.Process(pid).status() == psutil.STATUS_STOPPED)

    def thaw(self):
        self.send_to_group(signal.SIGCONT)

    def _live_consumers(self):
        """The session is compared, because the id of an ended process is soon given to another."""
        return [pid for pid in self.consumers if _session_of(pid) == self.pid and is_alive(pid)]
