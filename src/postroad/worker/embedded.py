"""`app.running()`: a worker inside the user's own process. It never makes that process exit."""

import asyncio
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from postroad.client.registry import Registry
from postroad.core.errors import ConfigError
from postroad.runtime import io_thread
from postroad.worker.group import WorkerGroup
from postroad.worker.loading import apps_in, select_handlers
from postroad.worker.process.child_pool import ChildPool
from postroad.worker.process.launch import DEFAULT_GRACE, Launch


@asynccontextmanager
async def running(registry: Registry, grace: float = DEFAULT_GRACE) -> AsyncIterator[None]:
    handlers, launch = select_handlers([registry]), _child_launch(registry)
    for queue, handler in registry.handlers.items():
        if handler.options.isolate and launch is None:
            raise ConfigError(
                f"{queue} has isolate=True, but a child process cannot import its app. Define the"
                " app and its handlers at the top level of a module other than the main script."
            )
    children = ChildPool(launch, handlers) if launch else None
    group = WorkerGroup(handlers, grace, children=children)
    async with group.lifespans():
        try:
            await io_thread.arun(group.start())
            yield
        finally:
            await asyncio.shield(io_thread.arun(stop(group, grace)))


async def stop(group: WorkerGroup, grace: float) -> None:
    """Stop the workers. If a call is stuck, finish closing in the background."""
    group.limit_grace(grace)
    if await group.drain():
        await _close(group)
    else:
        # We cannot replace the user's process, so a stuck call keeps its message until it returns.
        io_thread.submit(_close(group))


async def _close(group: WorkerGroup) -> None:
    await group.close()
    await group.sign_off()


def _child_launch(registry: Registry) -> Launch | None:
    """How a child process can load this app, if it can."""
    functions = [handler.function for handler in registry.handlers.values()]
    parts = *functions, *registry.middleware, *registry.lifespans
    # A built-in method has no module.
    modules = sorted({module for part in parts if (module := getattr(part, "__module__", None))})
    if "__main__" in modules:  # Importing the main script would run it again.
        return None
    for name in modules:
        for attribute, found in apps_in(sys.modules.get(name, sys)).items():
            if found is registry:
                urls = registry.connections().urls
                return Launch([f"{name}:{attribute}"], sys.path, modules, urls=urls)
    return None
