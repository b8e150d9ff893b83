"""A task's status and progress, and waiting for results."""

import asyncio
import threading
import time
from datetime import UTC, datetime

import pytest

from postroad import App, Reject, Retry, TaskFailed, aresults, current, results
from postroad.client.results.store import ResultStore
from tests.support.background import ended, status_when, working
from tests.support.inline import dead_letters
from tests.support.waiting import TIMEOUT, until


def test_a_status_follows_its_message_from_the_send_to_the_end(app, end_backoff):
    go = threading.Event()

    @app.task(keep_result=True)
    def build(year: int) -> int:
        if current().attempt == 1:
            raise Retry("1h")
        current().progress(3, 12, "adding up")
        go.wait(TIMEOUT)
        current().progress(12)
        return year + 1

    before = datetime.now(UTC)
    receipt = build.enqueue(2026)
    sent = receipt.status()
    assert sent == type(sent)("waiting", 0, None, None, None, sent.enqueued_at, None, None)
    with working(app):
        between = status_when(receipt, lambda status: status.error)
        assert (between.state, between.attempt, between.finished_at) == ("waiting", 1, None)
        end_backoff()
        running = status_when(receipt, lambda status: status.progress)
        assert (running.state, running.attempt, running.result) == ("running", 2, None)
        progress = running.progress
        assert (progress.done, progress.total, progress.note) == (3, 12, "adding up")
        go.set()
        assert receipt.result(TIMEOUT) == 2027
    done = build.receipt(receipt.id).status()
    assert (done.state, done.attempt, done.result, done.error) == ("done", 2, 2027, None)
    assert (done.progress.done, done.progress.total, done.progress.note) == (12, None, None)
    assert done.started_at == between.started_at
    assert before <= done.enqueued_at < done.started_at < done.finished_at < datetime.now(UTC)


def test_a_dead_letter_fails_its_wait_with_its_status(app):
    @app.task(keep_result=True, attempts=2, min_backoff=0.01)
    def divide(n: int) -> float:
        return 1 / n

    with working(app), pytest.raises(TaskFailed, match="dead-lettered: ZeroDivision") as raised:
        divide.enqueue(0).result(TIMEOUT)
    status = raised.value.status
    assert (status.state, status.attempt, status.result) == ("dead", 2, None)
    assert status.error == dead_letters(app)[0].error == "ZeroDivisionError: division by zero"


def test_a_message_is_unknown_if_it_was_never_sent_or_is_no_longer_kept(app, store_clock):
    @app.task(keep_result=100)
    def brief() -> int:
        return 1

    receipt = brief.enqueue()
    store_clock.skipped += 101  # `keep_result` counts from the end.
    with working(app):
        assert receipt.result(TIMEOUT) == 1
    store_clock.skipped += 101
    until(lambda: receipt.status().state == "unknown")
    for each in (receipt, brief.receipt("never-sent")):
        assert each.cancel().state == "unknown"
        with pytest.raises(TaskFailed, match="never sent") as raised:
            each.result()
        assert raised.value.status.state == "unknown"


def test_a_wait_that_times_out_leaves_the_message_alone(app):
    @app.task(keep_result=True)
    def one() -> int:
        return 1

    receipt = one.enqueue()
    for timeout in (0, "10ms"):
        with pytest.raises(TimeoutError, match=f"shop.one {receipt.id} has not ended"):
            receipt.result(timeout)
    with pytest.raises(ValueError, match="timeout"):
        receipt.result("soon")
    with working(app):
        assert receipt.result(TIMEOUT) == 1
    assert receipt.result(0) == 1


def test_the_async_methods_leave_the_loop_free_for_the_handlers(app):
    @app.task(keep_result=True)
    async def double(n: int) -> int:
        current().progress(n)
        return 2 * n

    async def main():
        cancelled = await double.aenqueue(0)
        assert (await cancelled.acancel()).state == "cancelled"
        async with app.running():
            receipts = [await double.aenqueue(n) for n in (1, 2)]
            assert await aresults(receipts, TIMEOUT) == [2, 4]
            assert await receipts[1].aresult() == 4
            assert (await receipts[1].astatus()).progress.done == 2
            with pytest.raises(TimeoutError):
                await (await double.using(delay="1h").aenqueue(3)).aresult(0.01)

    asyncio.run(main())


