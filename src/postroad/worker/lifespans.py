"""Running apps' lifespans on the handlers' event loop."""

import asyncio
import os
import re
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
from postroad.core.hooks import Hook
from postroad.core.text import summarise
from postroad.runtime.native import refuse_gevent

T = TypeVar("T")

_DJANGO_VARIABLE = "DJANGO_ALLOW_ASYNC_UNSAFE"
_RUNNING_LOOP_ERROR = re.compile("(event|asyncio) loop")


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


def _enter_sync(
    stack: AsyncExitStack, lifespan: Hook, manager: AbstractContextManager[Any]
) -> None:
    """Enter a sync lifespan on the loop's thread, because async handlers may use what it opens."""
    try:
        _allowing_django_queries(manager.__enter__)
    except Exception as error:
        if not _RUNNING_LOOP_ERROR.search(summarise(error)):
            raise
    else:
        stack.push(partial(_allowing_django_queries, manager.__exit__))
        return
    # This lifespan runs a loop of its own, as with `asyncio.run`, so start it again without ours.
    again = lifespan()
    assert isinstance(again, AbstractContextManager)
    _without_running_loop(again.__enter__)
    stack.push(partial(_without_running_loop, again.__exit__))


def _allowing_django_queries(function: Callable[..., T], *args: Any) -> T:
    """Call with Django's ban on queries in an event loop lifted. No handler needs the loop now."""
    if _DJANGO_VARIABLE in os.environ:
        return function(*args)
    os.environ[_DJANGO_VARIABLE] = "true"
    try:
        return function(*args)
    finally:
        os.environ.pop(_DJANGO_VARIABLE, None)


def _without_running_loop(function: Callable[..., T], *args: Any) -> T:
    """Call with this thread's event loop hidden, so that the function can run one of its own."""
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task is not None
    asyncio._leave_task(loop, task)  # Python 3.14 allows only one current task on a thread.
    asyncio._set_running_loop(None)
    asyncio.set_event_loop(None)
    try:
        return function(*args)
    finally:
        asyncio.set_event_loop(loop)
        asyncio._set_running_loop(loop)
        asyncio._enter_task(loop, task)
