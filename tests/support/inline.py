"""Running an app's worker inside the test's own process."""

import asyncio

from postroad.admin import dead_letters as dead
from postroad.runtime import io_thread
from tests.support.waiting import auntil


def work_until(app, condition):
    """Run the app's handlers until the condition is true."""

    async def work():
        async with app.running():
            await auntil(condition)

    asyncio.run(work())


def stats_of(app):
    """The statistics of every queue on the app's broker, by name."""
    inspector = app._registry.connection().broker.inspector
    queues = list(io_thread.run(inspector.catalog()).queues.values())
    return {stats.name: stats for stats in io_thread.run(inspector.stats(queues))}


def ready(app):
    """How many messages wait in each queue."""
    return {name: stats.ready for name, stats in stats_of(app).items()}


def dead_letters(app):
    registry, letters = app._registry, []
    for handler in registry.handlers.values():
        io_thread.run(
            dead.visit(registry.connection(), handler.spec, dead.Selection(), letters.extend)
        )
    return letters
