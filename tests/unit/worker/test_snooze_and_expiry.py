"""`Snooze`, `retry_on` and `expires` together with the other options."""

import logging
import sqlite3
import threading
import time
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import pytest

from postroad import Breaker, Reject, Retry, Snooze, TaskFailed, current, event, sleep
from postroad.core.retry import unwrap_group
from postroad.testing import Kit
from postroad.worker.gates.suspects import SuspectGate
from tests.support.inline import dead_letters
from tests.support.waiting import TIMEOUT, until

AT_ONCE = {"min_backoff": 0.001}


@pytest.fixture
def kit(tmp_path):
    with Kit(store=f"sqlite:///{tmp_path}/own.db") as kit:
        yield kit


def wait_past(seconds):
    end = time.time() + seconds
    until(lambda: time.time() > end)


@pytest.mark.parametrize("asking", [Retry, Snooze])
def test_a_delay_may_be_a_moment(asking):
    now = datetime.now(UTC)
    assert 3_500 < asking(now + timedelta(hours=1))._retry_after <= 3_600
    assert asking(now - timedelta(hours=1))._retry_after == 0
    with pytest.raises(ValueError, match="not a datetime with a time zone"):
        asking(now.replace(tzinfo=None))
    with pytest.raises(ValueError, match=r"9999.* Give a moment within 100 years"):
        asking(now.replace(year=9999, day=1))


def test_in_a_group_a_retry_outranks_a_snooze_which_outranks_a_rejection():
    retry, long, short, reject = Retry(1), Snooze(9), Snooze(2), Reject()
    assert unwrap_group(ExceptionGroup("", [reject, long, retry])) is retry
    assert unwrap_group(ExceptionGroup("", [reject, short, long])) is long
    mixed = ExceptionGroup("", [long, OSError()])
    assert unwrap_group(mixed) is mixed


def test_a_snooze_is_no_failure_to_the_breaker_the_log_once_or_the_result(
    app, declare, settle_all, caplog
):
    calls, recovered = [], []

    def work(n: int) -> int:
        calls.append((current().attempt, current().redelivered))
        if len(calls) < 4:
            raise Snooze(datetime.now(UTC))
        return n

    task = declare(
        work,
        attempts=1,
        retry_on=OSError,
        breaker=Breaker(1, "1h"),
        once="n",
        keep_result=True,
        recover=lambda *args: recovered.append(args),
    )
    receipt = task.enqueue(7)
    settle_all()
    assert (calls, recovered) == ([(1, False)] * 4, [])
    status = receipt.status()
    assert (status.state, status.result, status.attempt) == ("done", 7, 1)
    # A stall of the process, or an app of an earlier test, may log a warning of its own.
    warnings = [each.message for each in caplog.records if each.levelno >= logging.WARNING]
    assert [text for text in warnings if "shop.work" in text] == []


def test_a_probe_that_snoozes_leaves_the_breaker_to_the_next(app, settle_all, groups):
    errors, states = [ValueError(), Snooze(0)], []

    @app.task(breaker=Breaker(1, 0.01), **AT_ONCE)
    def work():
        states.append(groups[0].heartbeats()[0].queues["shop.work"].breaker)
        if errors:
            raise errors.pop(0)

    work.enqueue()
    settle_all()
    assert states == [None, "probing", "probing"]


def test_a_message_that_was_acked_first_expires_but_cannot_snooze(app, declare, settle_all):
    calls = []

    def work(n: int):
        calls.append(n)
        raise Snooze(5)

    task = declare(work, ack="before")
    task.using(expires=0.001).enqueue(1)
    task.enqueue(2)
    wait_past(0.002)
    settle_all(lambda: dead_letters(app))
    [letter] = dead_letters(app)
    assert calls == [2]
    assert 'to run in 5 s instead, but with ack="before"' in letter.error


@pytest.mark.on("sqlite")
def test_an_isolated_call_snoozes_and_obeys_retry_on_and_expires(site):
    site.deploy(isolate=True, attempts=1, concurrency=1)
    worker = site.extended_worker("""
        import asyncio

        @app.task(isolate=True, retry_on=OSError, min_backoff=0.01)
        def picky(script: tuple[str, ...]):
            scenario.work(9, script=script)

        @app.lifespan
        async def start_slowly():
            if (scenario.folder / "gate-slow").exists():
                await asyncio.sleep(0.6)
            yield

        if not (scenario.folder / "gate-sent").exists():
            (scenario.folder / "gate-sent").touch()
            picky.enqueue(("done_after:1", "die:1"))
            picky.enqueue(("fail:1",))
        """)
    site.work.enqueue(1, script=["snooze:0.01"])
    site.wait_done([1, 9])
    assert [run.attempt for run in site.runs(n=1)] == [1, 1]
    assert [letter["attempts"] for letter in until(lambda: site.dead("shop.picky"))] == [1]

    site.open("slow")  # Message 3 is fresh when it is fetched, and stale once it has a child.
    site.work.enqueue(2, script=["die:1"])
    until(site.dead)
    site.work.using(expires=0.5).enqueue(3)
    site.work.enqueue(4)
    site.wait_done([4])
    assert site.runs(n=3) == []
    assert worker.is_running()


