"""The end of a process that has sent."""

import subprocess
import sys

from tests.support.waiting import TIMEOUT

SLOW_EXIT = """
import atexit, ctypes, time
from postroad import App

app = App("shop", history=False)
@app.task
def work(): ...

def last_words():
    from postroad.runtime import io_thread
    work.enqueue()
    loop = io_thread.loop()
    loop.call_soon_threadsafe(loop.call_later, 0.7, int)
    time.sleep(0.2)  # A thread that wakes while Python is still ending is stopped safely.

atexit.register(last_words)
work.enqueue()

# A C library's own clean-up, which runs after Python has ended, and outlasts the timer.
libc = ctypes.CDLL(None)
libc.__cxa_atexit(libc.sleep, 1, None)
"""


def test_a_timer_that_comes_due_after_python_has_ended_does_not_crash_it(tmp_path):
    command = [sys.executable, "-c", SLOW_EXIT]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, timeout=TIMEOUT)
    assert (done.returncode, done.stderr) == (0, b"")
