"""Running apps' lifespans on the handlers' event loop."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    asynccontextmanager,
)
from functools import partial
from typing import Any, TypeVar

from postroad.client.registry import Registry
from postroad.core.errors import ConfigError
from postroad.core.hooks import Hook
from postroad.runtime import native

T = TypeVar("T")


@asynccontextmanager
async def lifespans(registries: Iterable[Registry]) -> AsyncIterator[None]:
    refuse_gevent()
    async with AsyncExitStack() as stack:
        for registry in registries:
            for lifespan in registry.lifespans:
                manager = lifespan()
                if isinstance(manager, AbstractAsyncContextManager):
                    await stack.enter_async_context(manager)
                else:
                    _enter_sync(stack, lifespan, manager)
        refuse_gevent()  # A lifespan may have imported a module that patches.
        yield


def refuse_gevent() -> None:
    if native.is_patched("threading"):
        raise ConfigError(
            "gevent has monkey-patched threading in this process, but a worker needs real threads."
            " Call patch_all() only in the web server's entry point, such as wsgi.py, and run"
            " `postroad worker` on a module that does not import it."
        )


def _enter_sync(
    stack: AsyncExitStack, lifespan: Hook, manager: AbstractContextManager[Any]
) -> None:
    try:
        _without_running_loop(manager.__enter__)
    except RuntimeError as error:
        if str(error) != "no running event loop":
            raise
    else:
        stack.push(partial(_without_running_loop, manager.__exit__))
        return
    # This lifespan wants the loop, perhaps to start a task, so run it again with the loop.
    again = lifespan()
    assert isinstance(again, AbstractContextManager)
    stack.enter_context(again)


def _without_running_loop(function: Callable[..., T], *args: Any) -> T:
    """Call sync code as a script would. Django's ORM, for one, refuses to run inside a loop.

    The code stays on this thread, because async handlers may use what it opens.
    """
    loop = asyncio.get_running_loop()
    asyncio._set_running_loop(None)
    try:
        return function(*args)
    finally:
        asyncio._set_running_loop(loop)