@pytest.mark.parametrize(
    ("error", "attempts"),
    [
        (FileNotFoundError(), 2),
        (Retry(0), 2),
        (TimeoutError(), 2),
        (ExceptionGroup("", [FileNotFoundError(), Retry(0), Snooze(0)]), 2),
        (ExceptionGroup("", [FileNotFoundError(), KeyError()]), 1),
        (KeyError(), 1),
        (Reject(), 1),
    ],
    ids=repr,
)
def test_retry_on_dead_letters_other_errors_at_once(app, settle_all, caplog, error, attempts):
    recovered = []

    @app.task(
        retry_on=(FileNotFoundError, Reject),
        attempts=2,
        recover=lambda _, error: recovered.append(error),
        **AT_ONCE,
    )
    def work():
        raise error

    work.enqueue()
    settle_all()
    assert ([each.attempts for each in dead_letters(app)], recovered) == ([attempts], [error])
    is_left_out = attempts == 1 and not isinstance(unwrap_group(error), Reject)
    assert ("since retry_on= does not list the error" in caplog.text) == is_left_out


def test_retry_on_does_not_give_a_message_up_for_a_fault_of_the_worker(
    app, settle_all, monkeypatch
):
    admit, faults, calls = SuspectGate.admit, [MemoryError()], []

    def fail_once(*args):
        if faults:
            raise faults.pop()
        admit(*args)

    monkeypatch.setattr(SuspectGate, "admit", fail_once)
    app.task("work", retry_on=(), **AT_ONCE)(lambda: calls.append(current().attempt)).enqueue()
    settle_all()
    assert calls == [2]


def test_expiry_counts_from_when_the_message_is_due(app, declare, kit):
    def work(n: int) -> int:
        return n

    task = declare(work, expires="1m", keep_result=True)
    stale = task.using(expires=0.001).enqueue(1)
    delayed = task.using(delay="1h").enqueue(2)
    wait_past(0.002)
    kit.drain()
    later = task.enqueue(3)  # The hour that was skipped before its send does not count.
    kit.drain()
    assert (delayed.result(0), later.result(0), kit.dead()) == (2, 3, [])
    with pytest.raises(TaskFailed) as failure:
        stale.result(0)
    status = failure.value.status
    assert (status.state, status.attempt, status.started_at) == ("expired", 0, None)


@pytest.mark.parametrize("options", [{}, {"once": True}], ids=["plain", "once"])
def test_a_message_expires_while_it_waits_for_a_slot(app, settle_all, options):
    @app.task(concurrency=1, prefetch=2, keep_result=True, **options)
    def work(seconds: float) -> None:
        sent.wait(TIMEOUT)  # The second message's time counts from its send.
        wait_past(seconds)

    receipts, sent = [], threading.Event()

    def send():
        with app.batch():
            receipts.extend([work.enqueue(0.25), work.using(expires=0.2).enqueue(0)])
        sent.set()

    settle_all(meanwhile=send)
    status = receipts[1].status()
    assert (status.state, status.attempt, status.started_at) == ("expired", 0, None)


def test_a_subscription_drops_old_events(app, kit):
    @event("price.changed")
    @dataclass
    class Changed:
        n: int

    seen = []

    @app.on(Changed, expires="1h")
    def react(changed):
        seen.append(changed.n)
        raise Snooze("25m")

    app.publish(Changed(1))
    kit.drain()
    assert (seen, kit.dead()) == ([1, 1, 1], [])


def test_expired_messages_use_up_no_rate(app, settle_all):
    calls = []
    task = app.task("work", rate="1/h", once=True)(lambda n: calls.append(n))
    task.using(expires=0.001).enqueue(1)
    task.enqueue(2)
    wait_past(0.002)
    settle_all()
    assert calls == [2]


def test_work_that_was_committed_is_done_even_if_its_retry_is_too_late(app, kit, tmp_path):
    @app.task(once=True, keep_result=True, expires="1m")
    def work() -> None:
        with closing(sqlite3.connect(tmp_path / "own.db")) as db, db, app.transaction(db):
            pass
        raise Retry("1h")

    receipt = work.enqueue()
    kit.drain()
    assert receipt.status().state == "done"


def test_an_expired_message_waits_quietly_for_another_send_with_its_id(app, settle_all, groups):
    @app.task(keep_result=True)
    def work() -> None:
        work.using(id="same", expires=0.001, delay=0.01).enqueue()
        wait_past(0.3)

    work.using(id="same").enqueue()
    settle_all()
    assert groups[0].heartbeats()[0].queues["shop.work"].totals.count("redelivered") == 0


def test_a_step_snoozes_or_expires_and_only_a_workflows_start_expires(app, kit):
    snoozes = {"step": [Snooze(0)], "workflow": [Snooze("1h")]}

    @app.task(attempts=1)
    def step() -> int:
        if snoozes["step"]:
            raise snoozes["step"].pop()
        return 7

    @app.task(expires="1m")
    def never_ready():
        raise Snooze("1h")

    @app.workflow("flow", attempts=1, expires="1m")
    def flow() -> tuple[int, str]:
        value = step.enqueue().result()
        sleep("1h")
        if snoozes["workflow"]:
            raise snoozes["workflow"].pop()
        try:
            return value, never_ready.enqueue().result()
        except TaskFailed as failure:
            return value, failure.status.state

    stale, fresh = flow.using(expires=0.001).enqueue(), flow.enqueue()
    wait_past(0.002)
    kit.drain()
    assert fresh.result(0) == (7, "expired")
    status = stale.status()
    assert (status.state, status.attempt, status.started_at) == ("expired", 0, None)
