"""Cancelling a task. Isolated calls are in test_in_processes.py."""

import asyncio
import threading
import time

import pytest

from postroad import Retry, TaskFailed, current
from tests.support.background import ended, status_when, working
from tests.support.inline import dead_letters, stats_of
from tests.support.waiting import TIMEOUT, until


def left_in_queues(app):
    return sum(each.ready + each.delayed for each in stats_of(app).values())


def assert_nothing_is_left(app):
    assert dead_letters(app) == []
    assert left_in_queues(app) == 0


def test_a_waiting_message_never_starts_and_an_ended_one_stays_as_it_is(app):
    seen = []

    @app.task(keep_result=True, key="key")
    def note(n: int, key: str = "k") -> int:
        seen.append(n)
        return n

    first, second = note.enqueue(1), note.enqueue(2)
    status = first.cancel()
    assert (status.state, status.attempt, status.started_at) == ("cancelled", 0, None)
    with pytest.raises(TaskFailed, match=f"shop.note {first.id} was cancelled"):
        first.result()
    with working(app):
        done = ended(second)
    assert (first.cancel(), second.cancel(), seen) == (status, done, [2])
    assert_nothing_is_left(app)


def test_a_cancellation_outlives_keep_result_while_its_message_waits(app):
    seen = []

    @app.task(keep_result=0.05)
    def note(n: int):
        seen.append(n)

    note.using(delay=0.3).enqueue(1).cancel()
    note.using(delay=0.4).enqueue(2)
    with working(app):
        until(lambda: seen)
    assert seen == [2]


def test_a_message_between_attempts_gets_no_other(app, end_backoff):
    seen = []

    @app.task(keep_result=True)
    def flaky():
        seen.append(current().attempt)
        raise Retry("1h")

    with working(app):
        receipt = flaky.enqueue()
        status_when(receipt, lambda status: status.error)
        assert receipt.cancel().state == "cancelled"
        end_backoff()
        until(lambda: left_in_queues(app) == 0)
    assert seen == [1]


def test_a_running_async_call_is_cancelled(app):
    seen = []

    @app.task(keep_result=True, recover=lambda *_: seen.append("recover"), attempts=1)
    async def endless():
        seen.append("started")
        try:
            await asyncio.sleep(TIMEOUT)
        except asyncio.CancelledError:
            seen.append("cancelled")
            raise

    with working(app):
        receipt = endless.enqueue()
        until(lambda: seen)
        assert receipt.cancel().state == "running"
        assert ended(receipt).state == "cancelled"
    assert seen == ["started", "cancelled"]
    assert_nothing_is_left(app)


@pytest.mark.parametrize(
    ("reaction", "state", "result"),
    [
        ("notices and returns", "cancelled", None),
        ("notices and raises", "cancelled", None),
        ("returns", "done", 7),
        ("raises", "cancelled", None),
    ],
)
def test_a_sync_call_is_done_only_if_it_returns_without_noticing(app, reaction, state, result):
    calls, go = [], threading.Event()

    @app.task(keep_result=True, min_backoff=0.01)
    def work() -> int:
        calls.append(current())
        go.wait(TIMEOUT)
        while "notices" in reaction and not current().cancelled:
            time.sleep(0.01)
        if "raises" in reaction:
            raise ValueError
        return 7

    with working(app):
        receipt = work.enqueue()
        until(lambda: calls)
        assert receipt.cancel().state == "running"
        until(lambda: calls[0]._cancelled)  # Unlike the property, this is not noticing.
        go.set()
        status = ended(receipt)
    assert (status.state, status.result, len(calls)) == (state, result, 1)
    assert_nothing_is_left(app)
