"""The one thread of a process that talks to brokers, so that no handler can starve it."""

import asyncio
import atexit
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

_HEAD_START = 0.005
_HALT_PATIENCE = 1.0

_lock = threading.Lock()
_loop: asyncio.AbstractEventLoop | None = None
_inherited: list[object] = []


def new_event_loop() -> asyncio.AbstractEventLoop:
    try:
        import uvloop
    except ImportError:
        return asyncio.SelectorEventLoop()
    return uvloop.new_event_loop()


def loop() -> asyncio.AbstractEventLoop:
    """The thread's event loop, started on first use and afresh after a fork."""
    global _loop
    if _loop is None:
        with _lock:
            if _loop is None:
                started = new_event_loop()
                threading.Thread(
                    target=started.run_forever, name="postroad-io", daemon=True
                ).start()
                atexit.register(id, _Brake(started))
                _loop = started
    return _loop


def is_started() -> bool:
    return _loop is not None


def submit(work: Coroutine[Any, Any, T]) -> Future[T]:
    return asyncio.run_coroutine_threadsafe(work, loop())


def run(work: Coroutine[Any, Any, T]) -> T:
    """Run on the I/O thread and block until it is done."""
    future = submit(work)
    try:
        return future.result()
    finally:
        future.cancel()


async def arun(work: Coroutine[Any, Any, T]) -> T:
    """Run on the I/O thread, from another event loop."""
    return await asyncio.wrap_future(submit(work))


def after_next_request(step: Callable[..., object], *args: object) -> None:
    """On the I/O thread: put off what would hold the GIL while the broker waits for more work."""
    loop().call_later(_HEAD_START, step, *args)


def abandon(resource: object) -> None:
    """Keep what a fork inherited from being collected: closing it would harm the parent."""
    _inherited.append(resource)


class _Brake:
    """Halts the thread at exit, since a uvloop callback after Python has ended is a segfault.

    Any `atexit` function may still send, so it acts when `atexit` drops it, after the last.
    """

    def __init__(self, of_loop: asyncio.AbstractEventLoop) -> None:
        self._loop = of_loop
        self._halted = threading.Event()

    def __del__(self) -> None:
        if self._loop is _loop:  # Not one that a fork inherited.
            self._loop.call_soon_threadsafe(_halt, self._halted)
            self._halted.wait(_HALT_PATIENCE)


def _halt(halted: threading.Event) -> None:
    halted.set()
    threading.Event().wait()  # Stopping the loop instead would have its tasks reported as lost.


def _after_fork() -> None:
    global _lock, _loop
    abandon(_loop)
    _lock, _loop = threading.Lock(), None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
