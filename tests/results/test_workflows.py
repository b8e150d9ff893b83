"""Steps, suspension, timers, signals, failure and cancelling."""

import asyncio
import threading
import time
from contextlib import suppress
from dataclasses import dataclass

import pytest

from postroad import Reject, TaskFailed, current, event, results, sleep, wait_for
from postroad.core.results import replay
from tests.support.background import ended, status_when, suspended, working
from tests.support.inline import dead_letters
from tests.support.waiting import TIMEOUT, until


@event("order.approved")
@dataclass
class Approved:
    by: str


@event("order.shipped")
@dataclass
class Shipped:
    n: int


@pytest.fixture
def seen():
    return []


@pytest.fixture
def echo(app, seen):
    """A task that notes its number and returns it. It rejects a negative one."""

    @app.task
    def echo(n: int) -> int:
        seen.append(n)
        if n < 0:
            raise Reject(f"no {n}")
        return n

    return echo


@pytest.fixture
def endless(app, seen):
    @app.task
    async def endless():
        seen.append(current().id)
        await asyncio.sleep(TIMEOUT)

    return endless


def test_steps_of_every_kind_run_once_and_share_the_workflows_tid(app):
    messages = []

    @app.task
    async def square(n: int) -> int:
        messages.append(current())
        return n * n

    @app.on(Shipped)
    def on_shipped(_):
        messages.append(current())

    @app.workflow
    def inner(n: int) -> int:
        return square.enqueue(square.enqueue(n).result()).result()

    @app.workflow
    def outer() -> list[int]:
        assert app.publish(Shipped(1)).result() is None
        with app.batch():
            receipts = [inner.enqueue(2), square.enqueue(3), inner.enqueue(4)]
        return [*results(receipts), receipts[0].result(), *results([])]

    with working(app):
        receipt = outer.enqueue()
        assert receipt.result(TIMEOUT) == [16, 9, 256, 16]
        until(lambda: len(messages) == 6)
    assert len({each.id for each in messages}) == len(messages) == 6
    assert {each.tid for each in messages} == {receipt.tid}
    assert sum(each.parent_id == receipt.id for each in messages) == 2
    status = receipt.status()
    assert (status.attempt, status.progress.done, status.progress.total) == (1, 4, 4)


def test_steps_keep_their_keys_order_and_their_delays(app, seen):
    @app.task(key="key")
    def ordered(key: int, n: int):
        time.sleep(0.002 * (n % 3))
        seen.append((key, n))

    @app.task
    def clock() -> float:
        return time.time()

    @app.workflow
    def flow() -> float:
        results([ordered.enqueue(n % 2, n) for n in range(40)])
        return -clock.enqueue().result() + clock.using(delay=0.3).enqueue().result()

    with working(app):
        assert flow.enqueue().result(TIMEOUT) >= 0.3
    assert sorted(seen, key=lambda each: each[0]) == sorted((n % 2, n) for n in range(40))


def test_progress_counts_steps_and_a_suspended_workflow_holds_no_slot(app, echo):
    @app.workflow(concurrency=1)
    def flow(waits: bool):
        results([echo.enqueue(1), echo.using(delay="1h" if waits else 0).enqueue(2)])

    with working(app):
        waiting = flow.enqueue(True)
        status = status_when(waiting, lambda status: status.progress and status.progress.done)
        assert (status.progress.done, status.progress.total) == (1, 2)
        assert flow.enqueue(False).result(TIMEOUT) is None
        assert waiting.status().state == "waiting"


def test_steps_that_are_not_awaited_outlive_it_so_it_can_enqueue_itself(app, echo, seen):
    @app.workflow
    def countdown(n: int):
        echo.using(delay=0.05).enqueue(n)
        if n:
            countdown.enqueue(n - 1)

    with working(app):
        countdown.enqueue(3).result(TIMEOUT)
        until(lambda: sorted(seen) == [0, 1, 2, 3])


def test_the_rest_of_a_suspended_run_is_void(app, echo, seen):
    @app.workflow
    def flow() -> int:
        value = 0
        try:
            with suppress(BaseException):
                value = echo.enqueue(1).result()
            if not value:
                echo.enqueue(100)
                return -1
            try:
                return value + echo.enqueue(2).result()
            except BaseException as error:
                raise ValueError("not a failed attempt") from error
        finally:
            echo.enqueue(3)

    with working(app):
        receipt = flow.enqueue()
        assert receipt.result(TIMEOUT) == 3
        until(lambda: 3 in seen)
    assert (seen, receipt.status().attempt) == ([1, 2, 3], 1)


def test_middleware_sees_a_normal_return_and_its_sends_are_no_steps(app, echo, seen):
    exits = []

    @app.middleware
    def audit(message):
        if message.name == "flow":
            echo.enqueue(10 + len(exits))
        yield
        if message.name == "flow":
            exits.append(message.attempt)

    @app.workflow
    def flow() -> int:
        return echo.enqueue(1).result()

    with working(app):
        receipt = flow.enqueue()
        assert receipt.result(TIMEOUT) == 1
        until(lambda: sorted(seen) == [1, 10, 11])
    assert (exits, receipt.status().progress.total) == ([1, 1], 1)


def test_a_timer_is_not_ended_by_a_signal_or_started_again_by_a_later_run(app, echo, seen):
    @app.workflow
    def flow():
        sleep("500ms")
        seen.append(time.time())
        sleep(0)
        echo.enqueue(1).result()
        wait_for(Approved)  # Without this, it could end before the test has seen it suspended.

    with working(app):
        before, receipt = time.time(), flow.enqueue()
        suspended(receipt)
        receipt.signal(Approved("ann"))
        receipt.result(TIMEOUT)
    assert seen[0] >= before + 0.5


