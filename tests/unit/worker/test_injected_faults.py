"""Whichever step of the worker raises, every message is settled and every slot is freed."""

import asyncio
import threading
from collections import Counter
from functools import partial

import pytest

from postroad import App, Breaker, Reject
from postroad.backends.sqlite.database import SQLiteDatabase
from postroad.client.blobs import Blobs
from postroad.core.breaker import CircuitBreaker
from postroad.core.handler import TaskHandler
from postroad.runtime import io_thread
from postroad.runtime.loops import SupervisedLoop
from postroad.runtime.threads import ThreadPool
from postroad.worker import call, executor
from postroad.worker.blob_finalizer import BlobFinalizer
from postroad.worker.call import LocalCall
from postroad.worker.context import ProcessContext
from postroad.worker.executor import Executor
from postroad.worker.fetcher import Fetcher
from postroad.worker.gates.once import OnceGate
from postroad.worker.gates.rate_limit import RateLimitGate
from postroad.worker.gates.suspects import SuspectGate
from postroad.worker.metrics_recorder import MetricsRecorder
from postroad.worker.slots import TaskSlots, ThreadSlots
from postroad.worker.watchdog import Watchdog
from tests.support.inline import dead_letters
from tests.support.waiting import until

pytestmark = pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")

# Each step is the functions that perform it. Where there are two, one is for each kind of handler.
STEPS = {
    "start the watchdog": [(Watchdog, "start_ticking")],
    "once gate": [(OnceGate, "admit")],
    "once lock": [(OnceGate, "_apply")],
    "rate gate": [(RateLimitGate, "admit")],
    "suspect gate": [(SuspectGate, "admit")],
    "make ready": [(Executor, "make_ready")],
    "fill slots": [(ThreadSlots, "fill"), (TaskSlots, "fill")],
    "copy variables": [(ProcessContext, "new_variables")],
    "may start": [(Executor, "_may_start")],
    "ask breaker": [(CircuitBreaker, "admit")],
    "start clock": [(LocalCall, "_start")],
    "fetch blob": [(Blobs, "fetch")],
    "decode": [(TaskHandler, "decode")],
    "middleware": [(LocalCall, "_call_in_middleware"), (LocalCall, "_call_in_middleware_async")],
    "unwrap group": [(call, "unwrap_group")],
    "decide outcome": [(call, "decide_outcome")],
    "describe error": [(call, "summarise"), (executor, "summarise")],
    "retry policy": [(call, "after_failure"), (executor, "after_failure")],
    "log": [(call, "log_message"), (executor, "log_message")],
    "tell breaker": [(CircuitBreaker, "report")],
    "recover": [(LocalCall, "recover"), (LocalCall, "recover_async")],
    "blob finalizer": [(BlobFinalizer, "finalize")],
    "mark blob": [(Blobs, "mark_handled")],
    "once finalizer": [(OnceGate, "finalize")],
    "hand to fetcher": [(Fetcher, "settle")],
    "settle": [(Fetcher, "_credits")],
    "add metrics": [(MetricsRecorder, "add")],
    "count metrics": [(MetricsRecorder, "_count")],
}


class Fault(BaseException):
    """Not even an `except Exception` catches it."""


@pytest.fixture
def app(tmp_path):
    url, blobs = f"sqlite:///{tmp_path}/app.db", f"file://{tmp_path}/blobs"
    return App("shop", broker=url, blobs=blobs, history=True)


@pytest.fixture
def fail_once(monkeypatch):
    """Makes the next call of a function raise. Returns a list that is empty until it has."""
    raised = []

    def fail_once(owner, name, error=Fault, when=lambda *args: True):
        original, unused = getattr(owner, name), [error]

        def faulty(*args, **kwargs):
            if when(*args) and unused:
                raised.append(unused.pop())
                raise error
            return original(*args, **kwargs)

        monkeypatch.setattr(owner, name, faulty)
        return raised

    return fail_once


@pytest.fixture
def calls():
    return Counter()


@pytest.fixture
def work(app, declare, calls):
    """A task that takes every step. It has one slot, so a slot that is not freed stops it."""

    @app.middleware
    def around(message):
        yield

    def work(name: str, padding: str = ""):
        calls[name] += 1
        if name == "bad":
            raise Reject

    options = {"once": True, "rate": "1000/s", "breaker": Breaker(), "recover": lambda *_: None}
    return declare(work, concurrency=1, min_backoff=0, **options)


@pytest.mark.parametrize("step", STEPS)
def test_a_fault_at_any_step_strands_nothing(app, work, calls, settle_all, fail_once, step):
    work.enqueue("good")
    work.enqueue("bad")
    work.enqueue("large", "x" * 2**20 if "blob" in step else "")
    for owner, name in STEPS[step]:
        raised = fail_once(owner, name)
    settle_all(lambda: raised)
    assert set(calls) == {"good", "bad", "large"}
    assert [b"bad" in letter.envelope.body for letter in dead_letters(app)] == [True]


