import asyncio
import os
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass
from datetime import date

import pytest

from postroad import App, Breaker, Reject, Retry, current, event, use_tid
from postroad.testing import Kit
from tests.support import ledger
from tests.support.waiting import TIMEOUT, auntil, until


@event("order.created", key="order_id")
@dataclass
class OrderCreated:
    order_id: int
    step: int = 0


@pytest.fixture
def kit(postroad_kit):
    return postroad_kit


def test_a_flow_runs_to_its_end_and_only_when_drained(kit, app):
    seen = []

    @app.task
    def charge(order_id: int, on: date, cents: int = 5):
        seen.append((order_id, current().tid))

    @app.on(OrderCreated)
    async def start(order):
        await charge.aenqueue(order.order_id, date(2026, 1, 2))

    with use_tid("flow"):
        app.publish(OrderCreated(7))
    assert (kit.sent(OrderCreated), kit.sent(charge), seen) == ([OrderCreated(7)], [], [])
    kit.drain()
    assert seen == [(7, "flow")]
    assert kit.sent(charge) == [{"order_id": 7, "on": date(2026, 1, 2), "cents": 5}]
    assert kit.sent("shop.charge") == [{"order_id": 7, "on": "2026-01-02"}]
    assert kit.dead() == []


def test_no_real_place_is_touched_and_all_is_back_afterwards(tmp_path, monkeypatch):
    for place in ("BROKER", "STORE"):
        monkeypatch.setenv(f"POSTROAD_{place}", f"sqlite:///{tmp_path}/{place}.db")
    monkeypatch.setenv("POSTROAD_BLOBS", str(tmp_path / "blobs"))
    app, sizes = App("shop", history="1h"), []
    task = app.task("work", once=True, rate="1/h")(lambda text: sizes.append(len(text)))
    with Kit() as kit:
        task.enqueue("x" * 16 * 2**20)
        kit.drain()
    assert (sizes, list(tmp_path.iterdir())) == ([16 * 2**20], [])
    task.enqueue("real")
    assert (tmp_path / "BROKER.db").exists()
    with Kit() as kit:  # Now that the app has a connection of its own.
        task.enqueue("kit")
        kit.drain()
    assert sizes[1:] == [3]


def test_a_subscriber_that_is_named_late_gets_earlier_events(kit, app):
    billing, seen = App("billing"), []
    billing.on(OrderCreated)(seen.append)
    app.publish(OrderCreated(1))
    with pytest.raises(ValueError, match=r"shop has no handlers.*kit\.drain\(app\)"):
        kit.drain()
    kit.drain(billing)
    app.publish(OrderCreated(2))
    kit.drain()
    assert seen == [OrderCreated(1), OrderCreated(2)]


def test_backoff_is_skipped_and_the_dead_are_shown(kit, app):
    @app.task
    def fail(n: int):
        raise Reject("no") if n else KeyError("gone")

    fail.enqueue(0)
    fail.enqueue(1)
    kit.drain()
    assert [(d.queue, d.payload, d.error, d.attempts) for d in kit.dead()] == [
        ("shop.fail", {"n": 1}, "Reject: no", 1),
        ("shop.fail", {"n": 0}, "KeyError: 'gone'", 15),
    ]
    assert "in fail" in kit.dead()[1].traceback


def test_an_invalid_payload_dies_without_one(kit, app):
    @event("order.created")
    @dataclass
    class Older:
        order_id: str

    app.on(OrderCreated)(print)
    app.publish(Older("seven"))
    kit.drain()
    assert [letter.payload for letter in kit.dead()] == [None]


def test_delays_end_in_order_and_skip_bounds_them(kit, app):
    seen = []

    @app.task
    def note(text: str):
        if text == "retried" and current().attempt == 1:
            raise Retry("90m")
        seen.append(text)
        if text == "1h":
            note.using(delay="2h").enqueue("3h")

    for delay in ("4h", "1h", "2h"):
        note.using(delay=delay).enqueue(delay)
    note.enqueue("retried")
    kit.drain(skip="40m")
    assert seen == []
    kit.drain(skip="40m")
    assert seen == ["1h"]
    kit.drain()
    assert seen == ["1h", "retried", "2h", "3h", "4h"]


def test_rates_and_cooldowns_cost_no_time_or_attempt(kit, app, caplog):
    calls = []

    @app.task(rate="1/h", concurrency=1, breaker=Breaker(failures=2, cooldown="1d"))
    def call(n: int):
        calls.append(n)
        if len(calls) <= 3:
            raise ConnectionError

    for n in range(5):
        call.enqueue(n)
    kit.drain(skip="36h")
    assert len(calls) == 3  # Two to open it, and one probe.
    assert caplog.text.count("is open for") == 2
    kit.drain()
    assert sorted(calls[3:]) == [0, 1, 2, 3, 4]