def test_signals_that_come_early_are_kept_and_each_is_taken_once(app):
    @app.workflow
    def flow() -> list[Approved | Shipped]:
        taken = [wait_for(Shipped), *(wait_for(Approved) for _ in range(3))]
        with suppress(TimeoutError):
            taken.append(wait_for(Approved, timeout=0.05))
        return taken

    receipt = flow.enqueue()
    receipt.signal(Approved("ann"))
    receipt.signal(Approved("ann"))
    with working(app):
        suspended(receipt)
        flow.receipt(receipt.id).signal(Shipped(1))
        asyncio.run(receipt.asignal(Approved("bob")))
        assert receipt.result(TIMEOUT) == [Shipped(1), *map(Approved, ["ann", "ann", "bob"])]
    done = receipt.status()
    receipt.signal(Approved("too late"))
    assert receipt.status() == done
    with pytest.raises(TaskFailed, match="is unknown"):
        flow.receipt("never-sent").signal(Approved("ann"))


def test_a_timeout_stays_one_on_later_runs_and_does_not_cancel_its_step(app):
    go, timed_out = threading.Event(), threading.Event()

    @app.task
    def slow() -> str:
        go.wait(TIMEOUT)
        return "value"

    @app.workflow
    def flow() -> list[str]:
        step, got = slow.enqueue(), []
        for wait in (step.result, lambda timeout: wait_for(Approved, timeout)):
            try:
                got.append(wait(timeout=0.05))
            except TimeoutError:
                got.append("timeout")
        timed_out.set()
        return [*got, step.result(), wait_for(Approved).by]

    with working(app):
        receipt = flow.enqueue()
        assert timed_out.wait(TIMEOUT)
        suspended(receipt)
        receipt.signal(Approved("ann"))
        go.set()
        assert receipt.result(TIMEOUT) == ["timeout", "timeout", "value", "ann"]


def test_a_failed_step_can_be_compensated_and_otherwise_dead_letters_it_at_once(app, echo, seen):
    @app.workflow
    def inner():
        results([echo.using(delay=0.1).enqueue(-1), echo.enqueue(-2), echo.enqueue(1)])

    @app.workflow
    def outer() -> str:
        try:
            inner.enqueue().result()
        except TaskFailed as error:
            echo.enqueue(2).result()
            return f"{error.status.state} after {error.status.attempt}: {error.status.error}"
        return "no failure"

    with working(app):
        text = outer.enqueue().result(TIMEOUT)
    assert text.startswith("dead after 1: TaskFailed: The step shop.echo was dead-lettered")
    assert text.endswith("no -1")
    assert (sorted(seen[:3]), seen[3:]) == ([-2, -1, 1], [2])
    assert sorted(each.envelope.name for each in dead_letters(app)) == ["echo", "echo", "inner"]


def test_the_retry_options_apply_to_each_run_and_repeat_no_step(app, echo, seen):
    failed = set()

    @app.workflow(attempts=2, min_backoff=0.01)
    def flow() -> int:
        for n in range(3):
            step = echo.enqueue(n)
            if n not in failed:
                failed.add(n)
                raise OSError
            step.result()
            sleep(0.01)
        return n

    with working(app):
        assert flow.enqueue().result(TIMEOUT) == 2
    assert seen == [0, 1, 2]


@pytest.mark.parametrize("wait", ["result", "sleep", "wait_for"])
def test_cancelling_reaches_nested_steps_and_lets_it_compensate(app, echo, endless, seen, wait):
    @app.workflow
    def inner():
        endless.enqueue().result()

    @app.workflow
    def outer() -> str:
        step = inner.enqueue()
        waits = {"result": step.result, "sleep": lambda: sleep("1h")}
        try:
            waits.get(wait, lambda: wait_for(Approved))()
        except TaskFailed as error:
            echo.enqueue(len(error.status.state)).result()
        return "compensated"

    with working(app):
        receipt = outer.enqueue()
        (step_id,) = until(lambda: list(seen))
        receipt.cancel()
        assert (ended(receipt).state, receipt.status().result) == ("cancelled", None)
        assert ended(endless.receipt(step_id)).state == "cancelled"
    assert (seen[1:], dead_letters(app)) == ([len("cancelled")], [])


def test_a_cancelled_step_fails_its_workflow_and_a_cancelled_start_never_runs(app, endless, seen):
    @app.workflow
    def flow():
        endless.enqueue().result()

    assert flow.enqueue().cancel().state == "cancelled"
    with working(app):
        receipt = flow.enqueue()
        endless.receipt(until(lambda: seen)[0]).cancel()
        status = ended(receipt)
    assert (status.state, len(seen)) == ("dead", 1)
    assert "The step shop.endless was cancelled" in status.error


def test_a_workflow_has_a_limit_on_its_steps(app, echo, monkeypatch):
    assert replay.MAX_STEPS == 50_000
    monkeypatch.setattr(replay, "MAX_STEPS", 5)

    @app.workflow(attempts=1)
    def flow(steps: int) -> int:
        return sum(results([echo.enqueue(1) for _ in range(steps)]))

    with working(app):
        assert flow.enqueue(5).result(TIMEOUT) == 5
        assert "has sent 5 steps, which is the limit" in ended(flow.enqueue(6)).error
