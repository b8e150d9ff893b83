"""The system's own threads and locks, also in a program that gevent has monkey-patched.

gevent turns threads into greenlets, which take turns on the thread that started them. The I/O
thread must stay a real one, or the program's greenlets would see its event loop as their own.
"""

import _thread
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from importlib import import_module
from typing import Any

from postroad.core.errors import ConfigError


def is_patched(module: str = "socket") -> bool:
    """Whether gevent has patched this standard module. Asking does not import gevent."""
    monkey = sys.modules.get("gevent.monkey")
    return monkey is not None and module in getattr(monkey, "saved", ())


def refuse_gevent() -> None:
    if is_patched("threading"):
        raise ConfigError(
            "gevent has monkey-patched threading in this process, but a worker needs real threads."
            " Call patch_all() only in the web server's entry point, such as wsgi.py, and run"
            " `postroad worker` on a module that does not import it."
        )


def _original(module: str, name: str) -> Any:
    if is_patched(module):
        return sys.modules["gevent.monkey"].get_original(module, name)
    return getattr(import_module(module), name)


Lock: Callable[[], _thread.LockType] = _original("_thread", "allocate_lock")
"""For data that senders share with the I/O thread. Its holder must not wait for anything, because
a greenlet that wants the lock blocks all the others."""

RLock: Callable[[], _thread.RLock] = _thread.RLock  # gevent leaves this one alone.

SimpleQueue = _original("queue", "SimpleQueue")


def start_thread(name: str, target: Callable[[], object]) -> None:
    """Start a daemon thread."""
    if is_patched("threading"):
        _original("_thread", "start_new_thread")(target, ())
    else:
        threading.Thread(target=target, name=name, daemon=True).start()


def new_future() -> Future[Any]:
    """A future for the I/O thread to finish. Under gevent, only `green.wait` may wait for it."""
    future: Future[Any] = Future()
    if is_patched():
        future._condition = threading.Condition(RLock())
    return future
