"""What is refused, and the remedy that each error names."""

import asyncio
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from contextvars import copy_context
from dataclasses import dataclass

import pytest

from postroad import App, Breaker, event, results, sleep, wait_for
from tests.support import ledger
from tests.support.background import ended, working
from tests.support.waiting import TIMEOUT


@event("order.approved")
@dataclass
class Approved:
    by: str = "ann"


def one() -> int:
    return 1


def on_a_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


@pytest.mark.parametrize(
    "options",
    [
        {"key": "n"},
        {"rate": "1/s"},
        {"ack": "before"},
        {"isolate": True},
        {"max_depth": 5},
        {"prefetch": 5},
        {"breaker": Breaker(1, 1)},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_workflow_refuses_the_options_of_tasks(app, options):
    with pytest.raises(ValueError, match=r"not an option of a workflow\. Put it on the tasks"):
        app.workflow(**options)(one)


def test_declarations_that_cannot_work(app):
    async def waits(): ...

    for declare, remedy in [
        (lambda: app.workflow(waits), "Make it a plain def"),
        (lambda: app.workflow(keep_result=False)(one), "cannot be turned off"),
        (lambda: app.task(keep_result="long")(one), "keep_result"),
        (lambda: app.task(keep_result=0)(one), "keep_result"),
        (lambda: app.task(keep_result=True, ack="before")(one), "Remove one of them"),
        (lambda: app.on(Approved, keep_result=True), "not an option of a subscription"),
    ]:
        with pytest.raises(ValueError, match=remedy):
            declare()


@pytest.mark.on("rabbitmq")
def test_a_result_needs_a_store_also_to_send_but_a_receipt_does_no_io(rig):
    task = App("shop", broker=rig.url).task(keep_result=True)(one)
    receipt = task.receipt("a")
    for call in (task.enqueue, receipt.status, receipt.result, receipt.cancel):
        with pytest.raises(ValueError, match=r"shop\.one has keep_result=, which needs a store"):
            call()


def test_calls_that_make_no_sense_outside_a_workflow(app):
    plain, kept = app.task("plain")(one), app.task("kept", keep_result=True)(one)
    flow = app.workflow("flow")(one)
    for call, remedy in [
        (plain.enqueue().status, "needs keep_result="),
        (plain.receipt("a").result, "needs keep_result="),
        (app.publish(Approved()).cancel, "needs keep_result="),
        (lambda: results([kept.enqueue(), "an id"]), "'an id' is not a receipt"),
        (lambda: kept.enqueue().signal(Approved()), "only a workflow takes signals"),
        (lambda: flow.enqueue().signal({"by": "ann"}), "@event"),
        (lambda: flow.enqueue().signal(Approved), "instance"),
        (lambda: flow.enqueue().signal(Approved(5)), r"Expected `str`"),
        (lambda: sleep(1), r"sleep\(\) works only .* @app.workflow"),
        (lambda: wait_for(Approved), r"wait_for\(\) works only .* @app.workflow"),
    ]:
        with pytest.raises((TypeError, ValueError), match=remedy):
            call()


def test_a_wait_that_could_only_hang_is_refused(app, tmp_path):
    kept = app.task(keep_result=True)(one)

    @app.task(keep_result=True, attempts=1)
    def waits():
        kept.enqueue().result()

    @app.task(keep_result=True, attempts=1)
    async def awaits():
        await (await kept.aenqueue()).aresult()

    refused = pytest.raises(ValueError, match="Wait for its result after that block")
    with working(app):
        for task in (waits, awaits):
            assert "Declare it with @app.workflow" in ended(task.enqueue()).error
        with app.batch():
            batched = kept.enqueue()
            with refused:
                batched.result()
        assert batched.result(TIMEOUT) == 1
        with ledger.connect(f"sqlite:///{tmp_path}/app.db") as db, app.transaction(db):
            uncommitted = kept.enqueue()
            assert batched.result() == 1
            for receipt in (uncommitted, kept.receipt(uncommitted.id)):
                with refused:
                    results([batched, receipt])
        assert uncommitted.result(TIMEOUT) == 1


def test_what_a_workflow_must_not_do(app, tmp_path):
    kept, plain = app.task("kept", keep_result=True)(one), app.task("plain")(one)
    careless = app.task("careless", ack="before")(one)
    elsewhere = App("shop", broker=f"sqlite:///{tmp_path}/other.db")
    outside = kept.enqueue()

    def open_a_transaction():
        with closing(sqlite3.connect(tmp_path / "app.db")) as db, app.transaction(db):
            pass

    another_thread = "from another thread"
    cases = [
        (open_a_transaction, "app.transaction() is not allowed"),
        (kept, "Calling shop.kept directly is not allowed"),
        (lambda: kept.enqueue().status(), "status() is not allowed"),
        (lambda: kept.enqueue().cancel(), "cancel() is not allowed"),
        (outside.status, "status() is not allowed"),
        (outside.result, "not one of its steps"),
        (lambda: results([kept.enqueue(), outside]), "not one of its steps"),
        (kept.using(id="mine").enqueue, "Remove id='mine'"),
        (lambda: app.publish(Approved(), id="mine"), "Remove id='mine'"),
        (careless.enqueue, "Remove ack"),
        (lambda: elsewhere.publish(Approved()), "another broker or store"),
        (lambda: wait_for(int), "@event"),
        (lambda: sleep(-1), "duration"),
        (lambda: on_a_thread(copy_context().run, kept.enqueue), another_thread),
        (lambda: asyncio.run(asyncio.to_thread(app.publish, Approved())), another_thread),
        (lambda: on_a_thread(kept.enqueue().result), another_thread),
        # A thread without the workflow's context sends an ordinary message, which is no step.
        (lambda: on_a_thread(kept.enqueue).result(), another_thread),
        (lambda: on_a_thread(plain.enqueue).result(), another_thread),
    ]

    @app.workflow(attempts=1)
    def flow(case: int):
        cases[case][0]()

    with working(app):
        receipts = [flow.enqueue(case) for case in range(len(cases))]
        errors = [ended(each).error or "" for each in receipts]
    assert [(text, e) for (_, text), e in zip(cases, errors, strict=True) if text not in e] == []
