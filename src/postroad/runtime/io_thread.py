"""The I/O thread, whose event loop opens every broker connection of a process.

Only a direct send uses a connection from a caller's thread. No handler runs on the I/O thread, so
no handler can delay the renewal of a lease.
"""

import asyncio
import atexit

# Client libraries need this module, which cannot be imported once the main thread has ended.
import concurrent.futures.thread  # noqa: F401
import os
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from postroad.runtime import native

T = TypeVar("T")

_DEFERRAL = 0.005
_HALT_TIMEOUT = 1.0
_LONG_WAIT = 3600.0

_lock = native.Lock()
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
                started = _start()
                atexit.register(id, _HaltAtExit(started))
                _loop = started
    return _loop


def _start() -> asyncio.AbstractEventLoop:
    if not native.is_patched("threading"):
        started = new_event_loop()
        native.start_thread("postroad-io", started.run_forever)
        return started

    from postroad.runtime.green import GreenEventLoop

    created = native.SimpleQueue()

    def serve() -> None:
        try:
            created.put(own := GreenEventLoop())
        except Exception as error:
            created.put(error)
        else:
            own.run_forever()

    native.start_thread("postroad-io", serve)
    result: asyncio.AbstractEventLoop | Exception = created.get()
    if isinstance(result, Exception):
        raise result
    return result


def is_started() -> bool:
    return _loop is not None


def is_current() -> bool:
    """Whether the calling code runs on the I/O thread."""
    return _loop is not None and asyncio._get_running_loop() is _loop


def submit(work: Coroutine[Any, Any, T]) -> Future[T]:
    """Start a coroutine on the I/O thread, from any thread, without waiting for it."""
    return asyncio.run_coroutine_threadsafe(work, loop())


def run(work: Coroutine[Any, Any, T]) -> T:
    """Run on the I/O thread and block until it is done."""
    future = submit(work)
    try:
        while not future.done():
            wait(future, _LONG_WAIT)
        return future.result()
    finally:
        future.cancel()


def wait(future: Future[Any], timeout: float) -> None:
    """Block this thread or greenlet until the future is done, or the time is up."""
    if native.is_patched():
        from postroad.runtime import green

        green.wait(future, timeout)
    else:
        with suppress(TimeoutError):
            future.exception(timeout)


async def arun(work: Coroutine[Any, Any, T]) -> T:
    """Run on the I/O thread, from another event loop."""
    return await asyncio.wrap_future(submit(work))


def after_next_request(step: Callable[..., object], *args: object) -> None:
    """Call `step` in a few milliseconds, so that the next broker request goes out first.

    Use this on the I/O thread, for CPU work that is not urgent.
    """
    loop().call_later(_DEFERRAL, step, *args)


def abandon(resource: object) -> None:
    """Keep an object that a fork inherited alive, because closing it would harm the parent."""
    _inherited.append(resource)


class _HaltAtExit:
    """Halts the thread at exit, because a uvloop callback after Python has ended is a segfault.

    Any `atexit` function may still send a message. So this object is registered as an argument with
    `atexit`, and acts when it is deleted, which happens after the last such function has run.
    """

    def __init__(self, of_loop: asyncio.AbstractEventLoop) -> None:
        self._loop = of_loop
        self._halted = native.Lock()
        self._halted.acquire()

    def __del__(self) -> None:
        if self._loop is _loop:  # A loop inherited through fork has no thread to halt.
            self._loop.call_soon_threadsafe(_halt, self._halted.release)
            self._halted.acquire(timeout=_HALT_TIMEOUT)


def _halt(on_halted: Callable[[], None]) -> None:
    never_released = native.Lock()
    never_released.acquire()
    on_halted()
    never_released.acquire()  # Stopping the loop would print a warning for each pending task.


def _after_fork() -> None:
    global _lock, _loop
    abandon(_loop)
    _lock, _loop = native.Lock(), None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