def test_twice_repeats_each_message_in_key_order(kit, app):
    plain, deduplicated, at_most_once = [], [], []
    app.on(OrderCreated)(lambda order: plain.append((order.step, current().redelivered)))
    app.on(OrderCreated, group="once", once=True)(deduplicated.append)
    app.on(OrderCreated, group="fast", ack="before", ordered=False)(at_most_once.append)
    for step in range(2):
        app.publish(OrderCreated(7, step))
    kit.drain(twice=True)
    assert plain == [(0, False), (0, True), (1, False), (1, True)]
    assert len(deduplicated) == len(at_most_once) == len(kit.sent(OrderCreated)) == 2
    for step, twice, calls in ((2, True, 6), (3, False, 7)):
        app.publish(OrderCreated(7, step))
        kit.drain(twice=twice)
        assert len(plain) == calls


def test_a_drain_waits_for_a_chain_across_apps(kit, app):
    other, seen = App("other"), []

    @other.on(OrderCreated, ack="before", ordered=False)
    def answer(order):
        seen.append(order.step)
        if order.step % 2:
            other.publish(OrderCreated(7, order.step + 1))

    @app.on(OrderCreated, ack="before", ordered=False)
    async def ask(order):
        if order.step % 2 == 0 and order.step < 60:
            await app.apublish(OrderCreated(7, order.step + 1))

    app.publish(OrderCreated(7))
    kit.drain(app, other)
    assert sorted(seen) == list(range(61))


def test_endless_work_times_out_with_the_remedy(kit, app):
    calls = []

    @app.task
    def poll():
        calls.append(1)
        poll.using(delay="1m").enqueue()

    poll.enqueue()
    kit.drain(skip="150s")
    assert len(calls) == 3
    with pytest.raises(TimeoutError, match=r'shop\.poll still had work.*skip="1h"'):
        kit.drain(timeout=0.2)


def test_cron_sends_no_tick(kit, app):
    ticks = []
    tick = app.task("tick", cron="* * * * * *")(lambda: ticks.append(current().id))
    receipt = tick.using(delay="1d").enqueue()
    kit.drain()
    assert ticks == [receipt.id]


def test_async_handlers_and_lifespans_run_on_the_tests_loop(kit, app):
    seen = []

    @app.lifespan
    async def span():
        yield
        seen.append("ended")

    @app.task
    async def work():
        seen.append(asyncio.get_running_loop())

    async def test():
        async with app.batch():
            await work.using(delay="1h").aenqueue()
        with pytest.raises(ValueError, match=r"await kit\.adrain"):
            kit.drain()
        await kit.adrain()
        assert seen == [asyncio.get_running_loop(), "ended"]

    asyncio.run(test())


def test_sync_drains_share_a_loop_and_leave_no_thread(app):
    loops, before = [], set(threading.enumerate())
    plain = app.task("plain")(lambda: None)

    @app.task
    async def work():
        loops.append(asyncio.get_running_loop())
        await plain.aenqueue()

    with Kit() as kit:
        for _ in range(2):
            work.enqueue()
            kit.drain()
    assert loops == [loops[0]] * 2
    until(lambda: {t.name for t in set(threading.enumerate()) - before} <= {"postroad-io"})


def test_an_embedded_worker_runs_on_the_kit(app, tmp_path):
    url, seen = f"sqlite:///{tmp_path}/test.db", []
    work = app.task("work")(lambda n: seen.append(n))

    async def test(kit):
        async with app.running():
            with ledger.connect(url) as db, app.transaction(db):
                work.enqueue(1)
            await auntil(lambda: seen)
            work.using(delay="1h").enqueue(2)
            await kit.adrain()

    with Kit(store=url) as kit:
        asyncio.run(test(kit))
    assert seen == [1, 2]
    assert not (tmp_path / "app.db").exists()


@pytest.mark.on("sqlite", "postgres")
def test_transactions_are_real_and_each_kit_starts_empty(rig, app):
    ledger.create(rig.url)
    seen = []
    app.on(OrderCreated)(seen.append)

    @app.task(once="n")
    def book(n: int):
        with ledger.connect(rig.url) as db, app.transaction(db):
            ledger.add(db, n)
            app.publish(OrderCreated(n, current().attempt))
            if current().attempt == 1:
                raise KeyError("before the commit")
        raise KeyError("after it")

    for round in (1, 2):
        with Kit(store=rig.url) as kit:
            with suppress(KeyError), ledger.connect(rig.url) as db:
                with app.transaction(db):
                    book.enqueue(0)
                raise KeyError
            with ledger.connect(rig.url) as db, app.transaction(db):
                book.enqueue(7)
            book.using(id="later").enqueue(7)
            kit.drain()
            assert (kit.sent(book), kit.dead()) == ([{"n": 7}] * 2, [])
            with ledger.connect(rig.url) as db, app.transaction(db):
                book.enqueue(8)  # Left in the outbox, and not the next kit's.
        assert ledger.rows(rig.url) == [7] * round
        assert seen == [OrderCreated(7, 2)] * round


