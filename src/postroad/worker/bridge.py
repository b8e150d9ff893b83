"""Calling async code from a handler's thread, and sync code from a handler's task."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, suppress
from contextvars import Context, ContextVar, copy_context
from typing import Any, TypeVar

from postroad.core.errors import ConfigError
from postroad.runtime.threads import ThreadPool

T = TypeVar("T")

is_inline: ContextVar[bool] = ContextVar("postroad.is_inline", default=False)
"""Whether the test kit calls handlers on the test's own thread."""


def on_loop(loop: asyncio.AbstractEventLoop, work: Awaitable[T], context: Context) -> T:
    """From a thread: await something on the handlers' loop, where a lifespan's resources live."""
    result: Future[Callable[[], T]] = Future()

    async def run() -> None:
        try:
            value = await work
            result.set_result(lambda: value)
        except BaseException as error:
            result.set_result(_raiser(error))

    def start(_: object = None) -> None:
        # Other code on the loop can cancel the task before its first step. Then we start another.
        if not result.done():
            try:
                tasks.append(loop.create_task(run(), context=context))
                tasks[-1].add_done_callback(start)
            except BaseException as error:  # The user may have set a task factory.
                result.set_result(_raiser(error))

    tasks: list[asyncio.Task[None]] = []  # The loop itself keeps only weak references.
    if is_inline.get() and asyncio._get_running_loop() is loop:
        if asyncio.iscoroutine(work):
            work.close()  # Otherwise Python warns that it was never awaited.
        raise ConfigError(
            "In adrain(inline=True), a sync handler blocks the test's event loop, so it cannot have"
            " async middleware or return an awaitable. Call drain(inline=True) from a sync test."
        )
    loop.call_soon_threadsafe(start)
    if is_inline.get() and not loop.is_running():  # The kit has paused it for this very call.
        loop.run_until_complete(asyncio.wrap_future(result, loop=loop))
    return result.result()()


async def on_thread(threads: ThreadPool, work: Callable[[], T]) -> T:
    """From a task: run blocking code to its end. This ignores cancellation, as the thread does."""
    result: Future[Callable[[], T]] = Future()
    context = copy_context()

    def run() -> None:
        try:
            value = context.run(work)
            result.set_result(lambda: value)
        except BaseException as error:
            result.set_result(_raiser(error))

    result.set_running_or_notify_cancel()
    threads.submit(run)
    while not result.done():
        with suppress(asyncio.CancelledError):
            await asyncio.wrap_future(result)
    return result.result()()


class EnteredOnLoop:
    """Lets a thread use an async context manager in a plain `with`, by running it on the loop.

    The thread sees the context variables that the manager sets.
    """

    def __init__(
        self, loop: asyncio.AbstractEventLoop, manager: AbstractAsyncContextManager[Any]
    ) -> None:
        self._loop = loop
        self._manager = manager
        self._context = copy_context()

    def __enter__(self) -> None:
        on_loop(self._loop, self._manager.__aenter__(), self._context)
        for variable, value in self._context.items():
            variable.set(value)

    def __exit__(self, *exception: Any) -> bool:
        return bool(on_loop(self._loop, self._manager.__aexit__(*exception), self._context))


def _raiser(error: BaseException) -> Callable[[], Any]:
    # Futures treat CancelledError and SystemExit specially, so errors travel as plain results.
    def throw() -> None:
        raise error

    return throw
