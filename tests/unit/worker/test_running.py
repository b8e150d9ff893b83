"""The worker's hooks and scopes, through `app.running()`."""

import asyncio
import functools
import gc
import threading
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import UTC, datetime

import pytest

from postroad import App, Reject, current, event, use_tid
from postroad.worker.embedded import running
from postroad.worker.job import LARGE_BODY
from tests.support.inline import dead_letters, ready, work_until
from tests.support.waiting import auntil, until

mark = ContextVar("mark", default=None)


def as_kind(kind, function):
    @functools.wraps(function)
    async def coroutine(*args, **kwargs):
        return function(*args, **kwargs)

    return function if kind == "sync" else coroutine


def test_current_describes_the_message(app, kind):
    seen = []

    def charge(order_id: int, cents: int = 5):
        seen.append(current())

    before = datetime.now(UTC)
    receipt = (
        app.task("card.charge", key="order_id")(as_kind(kind, charge)).using(id="mine").enqueue(7)
    )
    work_until(app, lambda: seen)
    (m,) = seen
    assert (m.id, m.tid, m.name, m.queue) == (
        "mine",
        receipt.tid,
        "card.charge",
        "shop.card.charge",
    )
    assert (m.key, m.parent_id, m.attempt, m.redelivered, m.cancelled) == (
        "7",
        None,
        1,
        False,
        False,
    )
    assert (m.payload, m.body) == ({"order_id": 7, "cents": 5}, b'{"order_id":7}')
    assert before <= m.published_at <= datetime.now(UTC)


def test_a_large_message_that_the_handler_keeps_still_has_its_payload(app, declare, settle_all):
    seen, text = [], "x" * (LARGE_BODY + 1)

    def keep(text: str):
        seen.append(current())

    declare(keep).enqueue(text)
    settle_all(lambda: seen)
    assert seen[0].payload == {"text": text}


def test_lifespans_and_middleware_nest_around_handlers(app, kind):
    steps = []

    @app.lifespan
    def outer():
        steps.append("up")
        yield
        steps.append("down")

    @app.lifespan
    async def inner():
        yield
        steps.append("async down")

    @app.middleware
    async def first(message):
        await asyncio.sleep(0)
        token = mark.set(message.payload["n"])
        try:
            yield
        except ValueError:
            steps.append("saw the error")
            raise
        finally:
            mark.reset(token)

    @app.middleware
    def second(message):
        steps.append(threading.current_thread())
        yield

    def work(n: int):
        steps.append((mark.get(), threading.current_thread() is steps.pop()))
        raise ValueError

    app.task(attempts=1)(as_kind(kind, work)).enqueue(7)
    work_until(app, lambda: dead_letters(app))
    assert steps == ["up", (7, True), "saw the error", "async down", "down"]


def test_no_context_leaks_between_messages_or_from_the_host(app, kind):
    seen = []

    def work(n: int):
        seen.append((mark.get(), follow.enqueue().tid == current().tid))
        mark.set(n)

    follow = app.task("follow")(lambda: None)
    task = app.task(concurrency=1)(as_kind(kind, work))
    task.enqueue(1)
    task.enqueue(2)
    with use_tid("the-host's"):
        work_until(app, lambda: len(seen) == 2)
    assert seen == [(None, True), (None, True)]


@pytest.mark.parametrize("recover_kind", ["sync", "async"])
def test_a_message_is_dead_lettered_whatever_recover_does(app, kind, recover_kind):
    seen = []

    def recover(message, error):
        seen.append((message.payload, str(error), current() is message))
        raise SystemExit

    def work(n: int):
        raise Reject("no")

    app.task(recover=as_kind(recover_kind, recover))(as_kind(kind, work)).enqueue(1)
    work_until(app, lambda: dead_letters(app))
    assert seen == [({"n": 1}, "no", True)]


def test_an_async_function_behind_a_plain_decorator_is_awaited(app):
    seen = []

    async def work(n: int):
        seen.append(n)

    app.task(functools.wraps(work)(lambda **arguments: work(**arguments))).enqueue(1)
    work_until(app, lambda: seen)
    assert seen == [1]


def test_a_handler_cannot_enqueue_another_apps_task(app, tmp_path):
    theirs = App("other", broker=f"sqlite:///{tmp_path}/app.db").task("t")(lambda: None)
    app.task("mine", attempts=1)(lambda: theirs.enqueue()).enqueue()
    work_until(app, lambda: dead_letters(app))
    assert "Publish an event that other subscribes to" in dead_letters(app)[0].error


def test_a_bad_send_inside_a_handler_is_an_ordinary_failure(app):
    @app.task(attempts=2, min_backoff=0)
    def work(n: int):
        work.enqueue("not a number")

    work.enqueue(1)
    work_until(app, lambda: dead_letters(app))
    assert dead_letters(app)[0].attempts == 2


def test_a_stuck_handler_keeps_its_message_and_its_host(app):
    starts, gate = [], threading.Event()

    @app.task(timeout=0.1, lease=1, min_backoff=0)
    def work():
        starts.append(current())
        gate.wait()

    async def host():
        async with running(app._registry, grace=0.1):
            await auntil(lambda: starts and starts[0].cancelled)
        async with app.running():
            await asyncio.sleep(2)  # Twice the lease, in which nothing may happen.
            assert len(starts) == 1
            gate.set()
            await auntil(lambda: len(starts) == 2)

    work.enqueue()
    asyncio.run(host())
    assert starts[1].attempt == 2


def test_concurrent_async_sends_and_batches_all_arrive(app):
    task, batch_has_ended = app.task("t")(lambda n: None), asyncio.Event()

    async def send():
        await asyncio.gather(*(task.aenqueue(n) for n in range(100)))
        async with app.batch():
            await asyncio.gather(*(task.aenqueue(n) for n in range(5_000)))
            await asyncio.to_thread(task.enqueue, 0)
            straggler = asyncio.create_task(later())
        assert ready(app) == {"shop.t": 5_101}
        batch_has_ended.set()
        await straggler

    async def later():
        await batch_has_ended.wait()
        await task.aenqueue(0)

    asyncio.run(send())
    assert ready(app) == {"shop.t": 5_102}


def test_a_batch_flows_before_its_exit_and_is_not_atomic(app):
    task = app.task("t")(lambda: None)

    def send():
        with app.batch():
            task.enqueue()
            until(lambda: ready(app) == {"shop.t": 1})
            task.enqueue()
            raise KeyError

    with pytest.raises(KeyError):
        send()
    assert ready(app) == {"shop.t": 2}


def test_an_app_that_is_dropped_gives_up_its_connection(tmp_path):
    """SQLite deletes the write-ahead log when the last connection to a file closes."""
    app, wal = App("shop", broker=f"sqlite:///{tmp_path}/x.db"), tmp_path / "x.db-wal"
    app.task("t")(lambda: None).enqueue()
    assert wal.exists()
    del app
    until(lambda: gc.collect() >= 0 and not wal.exists())


def test_a_builtin_method_can_be_a_handler(app):
    @event("thing.noted")
    @dataclass
    class Noted:
        n: int

    seen = []
    app.on(Noted)(seen.append)
    app.publish(Noted(1))
    work_until(app, lambda: seen)
    assert seen == [Noted(1)]
