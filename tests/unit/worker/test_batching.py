"""How batches are gathered, split and settled. A drain of the kit never waits for `batch_wait`."""

import asyncio
import logging
import random
import time
from collections import Counter
from dataclasses import dataclass

import pytest

from postroad import App, Breaker, Reject, Retry, Snooze, current, event
from postroad.core.envelope import Envelope, Outgoing, new_id
from postroad.core.events import event_type_of
from postroad.runtime import io_thread
from tests.support.inline import dead_letters, stats_of, work_until


@event("row.added", key="key")
@dataclass
class Row:
    n: int
    key: int | None = None
    pad: str = ""


@pytest.fixture
def kind():
    return "sync"


@pytest.fixture
def subscribe(app, kind):
    """Declares a batch handler that calls `act` with the numbers, and returns its calls."""

    def subscribe(act=lambda numbers: None, size=4, **options):
        calls = []

        def insert(rows: list[Row]):
            calls.append([row.n for row in rows])
            act(calls[-1])

        async def insert_async(rows: list[Row]):
            insert(rows)

        options = {"batch_wait": "1h", "concurrency": 1} | options
        app.on(Row, batch_size=size, **options)(insert if kind == "sync" else insert_async)
        return calls

    return subscribe


def publish(app, count):
    with app.batch():
        return [app.publish(Row(n)) for n in range(count)]


def publish_raw(app, body, age=0, key=None):
    envelope = Envelope(new_id(), "row.added", key, new_id(), None, time.time() - age, body)
    broker = app._registry.connection().broker
    io_thread.run(broker.declare([each.spec for each in app._registry.handlers.values()]))
    assert not io_thread.run(broker.send([Outgoing(event_type_of(Row).spec, envelope)]))


def raising(error, culprit):
    def act(numbers):
        if culprit in numbers:
            raise error

    return act


def test_the_prefetch_fills_as_many_batches_as_may_run(app):
    started, everyone = [], asyncio.Event()

    @app.on(Row, batch_size=700, batch_wait="1h", concurrency=3)
    async def insert(rows: list[Row]):
        started.append(len(rows))
        if len(started) == 3:
            everyone.set()
        await everyone.wait()

    publish(app, 2_100)
    work_until(app, everyone.is_set)
    assert started == [700] * 3


def test_a_batch_that_does_not_fill_runs_after_batch_wait(app, subscribe):
    started = []
    subscribe(lambda _: started.append(time.time()), batch_wait=0.2)
    sent_at = time.time()
    publish(app, 1)
    work_until(app, lambda: started)
    assert started[0] - sent_at >= 0.19


def test_the_backlog_of_one_key_does_not_wait_for_each_event(app, subscribe):
    calls = subscribe()
    for n in range(5):
        publish_raw(app, b'{"n": %d}' % n, age=3_600, key="busy")
    work_until(app, lambda: len(calls) == 5)
    assert calls == [[n] for n in range(5)]


@pytest.mark.parametrize("limit", [{"prefetch": 2}, {"prefetch_bytes": 40}])
def test_a_batch_runs_once_the_prefetch_lets_it_grow_no_further(app, subscribe, limit):
    calls = subscribe(**limit)
    publish(app, 4)
    work_until(app, lambda: len(calls) == 2)
    assert calls == [[0, 1], [2, 3]]


@pytest.mark.parametrize("kind", ["sync", "async"])
@pytest.mark.parametrize(("error", "attempts"), [(OSError(), 2), (Retry(9), 2), (Reject(), 1)])
def test_a_failed_batch_is_split_until_the_culprit_is_alone(
    postroad_kit, app, subscribe, caplog, error, attempts
):
    recovered = []
    calls = subscribe(
        raising(error, 2), attempts=2, recover=lambda message, _: recovered.append(message.payload)
    )
    publish(app, 4)
    postroad_kit.drain()
    assert calls == [[0, 1, 2, 3], [0, 1], [2, 3], [2], [3]] + [[2]] * (attempts - 1)
    assert [(each.payload, each.attempts) for each in postroad_kit.dead()] == [(Row(2), attempts)]
    assert recovered == [Row(2)]
    warnings = [each.message for each in caplog.records if each.levelno == logging.WARNING]
    assert [text[:19] for text in warnings if "batch" in text] == ["A batch of 4 failed"]


def test_events_that_are_retried_at_the_same_time_each_run_alone(postroad_kit, app, subscribe):
    def fail_once(numbers):
        if current().attempt == 1:
            raise Retry(9)

    calls = subscribe(fail_once)
    publish(app, 2)
    postroad_kit.drain()
    assert calls == [[0, 1], [0], [1], [0], [1]]


def test_a_batch_that_times_out_is_split(postroad_kit, app):
    calls = []

    @app.on(Row, batch_size=2, timeout=0.05, attempts=1, concurrency=1)
    async def insert(rows: list[Row]):
        calls.append([row.n for row in rows])
        if len(rows) > 1:
            await asyncio.Event().wait()

    publish(app, 2)
    postroad_kit.drain()
    assert calls == [[0, 1], [0], [1]]