@pytest.mark.parametrize("step", ["tell breaker", "hand to fetcher", "settle", "count metrics"])
def test_a_fault_in_bookkeeping_does_not_repeat_a_call(work, calls, settle_all, fail_once, step):
    work.enqueue("good")
    raised = fail_once(*STEPS[step][0])
    settle_all(lambda: raised)
    assert calls == {"good": 1}


def test_a_lasting_fault_ends_in_a_dead_letter(app, declare, settle_all, monkeypatch):
    def fail(*_):
        raise Fault

    monkeypatch.setattr(Executor, "_may_start", fail)
    monkeypatch.setattr(executor, "after_failure", fail)
    declare(lambda: None, attempts=1).enqueue()
    settle_all()
    assert [letter.error for letter in dead_letters(app)] == ["Fault"]


def test_a_fault_in_one_queue_does_not_lose_anothers_deliveries(declare, settle_all, fail_once):
    seen = []
    for name in "ab":
        declare(lambda n: seen.append(n), name).enqueue(name)
    fail_once(Watchdog, "start_ticking")
    settle_all()
    assert sorted(seen) == ["a", "b"]


@pytest.fixture
def loops(monkeypatch):
    """Every loop that is created during the test, so that a new one needs no test of its own."""
    created, init = [], SupervisedLoop.__init__

    def record(self, *args, **kwargs):
        init(self, *args, **kwargs)
        created.append(self)

    monkeypatch.setattr(SupervisedLoop, "__init__", record)
    return created


def test_every_background_loop_is_logged_and_restarted(loops, app, work, calls, settle_all, caplog):
    app.task("nightly", cron="0 3 1 1 *")(lambda: None)
    broken = []

    async def break_once(loop):
        step, restarted = loop._step, threading.Event()

        async def fail():
            loop._step = resume
            raise Fault

        async def resume():
            loop._step = step
            restarted.set()
            return await step()

        loop._step = fail
        loop.wake()
        return restarted

    def break_each_loop():
        for loop in loops:
            restarted = io_thread.run(break_once(loop))
            work.enqueue(loop._activity)
            assert restarted.wait(30), loop._activity
            until(partial(calls.get, loop._activity))
            broken.append(loop._activity)

    settle_all(meanwhile=break_each_loop)
    assert {"Consuming", "Watching leases and timeouts", "Writing history"} < set(broken)
    for activity in broken:
        assert f"{activity} failed and will be tried again: Fault" in caplog.text
    assert calls == Counter(broken)


def test_timeouts_go_on_after_the_watchdog_has_raised(app, settle_all, fail_once):
    @app.task(timeout=0.1, attempts=1)
    async def hang():
        await asyncio.Event().wait()

    hang.enqueue()
    raised = fail_once(Watchdog, "_watch_leases")
    settle_all(lambda: raised)
    assert "ran past its timeout" in dead_letters(app)[0].error


@pytest.mark.parametrize("error", [RuntimeError("can't start new thread"), MemoryError()], ids=repr)
@pytest.mark.parametrize("name", ["handler", "sqlite", "blobs", "blocking"])
def test_a_thread_that_cannot_start_is_started_later(
    app, work, calls, settle_all, fail_once, monkeypatch, name, error
):
    send = partial(work.enqueue, "large", "x" * 2**20)
    if name != "sqlite":
        send()
    monkeypatch.setattr("postroad.runtime.threads._shared", ThreadPool("postroad-blocking"))
    raised = fail_once(threading.Thread, "start", error, lambda t: t.name == f"postroad-{name}")
    if name == "sqlite":
        send()
    work.enqueue("bad")  # An async task runs its sync `recover` on a handler thread.
    settle_all(lambda: raised)
    assert calls == {"large": 1, "bad": 1}


def test_a_worker_without_threads_reports_trouble(app, settle_all, groups, monkeypatch):
    start, seen = threading.Thread.start, []
    work = app.task("work", concurrency=1, attempts=1)(lambda: seen.append(1))

    def refuse(thread):
        if thread.name == "postroad-handler":
            raise RuntimeError("can't start new thread")
        start(thread)

    async def trouble():
        return groups[0].heartbeats()[0].trouble

    def run_out_of_threads():
        with monkeypatch.context() as patch:
            patch.setattr(threading.Thread, "start", refuse)
            work.enqueue()
            assert "can't start new thread" in until(lambda: io_thread.run(trouble()))
        until(lambda: not io_thread.run(trouble()))

    settle_all(meanwhile=run_out_of_threads)
    assert seen == [1]


def test_a_pool_that_refuses_a_call_costs_no_slot(app, settle_all, fail_once):
    seen = []
    app.task("work", concurrency=1, min_backoff=0)(lambda: seen.append(1)).enqueue()
    raised = fail_once(ThreadPool, "submit", when=lambda pool, _: "handler" in pool._name)
    settle_all(lambda: raised)
    assert seen == [1]


def test_a_send_outlives_a_cancellation_inside_the_backend(work, calls, settle_all, fail_once):
    raised = fail_once(SQLiteDatabase, "run", asyncio.CancelledError)
    work.enqueue("good")
    settle_all(lambda: raised)
    assert calls == {"good": 1}
