"""Writing an operation once, for both blocking and async callers.

The operation is a coroutine that does all its waiting through a `Caller`. A `BlockingCaller` waits
by blocking its thread, so the coroutine never suspends and `run_sync` can run it without a loop.
"""

import asyncio
import select
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Protocol, TypeVar

from postroad.runtime import io_thread, native
from postroad.runtime.threads import run_blocking

T = TypeVar("T")


class Caller(Protocol):
    """How an operation waits: by blocking its thread, or by yielding to an event loop."""

    is_async: bool

    async def on_io_thread(self, work: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on the I/O thread, and return its result."""

    async def run_blocking(self, function: Callable[..., T], *args: object) -> T:
        """Call a function that blocks, without blocking an event loop."""

    async def wait(self, future: Future[Any], deadline: float) -> None:
        """Return when the future is done, or when `time.monotonic()` reaches the deadline."""

    async def wait_for_socket(self, descriptor: int, deadline: float) -> None:
        """Return when the socket has something to read, or at the deadline."""


class BlockingCaller:
    """Ordinary code, which waits by blocking its own thread."""

    is_async = False

    async def on_io_thread(self, work: Coroutine[Any, Any, T]) -> T:
        return io_thread.run(work)

    async def run_blocking(self, function: Callable[..., T], *args: object) -> T:
        return function(*args)

    async def wait(self, future: Future[Any], deadline: float) -> None:
        io_thread.wait(future, deadline - time.monotonic())

    async def wait_for_socket(self, descriptor: int, deadline: float) -> None:
        poll = select.poll()
        poll.register(descriptor, select.POLLIN)
        poll.poll(max(deadline - time.monotonic(), 0) * 1_000)


class AsyncCaller:
    """Code on an event loop, which must go on running while we wait."""

    is_async = True

    async def on_io_thread(self, work: Coroutine[Any, Any, T]) -> T:
        return await io_thread.arun(work)

    async def run_blocking(self, function: Callable[..., T], *args: object) -> T:
        if native.is_patched("threading"):  # The pool's threads are greenlets of the I/O thread.
            return await io_thread.arun(run_blocking(function, *args))
        return await run_blocking(function, *args)

    async def wait(self, future: Future[Any], deadline: float) -> None:
        # An event loop's timer can fire a little early, hence the loop.
        while not future.done() and (left := deadline - time.monotonic()) > 0:
            with suppress(TimeoutError):
                async with asyncio.timeout(left):
                    await asyncio.wrap_future(future)

    async def wait_for_socket(self, descriptor: int, deadline: float) -> None:
        loop, woken = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(descriptor, woken.set)
        timer = loop.call_later(deadline - time.monotonic(), woken.set)
        try:
            await woken.wait()
        finally:
            timer.cancel()
            loop.remove_reader(descriptor)


BLOCKING: Caller = BlockingCaller()
ASYNC: Caller = AsyncCaller()


def run_sync(work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that never suspends."""
    try:
        work.send(None)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    raise AssertionError("a blocking operation suspended")
