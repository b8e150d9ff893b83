"""`drain(inline=True)`: calling handlers on the test's own thread, inside its open transaction."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from concurrent.futures import Future
from contextlib import (
    AbstractContextManager,
    ExitStack,
    asynccontextmanager,
    contextmanager,
    nullcontext,
)
from contextvars import copy_context
from functools import partial
from typing import Any, TypeVar

from postroad.client.registry import Registry
from postroad.core.message import Message
from postroad.runtime import io_thread
from postroad.runtime.callers import run_sync
from postroad.runtime.threads import ThreadPool
from postroad.testing._environment import KitEnvironment

T = TypeVar("T")


class OwnThread:
    """The test's thread. It runs the handlers' event loop, and pauses that for each sync call."""

    def __init__(self, runner: asyncio.Runner) -> None:
        self._runner = runner
        self._calls: asyncio.Queue[Callable[[], None] | None] | None = None

    def run(self, drain: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Run an inline drain for a sync test."""
        self._calls = calls = asyncio.Queue[Callable[[], None] | None]()
        task = self._runner.get_loop().create_task(drain(), context=copy_context())
        task.add_done_callback(lambda _: calls.put_nowait(None))
        try:
            while call := self._runner.run(calls.get()):
                call()
        finally:
            self._calls = None
        task.result()

    async def call(self, function: Callable[[], T]) -> T:
        """From the handlers' loop: call a blocking function on the test's thread."""
        if self._calls is None:  # The loop is an async test's own, which we cannot pause.
            return function()
        done: Future[T] = Future()
        done.set_running_or_notify_cancel()

        def call() -> None:
            try:
                done.set_result(function())
            except Exception as error:
                done.set_exception(error)

        self._calls.put_nowait(call)
        return await asyncio.wrap_future(done)

    def run_commit_hooks(self) -> None:
        """On the test's thread: run what a framework would run if the test committed."""

    def hooks_of_ended_blocks(self) -> list[Callable[[], None]]:
        """On any thread: Postroad's own commit hooks that would have run outside a test."""
        return []

    def watch_plain_drain(self, environment: KitEnvironment) -> AbstractContextManager[None]:
        """On the test's thread: a block that warns if the drain in it should have been inline."""
        return nullcontext()


class InlineCalls(ThreadPool):
    """Takes the place of the handlers' threads. Create it on the handlers' event loop."""

    def __init__(self, thread: OwnThread, environment: KitEnvironment) -> None:
        super().__init__("postroad-inline")
        self._thread = thread
        self._uncommitted = environment.store.outbox.uncommitted
        self._environment = environment
        self._loop = asyncio.get_running_loop()
        self._variables = copy_context()
        self._has_calls = asyncio.Event()
        self._async_turn = asyncio.Lock()

    @property
    def has_waiting_calls(self) -> bool:
        """Always, so that the thread is given back after each job, and the drain can time out."""
        return True

    def start_missing_threads(self) -> None:
        self._loop.call_soon_threadsafe(self._has_calls.set)

    @asynccontextmanager
    async def serving(self, registries: Sequence[Registry]) -> AsyncIterator[None]:
        with ExitStack() as stack:
            self._environment.store.is_inline = True
            stack.callback(setattr, self._environment.store, "is_inline", False)
            for registry in registries:
                middleware = partial(self._committing, registry)
                registry.middleware.insert(0, middleware)
                stack.callback(registry.middleware.remove, middleware)
            stack.callback(asyncio.create_task(self._make_calls()).cancel)
            yield

    async def commit(self) -> None:
        """On the I/O thread: act as if the test's transaction had committed. It stays open."""
        submit = self._variables.copy().run  # asgiref finds the test's thread in these variables.
        await asyncio.wrap_future(
            submit(asyncio.run_coroutine_threadsafe, self._commit_async(), self._loop)
        )

    async def _commit_async(self) -> None:
        await self._thread.call(self._commit_sync)
        await self._uncommitted.deliver_visible(of_async=True)

    def _commit_sync(self) -> None:
        io_thread.run(self._environment.relay())
        self._thread.run_commit_hooks()
        run_sync(self._uncommitted.deliver_visible(of_async=False))

    async def _make_calls(self) -> None:
        while await self._has_calls.wait():
            self._has_calls.clear()
            while self._calls:
                await self._thread.call(self._calls.popleft())
                await asyncio.sleep(0)

    def _committing(self, registry: Registry, message: Message) -> Any:
        """Middleware, so that a handler's transactions take effect before its outcome does."""
        is_async = registry.handlers[message.queue].is_async
        return self._around_async() if is_async else self._around_sync()

    @contextmanager
    def _around_sync(self) -> Iterator[None]:
        try:
            yield
        finally:
            self._commit_sync()

    @asynccontextmanager
    async def _around_async(self) -> AsyncIterator[None]:
        async with self._async_turn:  # The calls share the test's one connection.
            try:
                yield
            finally:
                await self._commit_async()
