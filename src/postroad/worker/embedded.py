"""A worker inside the caller's process, which it never exits."""

import asyncio
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from postroad.client.registry import Registry
from postroad.runtime import io_thread
from postroad.worker.group import WorkerGroup
from postroad.worker.loading import apps_in, select_handlers
from postroad.worker.process.launch import DEFAULT_GRACE, Launch


@asynccontextmanager
async def running(registry: Registry, grace: float = DEFAULT_GRACE) -> AsyncIterator[None]:
    crew = WorkerGroup(select_handlers([registry]), grace)
    launch = _isolation(registry)
    async with crew.lifespans():
        try:
            # A handler that will not return keeps its message: its host is not ours to replace.
            await io_thread.arun(crew.start(isolation=lambda _: launch, on_stuck=lambda: None))
            yield
        finally:
            await asyncio.shield(io_thread.arun(stop(crew)))


async def stop(crew: WorkerGroup) -> None:
    if await crew.drain():
        await crew.close()
        await crew.sign_off()
    else:
        io_thread.submit(crew.close())


def _isolation(registry: Registry) -> Launch | None:
    """How a child process can load this app, if it can."""
    functions = [handler.function for handler in registry.handlers.values()]
    parts = *functions, *registry.middleware, *registry.lifespans
    modules = sorted({each.__module__ for each in parts if each.__module__})  # None for a builtin.
    if "__main__" in modules:  # Importing a script would run it again.
        return None
    for name in modules:
        for attribute, found in apps_in(sys.modules.get(name, sys)).items():
            if found is registry:
                places = registry.connections().addresses
                return Launch([f"{name}:{attribute}"], sys.path, modules, places, isolated=True)
    return None
