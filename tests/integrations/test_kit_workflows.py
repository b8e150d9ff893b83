import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta

import pytest

from postroad import Reject, TaskFailed, current, event, results, sleep, wait_for
from postroad.testing import Kit
from tests.support import ledger
from tests.support.waiting import TIMEOUT, until


@event("order.approved")
@dataclass
class Approved:
    by: str


@pytest.fixture
def kit(postroad_kit):
    return postroad_kit


@pytest.fixture
def calls():
    return []


@pytest.fixture
def double(app, calls):
    @app.task(keep_result=True)
    def double(n: int) -> int:
        calls.append(n)
        current().progress(1, 1, "doubled")
        if n < 0:
            raise Reject("negative")
        return 2 * n

    return double


@pytest.fixture
def approval(app):
    @app.workflow
    def approval() -> str:
        try:
            return wait_for(Approved, timeout="7d").by
        except TimeoutError:
            return "nobody"

    return approval


def states(*receipts):
    return [receipt.status().state for receipt in receipts]


@pytest.mark.parametrize("twice", [False, True])
def test_results_are_there_after_a_drain(kit, double, calls, twice):
    done, dead, cancelled = double.enqueue(1), double.enqueue(-1), double.enqueue(3)
    cancelled.cancel()
    assert states(done, dead, cancelled) == ["waiting", "waiting", "cancelled"]
    kit.drain(twice=twice)
    assert (done.result(), done.status().progress.note) == (2, "doubled")
    with pytest.raises(TaskFailed, match="negative"):
        dead.result()
    assert sorted(calls) == [-1, 1]


@pytest.mark.parametrize("twice", [False, True])
def test_a_workflow_runs_to_its_end_and_is_listed_once(kit, app, double, calls, twice):
    @app.workflow
    def inner(n: int) -> int:
        sleep("30d")
        return double.enqueue(n).result()

    @app.workflow
    def outer(count: int) -> int:
        total = sum(results([inner.enqueue(n) for n in range(count)]))
        app.publish(Approved("ann"))
        return double.using(delay="1h").enqueue(total).result()

    receipt = outer.enqueue(3)
    kit.drain(twice=twice)
    assert (receipt.result(), sorted(calls), kit.dead()) == (12, [0, 1, 2, 6], [])
    assert kit.sent(outer) == kit.sent("shop.outer") == [{"count": 3}]
    assert (len(kit.sent(inner)), kit.sent(Approved)) == (3, [Approved("ann")])
    status = receipt.status()
    taken = status.finished_at - status.started_at - timedelta(days=30, hours=1)
    assert timedelta(0) <= taken < timedelta(seconds=TIMEOUT)


def test_skip_bounds_timers_and_they_keep_their_order_with_delays(kit, app, double, calls):
    @app.workflow
    def remind() -> None:
        for hour in (2, 4, 6):
            sleep("2h")
            double.enqueue(hour)

    receipt = remind.enqueue()
    for hour in (1, 3, 5):
        double.using(delay=f"{hour}h").enqueue(hour)
    kit.drain(skip="90m")
    assert calls == [1]
    kit.drain(skip="3h")
    assert (calls, states(receipt)) == ([1, 2, 3, 4], ["waiting"])
    kit.drain()
    assert (calls, states(receipt)) == ([1, 2, 3, 4, 5, 6], ["done"])


def test_a_signal_counts_only_before_its_timeout(kit, approval):
    in_time, late, cancelled = (approval.enqueue() for _ in range(3))
    kit.drain(skip="6d")
    in_time.signal(Approved("ann"))
    cancelled.cancel()
    kit.drain(skip="2d")
    late.signal(Approved("bob"))
    kit.drain()
    assert (results([in_time, late]), states(cancelled)) == (["ann", "nobody"], ["cancelled"])


def test_a_workflow_that_dies_after_a_wait_is_a_dead_letter_with_its_arguments(kit, app, double):
    flow = app.workflow("flow")(lambda n: double.enqueue(n).result())
    flow.enqueue(-1)
    kit.drain()
    letters = [(letter.queue, letter.payload) for letter in kit.dead()]
    assert sorted(letters) == [("shop.double", {"n": -1}), ("shop.flow", {"n": -1})]


def test_an_endless_workflow_needs_a_bound(kit, app, double, calls):
    @app.workflow
    def daily(day: int) -> None:
        double.enqueue(day).result()
        sleep("1d")
        daily.enqueue(day + 1)

    daily.enqueue(0)
    kit.drain(skip="60h")
    assert calls == [0, 1, 2]
    with pytest.raises(TimeoutError, match="sleeps or sends itself"):
        kit.drain(timeout=0.2)


