"""`SupervisedLoop` and `spawn`."""

import asyncio
import gc
import weakref
from contextvars import ContextVar

import pytest

from postroad.runtime import io_thread
from postroad.runtime.loops import SupervisedLoop, spawn
from postroad.runtime.threads import run_blocking
from tests.support.waiting import auntil, until


class Steps:
    """A loop whose steps follow a script: each entry is raised, awaited or returned."""

    def __init__(self, *script):
        self.script = list(script)
        self.count = 0
        self.loop = SupervisedLoop("Stepping", self._step)

    async def _step(self):
        self.count += 1
        entry = self.script.pop(0) if self.script else None
        if isinstance(entry, BaseException):
            raise entry
        if isinstance(entry, asyncio.Event):
            await entry.wait()
            return None
        return entry

    async def rests_after(self, count):
        await auntil(lambda: self.count >= count and self.loop.is_idle, 30)
        assert self.count == count


def logged(caplog, activity):
    """The lines about this activity. The apps of earlier tests may log at any moment."""
    return [text for text in caplog.messages if text.startswith(activity)]


def test_wakes_during_a_step_cause_exactly_one_more():
    async def main():
        steps = Steps(gate := asyncio.Event())
        steps.loop.wake()
        await auntil(lambda: steps.count)
        for _ in range(3):
            steps.loop.wake()
        gate.set()
        await steps.rests_after(2)

    asyncio.run(main())


def test_a_delay_is_cut_short_by_wake_but_not_by_start():
    async def main():
        steps = Steps(0.001, 3_600)
        steps.loop.start()
        await steps.rests_after(2)
        steps.loop.start()
        assert steps.loop.is_idle
        steps.loop.wake()
        await steps.rests_after(3)

    asyncio.run(main())


@pytest.mark.parametrize("error", [ValueError, SystemExit, asyncio.CancelledError, GeneratorExit])
def test_a_step_that_raises_is_logged_and_called_again(caplog, error):
    async def main():
        steps = Steps(error())
        steps.loop.wake()
        await steps.rests_after(2)
        assert steps.loop.backoff.trouble is None

    asyncio.run(main())
    assert logged(caplog, "Stepping")
    assert error.__name__ in caplog.text


def test_a_lasting_failure_is_trouble_and_is_logged_once(caplog):
    async def main():
        steps = Steps(KeyError(1), KeyError(2), asyncio.Event())
        steps.loop.wake()
        await auntil(lambda: steps.count == 3)
        assert steps.loop.backoff.trouble == "Stepping fails: KeyError: 2"

        await steps.loop.stop()

    asyncio.run(main())
    assert len(logged(caplog, "Stepping")) == 1


@pytest.mark.parametrize("turns", [0, 1], ids=["before it starts", "during its backoff"])
def test_a_loop_whose_task_is_cancelled_is_restarted(caplog, turns):
    async def main():
        steps = Steps(ValueError())
        steps.loop.wake()
        for _ in range(turns):
            await asyncio.sleep(0)
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()
        await steps.rests_after(2)

    asyncio.run(main())
    assert "Stepping ended unexpectedly, and is restarted" in caplog.messages


@pytest.mark.parametrize("state", ["stepping", "backing off", "waiting", "not started"])
def test_a_stopped_loop_takes_no_more_steps(state):
    async def main():
        steps = Steps({"stepping": asyncio.Event(), "backing off": KeyError()}.get(state, 3_600))
        steps.loop.wake()
        if state != "not started":
            await asyncio.sleep(0)
        await steps.loop.stop()
        steps.loop.wake()
        assert (steps.loop.is_idle, steps.count) == (True, int(state != "not started"))

    asyncio.run(main())


def test_a_step_does_not_see_the_context_of_its_waker():
    variable, seen = ContextVar("variable", default=None), []

    async def step():
        seen.append(variable.get())

    variable.set("the waker's")
    SupervisedLoop("Stepping", step).wake_threadsafe()
    assert until(lambda: seen) == [None]


def test_a_wake_that_failed_does_not_swallow_the_next(monkeypatch):
    def refuse():
        raise RuntimeError("can't start new thread")

    steps = Steps()
    with monkeypatch.context() as patch:
        patch.setattr(io_thread, "loop", refuse)
        with pytest.raises(RuntimeError):
            steps.loop.wake_threadsafe()
    steps.loop.wake_threadsafe()
    assert until(lambda: steps.count, 30) == 1


def test_a_resting_loop_does_not_keep_its_owner_alive():
    async def main():
        steps = Steps()
        steps.loop.wake()
        await steps.rests_after(1)
        owner = weakref.ref(steps)
        del steps
        await auntil(lambda: gc.collect() >= 0 and owner() is None, 30)

    asyncio.run(main())


def test_a_spawned_task_that_fails_is_logged(caplog):
    async def fail():
        raise KeyError(1)

    async def main():
        await asyncio.wait([spawn("Stopping", fail())])

    asyncio.run(main())
    assert logged(caplog, "Stopping") == ["Stopping failed: KeyError: 1"]


def test_a_blocking_call_that_raises_stop_iteration_ends():
    with pytest.raises(RuntimeError, match="StopIteration"):
        asyncio.run(asyncio.wait_for(run_blocking(next, iter(())), 30))