def test_results_keeps_the_order_and_raises_the_first_failure_once_all_have_ended(app, tmp_path):
    other_app = App("bank", broker=f"sqlite:///{tmp_path}/bank.db")

    def echo(n: int) -> int:
        if n < 0:
            raise Reject(f"no {n}")
        return n

    ours, theirs = app.task(keep_result=True)(echo), other_app.task(keep_result=True)(echo)
    assert results([]) == []
    with working(app), working(other_app):
        first = ours.using(delay=0.1).enqueue(1)
        assert results(iter([first, theirs.enqueue(2), first]), TIMEOUT) == [1, 2, 1]
        receipts = [ours.using(delay=0.1).enqueue(-1), ours.enqueue(-2)]
        receipts.append(theirs.using(delay=0.4).enqueue(3))
        with pytest.raises(TaskFailed, match="no -1"):
            results(receipts, TIMEOUT)
        assert receipts[-1].status().state == "done"


@pytest.mark.parametrize("order", [list, reversed])
def test_results_does_not_lose_a_value_that_expires_while_it_waits_for_another(
    app, store_clock, order
):
    @app.task(keep_result=1)
    def echo(n: int) -> int:
        if n == 2:
            until(lambda: first.status().state == "unknown")
        return n

    with working(app):
        first = echo.using(delay=0.1).enqueue(1)
        receipts = [first, echo.enqueue(2)]
        assert results(order(receipts), TIMEOUT) == list(order([1, 2]))


def test_waiting_for_thousands_costs_few_reads(app, monkeypatch):
    @app.task(keep_result=True)
    async def echo(n: int) -> int:
        return n

    reads, read = [], ResultStore.read

    async def counted(self, names):
        if self is waiting_store:
            reads.append(len(names))
        return await read(self, names)

    elsewhere = App("shop", broker=str(app._registry.connection().url))
    twin = elsewhere.task(keep_result=True)(echo.__wrapped__)
    with app.batch():
        ids = [echo.enqueue(n).id for n in range(3_000)]
    waiting_store = elsewhere._registry.producer().results.store
    monkeypatch.setattr(ResultStore, "read", counted)
    with working(app):
        assert results(map(twin.receipt, ids), TIMEOUT) == list(range(3_000))
    assert 0 < len(reads) < 150


def test_progress_is_harmless_without_a_result_and_refuses_what_is_no_number(app):
    seen = []

    @app.task
    def plain():
        seen.append(current().progress(1, 2, "half"))

    @app.task(keep_result=True, attempts=1)
    def wrong():
        current().progress("half")

    plain.enqueue()
    with working(app):
        assert "done='half'. Give a finite number" in ended(wrong.enqueue()).error
        assert until(lambda: seen) == [None]


def test_the_sends_of_a_batch_have_results_and_a_status_inside_it(app):
    @app.task(keep_result=True)
    def echo(n: int) -> int:
        return n

    with working(app):
        earlier = echo.enqueue(-1)
        with app.batch():
            receipts = [echo.enqueue(n) for n in range(50)]
            assert receipts[-1].status().state != "unknown"
            assert earlier.result(TIMEOUT) == -1
            assert echo.using(delay="1h").enqueue(0).cancel().state == "cancelled"
            # A receipt that is made from an id cannot know of the batch, so it must not be refused.
            assert echo.receipt(echo.enqueue(50).id).result(TIMEOUT) == 50
        assert results(receipts, TIMEOUT) == list(range(50))


def test_each_cron_tick_of_a_task_or_a_workflow_has_a_result(app):
    ids = {}

    @app.task(cron="* * * * * *", keep_result=True)
    def tick() -> float:
        ids.setdefault("task", current().id)
        return time.time()

    @app.task
    def step() -> int:
        return 1

    @app.workflow(cron="* * * * * *")
    def flow() -> int:
        ids.setdefault("flow", current().id)
        return step.enqueue().result() + step.enqueue().result()

    with working(app):
        until(lambda: len(ids) == 2)
        assert tick.receipt(ids["task"]).result(TIMEOUT) <= time.time()
        assert flow.receipt(ids["flow"]).result(TIMEOUT) == 2
