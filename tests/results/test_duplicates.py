"""Several sends under one id, and the results of duplicates that `once` skips."""

import threading
from dataclasses import dataclass

import pytest

from postroad import Reject, current, event, results, wait_for
from tests.support.background import ended, suspended, working
from tests.support.waiting import TIMEOUT, until


@event("order.approved")
@dataclass
class Approved:
    n: int = 0


@pytest.mark.parametrize("declare", ["task", "workflow"])
def test_a_new_send_under_an_id_that_has_ended_starts_afresh(app, declare):
    @getattr(app, declare)(keep_result=True)
    def echo(n: int) -> int:
        if n < 0:
            raise Reject("negative")
        return n

    same = echo.using(id="same")
    same.enqueue(0).cancel()
    status = same.enqueue(1).status()
    assert (status.state, status.finished_at) == ("waiting", None)
    with working(app):
        assert echo.receipt("same").result(TIMEOUT) == 1
        assert ended(same.enqueue(-1)).state == "dead"
        status = ended(same.enqueue(2))
        assert (status.state, status.result, status.attempt, status.error) == ("done", 2, 1, None)


def test_tasks_do_not_share_ids_and_without_once_every_send_runs(app):
    seen = []

    def echo(n: int) -> int:
        seen.append(n)
        return n

    a, b = (app.task(name, keep_result=True)(echo).using(id="same") for name in "ab")
    a.enqueue(1)
    a.enqueue(2)
    with working(app):
        assert b.enqueue(3).result(TIMEOUT) == 3
        until(lambda: sorted(seen) == [1, 2, 3])


@pytest.mark.parametrize("declare", ["task", "workflow"])
@pytest.mark.parametrize("once", [True, "order"])
def test_a_duplicate_reports_the_first_messages_outcome(app, declare, once):
    seen, go = [], threading.Event()

    @getattr(app, declare)(keep_result=True, once=once)
    def charge(order: int, n: int) -> int:
        seen.append(n)
        go.wait(TIMEOUT)
        return n

    charge = charge.using(id="same") if once is True else charge
    with working(app):
        first = charge.enqueue(7, 1)
        until(lambda: seen)
        during = charge.enqueue(7, 2)
        go.set()
        assert results([first, during], TIMEOUT) == [1, 1]
        assert charge.enqueue(7, 3).result(TIMEOUT) == 1
    assert seen == [1]


def test_a_duplicate_gets_the_outcome_even_after_the_first_is_no_longer_kept(app, store_clock):
    @app.task(keep_result=10, once=True)
    def charge(n: int) -> int:
        return n

    with working(app):
        first = charge.using(id="same").enqueue(1)
        assert first.result(TIMEOUT) == 1
        store_clock.skipped += 11
        until(lambda: first.status().state == "unknown")
        assert charge.using(id="same").enqueue(2).result(TIMEOUT) == 1


def test_a_message_that_failed_or_was_cancelled_makes_no_other_a_duplicate(app):
    @app.task(keep_result=True, once="order")
    def charge(order: int, n: int) -> int:
        if n == 2:
            raise Reject("declined")
        return n

    charge.enqueue(7, 1).cancel()
    with working(app):
        assert ended(charge.enqueue(7, 2)).state == "dead"
        assert charge.enqueue(7, 3).result(TIMEOUT) == 3


def test_once_holds_while_a_workflow_is_suspended(app):
    runs = set()

    @app.workflow(once="order")
    def flow(order: int) -> int:
        runs.add(current().id)
        return wait_for(Approved).n

    with working(app):
        first = flow.enqueue(7)
        suspended(first)
        duplicate = flow.enqueue(7)
        suspended(duplicate)
        first.signal(Approved(5))
        assert results([first, duplicate], TIMEOUT) == [5, 5]
    assert runs == {first.id}


def test_steps_that_are_duplicates_run_once_and_each_gets_the_value(app):
    seen = []

    @app.task(once="order")
    def charge(order: int, n: int) -> int:
        seen.append(n)
        return n

    @app.workflow
    def flow(n: int) -> list[int]:
        return results([charge.enqueue(7, n), charge.enqueue(7, n + 1)])

    with working(app):
        values = results([flow.enqueue(10), flow.enqueue(20)], TIMEOUT)
        values.append(flow.enqueue(30).result(TIMEOUT))
    (value,) = seen
    assert values == [[value, value]] * 3