@pytest.mark.parametrize("count", [1, 2_001])
def test_no_send_overtakes_an_earlier_commit(app, tmp_path, count):
    url = f"sqlite:///{tmp_path}/test.db"
    with Kit(store=url) as kit:
        with ledger.connect(url) as db, app.transaction(db):
            for step in range(count):
                app.publish(OrderCreated(7, step))
        app.publish(OrderCreated(7, count))
        assert [order.step for order in kit.sent(OrderCreated)] == list(range(count + 1))
    with ledger.connect(url) as db:
        assert db.execute("SELECT * FROM postroad_outbox").fetchall() == []


def test_what_handlers_commit_side_by_side_is_sent_once(app, tmp_path):
    url = f"sqlite:///{tmp_path}/test.db"
    plain = app.task("plain")(lambda: None)

    @app.task
    def work(n: int):
        with ledger.connect(url) as db, app.transaction(db):
            app.publish(OrderCreated(n))
        plain.enqueue()

    async def look_meanwhile(kit):
        draining = asyncio.create_task(kit.adrain(timeout=TIMEOUT))
        while not draining.done():
            await asyncio.to_thread(kit.sent, OrderCreated)
        await draining

    with Kit(store=url) as kit:
        for n in range(40):
            work.enqueue(n)
        asyncio.run(look_meanwhile(kit))
        assert sorted(order.order_id for order in kit.sent(OrderCreated)) == list(range(40))


def test_a_plain_send_does_not_wait_for_its_senders_write_lock(app, tmp_path):
    url = f"sqlite:///{tmp_path}/test.db"
    ledger.create(url)
    with Kit(store=url) as kit, ledger.connect(url) as db:
        with app.transaction(db):
            app.publish(OrderCreated(1))
        db.commit()
        ledger.add(db, 1)
        app.publish(OrderCreated(2))
        assert kit.sent(OrderCreated) == [OrderCreated(1), OrderCreated(2)]


def test_mistakes_name_their_remedy(kit, app, tmp_path):
    with (
        ledger.connect(f"sqlite:///{tmp_path}/test.db") as db,
        pytest.raises(ValueError, match=r"Kit\(store=URL\)"),
        app.transaction(db),
    ):
        pass
    with pytest.raises(ValueError, match="cannot join") as refusal:
        Kit(store="redis://:hunter2@127.0.0.1:1").__enter__()
    assert "hunter2" not in str(refusal.value)
    with pytest.raises(ValueError, match="with Kit"):
        Kit().drain()
    with pytest.raises(ValueError, match="not a Postroad App"):
        kit.drain("shop:app")
    with pytest.raises(ValueError, match="Give a task, an event class"):
        kit.sent(OrderCreated(7))


def run_pytest(folder):
    # In the shared temporary folder it would spend minutes deleting what earlier suites left.
    options = "-q -W error -p no:hypothesispytest --basetemp temporary"
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *options.split()],
        cwd=folder,
        env={name: value for name, value in os.environ.items() if not name.startswith("PYTEST")},
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_plugin_loads_nothing_until_it_is_used(tmp_path):
    test = "def test(): assert [m for m in sys.modules if 'postroad' in m] == ['_postroad_pytest']"
    (tmp_path / "test_other.py").write_text(f"import sys\n{test}")
    assert "1 passed" in run_pytest(tmp_path)


README_WORKFLOW_TEST = """
from plans import pay_later

def test(postroad_kit, capsys):
    pay_later.enqueue(7, 1999)
    postroad_kit.drain()
    assert capsys.readouterr().out.splitlines() == ["charged 1999 for order 7", "order 7 is paid"]
"""


def test_the_manuals_examples_pass(tmp_path, blocks):
    (tmp_path / "shop.py").write_text(blocks("README.md")[0])
    (tmp_path / "plans.py").write_text(blocks("README.md")[1])
    (tmp_path / "test_plans.py").write_text(README_WORKFLOW_TEST)
    (tmp_path / "orders.py").write_text(blocks("docs/workflows.md")[0])
    (tmp_path / "pytest.ini").write_text("[pytest]\nusefixtures = postroad_kit")
    for number, block in enumerate(blocks("docs/testing.md")):
        (tmp_path / f"test_{number}.py").write_text(block)
    assert "4 passed" in run_pytest(tmp_path)
    assert not (tmp_path / "postroad.db").exists()


def test_a_skipped_backoff_wakes_the_worker():
    """If each retry waited for the worker's next poll, this would run into the drain's timeout."""
    app = App("skipping")

    @app.task(attempts=100)
    def fail() -> None:
        raise KeyError

    with Kit() as kit:
        fail.enqueue()
        kit.drain()
        assert kit.dead()[0].attempts == 100