def test_a_snooze_puts_off_the_whole_batch_at_no_cost(postroad_kit, app, subscribe):
    def act(_):
        assert current().attempt == 1
        if len(calls) == 1:
            raise Snooze("1h")

    calls = subscribe(act, attempts=1)
    publish(app, 3)
    postroad_kit.drain(skip="30m")
    assert calls == [[0, 1, 2]]
    postroad_kit.drain(skip="40m")
    assert sorted(n for call in calls[1:] for n in call) == [0, 1, 2]


@pytest.mark.parametrize("kind", ["sync", "async"])
def test_an_event_that_cannot_be_decoded_fails_alone(app, subscribe, settle_all):
    calls = subscribe(size=5)
    for body in b"\xff", b'{"n": 1}', b'{"n": 2}', b'{"n": "x"}', b'{"n": 4}':
        publish_raw(app, body)
    settle_all()
    assert calls == [[1, 2, 4]]
    assert [each.envelope.body for each in dead_letters(app)] == [b"\xff", b'{"n": "x"}']


def test_middleware_and_sends_see_the_first_event(postroad_kit, app, subscribe):
    seen = []

    @app.middleware
    def note(message):
        seen.append((message.name, message.payload, message.tid, message.parent_id))
        yield

    @app.task
    def report(): ...

    subscribe(lambda _: report.enqueue())
    first, *_ = publish(app, 3)
    postroad_kit.drain()
    assert seen == [("row.added", Row(0), first.tid, None), ("report", {}, first.tid, first.id)]


def test_one_culprit_counts_once_for_the_breaker(app, subscribe):
    calls = subscribe(raising(Retry("1h"), 0), size=8, breaker=Breaker(2, "1h"))
    publish(app, 8)
    work_until(app, lambda: [4, 5, 6, 7] in calls)
    assert calls[:4] == [list(range(8)), [0, 1, 2, 3], [0, 1], [0]]


def test_the_breaker_opens_before_every_event_has_failed(app, subscribe):
    def act(_):
        raise Retry("1h")

    def is_given_back():
        stats = stats_of(app).get("shop.row.added")
        return stats and (stats.ready, stats.delayed) == (6, 2)

    calls = subscribe(act, size=8, breaker=Breaker(2, "1h"))
    publish(app, 8)
    work_until(app, is_given_back)
    assert list(map(len, calls)) == [8, 4, 2, 1, 1]


def test_rate_counts_calls(app, subscribe):
    calls = subscribe(size=3, rate="1/h", concurrency=5)
    publish(app, 9)
    work_until(app, lambda: calls)
    assert calls == [[0, 1, 2]]
    assert stats_of(app)["shop.row.added"].ready == 6


def test_an_event_that_expires_before_its_call_leaves_the_batch(app, subscribe, groups, settle_all):
    def act(numbers):
        if len(numbers) == 4:
            [worker] = groups[-1]._workers.values()
            for job in list(worker.queues["shop.row.added"].held.values())[2:3]:
                job.expires_at = 0
            raise OSError

    calls = subscribe(act, expires="2h")
    publish_raw(app, b'{"n": 9}', age=3 * 3_600)
    publish(app, 4)
    settle_all(lambda: calls)
    assert (calls, dead_letters(app)) == ([[0, 1, 2, 3], [0, 1], [3]], [])


def test_an_event_in_a_blob_runs_alone(tmp_path):
    app = App("shop", broker=f"sqlite:///{tmp_path}/app.db", blobs=f"{tmp_path}/blobs")
    calls = []

    @app.on(Row, batch_size=2, batch_wait="1h")
    def insert(rows: list[Row]):
        calls.append([len(row.pad) for row in rows])

    for size in 1, 300_000, 2:
        app.publish(Row(0, pad="x" * size))
    work_until(app, lambda: len(calls) == 2)
    assert sorted(calls) == [[1, 2], [300_000]]


@pytest.mark.parametrize("seed", range(3))
def test_random_failures_end_as_they_would_without_batches(postroad_kit, app, subscribe, seed):
    rng = random.Random(seed)
    keys = [rng.randrange(12) for _ in range(80)]
    failures = [rng.choice([0] * 12 + [1, 2, 3]) for _ in keys]
    running, written, overlaps, spent = set(), [], [], Counter()

    def act(numbers):
        own = {keys[n] for n in numbers}
        overlaps.extend([numbers] if own & running or len(own) < len(numbers) else [])
        running.update(own)
        time.sleep(0.001)
        running.difference_update(own)
        if any(failures[n] >= current().attempt for n in numbers):
            spent.update(numbers if len(numbers) == 1 else [])
            raise OSError
        written.extend(numbers)

    subscribe(act, size=rng.randint(3, 9), attempts=3, concurrency=3)
    with app.batch():
        for n, key in enumerate(keys):
            app.publish(Row(n, key))
    postroad_kit.drain()
    survivors = [n for n, count in enumerate(failures) if count < 3]
    assert sorted(written, key=keys.__getitem__) == sorted(survivors, key=keys.__getitem__)
    assert (spent, overlaps) == (Counter(dict(enumerate(failures))), [])
    assert len(postroad_kit.dead()) == failures.count(3)
