import asyncio
import functools

import pytest

from postroad.worker.group import WorkerGroup
from tests.support.inline import stats_of
from tests.support.waiting import auntil


@pytest.fixture
def declare(app, kind):
    """`app.task`, which makes the function async when the test's `kind` is async."""

    def declare(function, name="work", **options):
        @functools.wraps(function)
        async def coroutine(*args, **kwargs):
            return function(*args, **kwargs)

        return app.task(name, **options)(function if kind == "sync" else coroutine)

    return declare


@pytest.fixture
def groups(monkeypatch):
    """Each `WorkerGroup` that `app.running()` has started."""
    started, start = [], WorkerGroup.start

    async def record(self):
        started.append(self)
        await start(self)

    monkeypatch.setattr(WorkerGroup, "start", record)
    return started


@pytest.fixture
def settle_all(app, groups):
    """Runs the worker until `condition` holds, every message is settled and every slot is free."""

    def is_idle():
        queues = [q for worker in groups[-1]._workers.values() for q in worker.queues.values()]
        if any(q.held or q.held_bytes or q.gated or q.ready or q.running for q in queues):
            return False
        return not any(s.ready or s.delayed or s.unacked for s in stats_of(app).values())

    async def work(condition, meanwhile):
        async with app.running():
            await asyncio.to_thread(meanwhile)
            await auntil(lambda: condition() and is_idle())

    return lambda condition=lambda: True, meanwhile=lambda: None: asyncio.run(
        work(condition, meanwhile)
    )