def test_a_wait_that_nothing_could_end_is_refused(kit, double, approval):
    receipt, unapproved = double.enqueue(1), approval.enqueue()
    with pytest.raises(ValueError, match=r"Call kit\.drain\(\) first"):
        receipt.result(TIMEOUT)
    with pytest.raises(TimeoutError):
        receipt.result(timeout=0)
    with pytest.raises(TaskFailed, match="unknown"):
        double.receipt("never sent").result()
    kit.drain(skip=0)
    with pytest.raises(ValueError, match=r"waits for order\.approved.*drain\(\)"):
        results([receipt, unapproved], TIMEOUT)


def test_a_wait_is_allowed_while_a_worker_runs(kit, app, approval, calls):
    @app.task(keep_result=True)
    async def slow() -> int:
        calls.append("slow")
        await asyncio.sleep(0.3)  # The kit looks for a worker several times meanwhile.
        return 7

    async def beside_a_worker():
        async with app.running():
            return await slow.enqueue().aresult(TIMEOUT)

    async def beside_a_drain(receipt):
        return await asyncio.gather(kit.adrain(skip=0), receipt.aresult(TIMEOUT))

    assert asyncio.run(beside_a_worker()) == 7
    assert asyncio.run(beside_a_drain(slow.enqueue())) == [None, 7]
    unapproved = approval.enqueue()
    slow.enqueue()
    with ThreadPoolExecutor() as pool:
        pool.submit(kit.drain, skip=0)
        until(lambda: len(calls) == 3)  # Without a drain under way, the wait is refused at once.
        with pytest.raises(ValueError, match="waits for"):  # That is, once the drain has ended.
            unapproved.result(TIMEOUT)


def test_a_wait_may_begin_just_before_its_drain(kit, double, monkeypatch):
    monkeypatch.setattr("postroad.testing._results._WORKER_CHECK_INTERVAL", 3_600)

    async def wait_and_drain(receipt):
        return await asyncio.gather(receipt.aresult(TIMEOUT), kit.adrain(skip=0))

    assert asyncio.run(wait_and_drain(double.enqueue(1))) == [2, None]


@pytest.mark.on("sqlite", "postgres")
def test_sends_signals_and_cancels_follow_their_transaction(rig, app, approval):
    @contextmanager
    def transaction(*, commit):
        with suppress(KeyError), ledger.connect(rig.url) as db:
            with app.transaction(db):
                yield
            if not commit:
                raise KeyError

    with Kit(store=rig.url) as kit:
        with transaction(commit=False):
            lost = approval.enqueue()
        with transaction(commit=True):
            approved, cancelled, early, dropped = (approval.enqueue() for _ in range(4))
            early.signal(Approved("bob"))
            assert dropped.cancel().state == "cancelled"
            assert lost.cancel().state == "unknown"
            with pytest.raises(ValueError, match="after that block"):
                approved.result()
        assert states(lost, approved, dropped) == ["unknown", "waiting", "cancelled"]
        kit.drain(skip=0)
        with transaction(commit=False):
            approved.signal(Approved("eve"))
            approved.cancel()
        with transaction(commit=True):
            cancelled.cancel()
        kit.drain(skip=0)
        assert states(approved, cancelled) == ["waiting", "cancelled"]
        with transaction(commit=True):
            approved.signal(Approved("ann"))
        kit.drain(skip=0, twice=True)
        assert results([approved, early]) == ["ann", "bob"]
        assert (len(kit.sent(approval)), kit.dead()) == (4, [])


def test_a_step_commits_its_rows_and_sends_once(app, double, calls, tmp_path):
    url = f"sqlite:///{tmp_path}/test.db"
    ledger.create(url)

    @app.task(once="n")
    def book(n: int) -> None:
        with ledger.connect(url) as db, app.transaction(db):
            ledger.add(db, n)
            double.using(id=f"double-{n}").enqueue(n)

    flow = app.workflow("flow")(lambda: results([book.enqueue(n) for n in (1, 2, 1)]))
    with Kit(store=url) as kit:
        receipt = flow.enqueue()
        kit.drain(twice=True)
        assert (receipt.result(), double.receipt("double-2").result()) == ([None] * 3, 4)
    assert (ledger.rows(url), sorted(calls)) == ([1, 2], [1, 2])


def test_a_schedule_may_be_saved_in_a_transaction_and_sends_nothing(app, double, tmp_path):
    url = f"sqlite:///{tmp_path}/test.db"
    with Kit(store=url) as kit:
        with ledger.connect(url) as db, app.transaction(db):
            double.schedule("hourly", every="1h").save(1)
        kit.drain()
        assert kit.sent(double) == []
