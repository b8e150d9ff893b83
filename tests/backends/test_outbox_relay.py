"""The outbox relay, when the broker refuses some messages, and when two brokers share a store."""

import pytest

from postroad import App, QueueFull
from postroad.worker.fetcher import Fetcher
from postroad.worker.maintenance.outbox_relay import OutboxRelay
from tests.support import ledger
from tests.support.inline import ready, work_until
from tests.support.scenario import Changed, Removed
from tests.support.waiting import auntil, until


def outbox_size(store):
    with ledger.connect(store) as db:
        table = "postroad_outbox" if store.startswith("sqlite") else "postroad.outbox"
        return db.execute(f"SELECT count(*) FROM {table}").fetchone()[0]


@pytest.fixture
def store(tmp_path):
    ledger.create(url := f"sqlite:///{tmp_path}/store.db")
    return url


@pytest.mark.on("rabbitmq")
@pytest.mark.parametrize("database", ["store", "postgres_url"])
def test_rows_for_a_full_queue_hold_up_no_other_queue(rig, request, database, caplog):
    store = request.getfixturevalue(database)
    policy = {"pattern": r"^shop\.full$", "definition": {"max-length": 2}, "apply-to": "queues"}
    rig.node.api("PUT", f"policies/{rig.vhost}/bound", policy)
    sender, worker = (App("shop", broker=rig.url, store=store) for _ in range(2))
    full, other = (sender.task(name)(lambda n: None) for name in ("full", "other"))
    with pytest.raises(QueueFull):  # A quorum queue notices its limit late.
        until(lambda: not full.enqueue(-2))
    done = []
    worker.task("other")(lambda n: done.append(n))
    with ledger.connect(store) as db, sender.transaction(db):
        for n in range(1_100):
            full.enqueue(n)
        other.enqueue(-1)

    work_until(worker, lambda: done)
    assert outbox_size(store) > 1_000
    assert "A message for shop.full stays in the outbox" in caplog.text

    rig.node.api("DELETE", f"policies/{rig.vhost}/bound")
    work_until(worker, lambda: not outbox_size(store))
    until(lambda: ready(worker)["shop.full"] >= 1_100)


@pytest.mark.on("rabbitmq")
def test_no_event_overtakes_a_refused_one_with_its_key(rig, store):
    app, done = App("shop", broker=rig.url, store=store), []
    app.on(Changed, Removed, group="all")(lambda thing: done.append(thing.n))
    work_until(app, lambda: True)
    publisher = app._registry.connection().broker.backend._publisher
    limit, publisher._max_message_size = publisher._max_message_size, 500
    with ledger.connect(store) as db, app.transaction(db):
        app.publish(Changed(1, "a", ["too large" * 100]))
        app.publish(Removed(2, "a"))
        app.publish(Changed(3, "b"))
        app.publish(Changed(4, "b"))

    def lift_the_limit_once_the_other_key_is_done():
        if done[:2] == [3, 4]:
            publisher._max_message_size = limit
        return 2 in done

    work_until(app, lift_the_limit_once_the_other_key_is_done)
    assert list(dict.fromkeys(done)) == [3, 4, 1, 2]


@pytest.mark.on("rabbitmq")
def test_a_subscription_that_cannot_be_declared_holds_up_only_its_events(rig, store, caplog):
    with rig.plain_pika() as channel:
        channel.exchange_declare("thing.changed", "direct", durable=True)
    sender, worker = (App("shop", broker=rig.url, store=store) for _ in range(2))
    sender.on(Changed, group="all")(lambda thing: None)
    done = []
    task = worker.task("work")(lambda n: done.append(n))
    with ledger.connect(store) as db, sender.transaction(db):
        sender.publish(Changed(1, "a"))
        task.enqueue(2)
    work_until(worker, lambda: done and outbox_size(store) == 1)
    assert "A message for thing.changed stays in the outbox" in caplog.text


@pytest.mark.on("sqlite")
def test_an_unreadable_entry_holds_up_no_other(rig, store, caplog):
    sender, worker = (App("shop", broker=rig.url, store=store) for _ in range(2))
    task = sender.task("work")(lambda n: None)
    worker.task("idle")(lambda: None)
    with ledger.connect(store) as db, sender.transaction(db):
        db.execute("INSERT INTO postroad_outbox (backend, content) VALUES ('sqlite', x'7b')")
        task.enqueue(1)
    work_until(worker, lambda: outbox_size(store) == 1)
    assert ready(worker)["shop.work"] == 1
    assert "Entry 1 stays in the outbox" in caplog.text


def app_with_task(name, broker, store):
    app, done = App(name, broker=broker, store=store), []
    return app, app.task("work", key="key")(lambda n, key="k": done.append(n)), done


@pytest.mark.on("sqlite", "rabbitmq", "postgres")
@pytest.mark.parametrize("other_name", ["billing", "shop"])
def test_a_message_reaches_only_the_broker_that_it_was_sent_to(
    rig, backend, servers, store, tmp_path, other_name, caplog
):
    with servers(backend).rig(tmp_path) as second:
        url = f"sqlite:///{tmp_path}/second.db" if backend == "sqlite" else second.url
        shop, shop_task, shop_done = app_with_task("shop", rig.url, store)
        other, other_task, other_done = app_with_task(other_name, url, store)
        with ledger.connect(store) as db, shop.transaction(db):
            other_task.enqueue(1)
            shop_task.enqueue(2)

        work_until(shop, lambda: 2 in shop_done)
        assert (shop_done, list(ready(shop))) == ([2], ["shop.work"])
        assert f"A message of {other_name} waits in the outbox for a worker on" in caplog.text
        work_until(other, lambda: other_done)
        assert other_done == [1]


@pytest.mark.on("sqlite")
def test_a_burst_leaves_another_brokers_messages_and_doctor_reports_them(site, store, tmp_path):
    site.store = store
    site.deploy(groups={"a": {}})
    (tmp_path / "elsewhere").mkdir()
    billing, task, _ = app_with_task("billing", f"sqlite:///{tmp_path}/elsewhere/broker.db", store)
    work_until(billing, lambda: relay_marks(store))
    with ledger.connect(store) as db, billing.transaction(db):
        for n in range(1_200):
            task.enqueue(n)
        billing.publish(Changed(-1))  # Both brokers know this event, but billing uses the other.
        site.work.enqueue(1)
    site.burst()
    assert (site.done(), outbox_size(store)) == ([1], 1_201)
    assert "outbox-backlog" in site.cli("doctor", "--json", "--window=0.1s").stdout


def relay_marks(store):
    with ledger.connect(store) as db:
        tables = db.execute("SELECT 1 FROM sqlite_master WHERE name = 'postroad_marks'").fetchall()
        return tables and db.execute("SELECT 1 FROM postroad_marks WHERE kind = 'relay'").fetchall()


@pytest.mark.on("rabbitmq")
def test_one_broker_may_be_spelled_in_several_ways(rig, store):
    worker, task, done = app_with_task("shop", rig.url, store)
    worker.on(Changed, group="all")(lambda thing: done.append(thing.n))
    # Senders in a transaction never connect to the broker, so this login need not exist.
    spelling = rig.proxied_url.replace("@", "-rotated@")
    web, web_task, _ = app_with_task("shop", spelling, store)
    front = App("front", broker=spelling, store=store)
    with ledger.connect(store) as db, web.transaction(db):
        for n in range(10):
            (web_task if n % 2 else task).enqueue(n)
        front.publish(Changed(-1))
        assert not db.execute(
            "SELECT 1 FROM postroad_outbox WHERE instr(content, 'rotated')"
        ).fetchall()
    work_until(worker, lambda: len(done) == 11)
    assert [n for n in done if n >= 0] == list(range(10))


def test_a_new_worker_declares_its_subscription_before_it_relays(store, tmp_path, monkeypatch):
    broker = f"sqlite:///{tmp_path}/broker.db"
    worker, _, done = app_with_task("shop", broker, store)
    worker.on(Changed, group="all")(lambda thing: done.append(thing.n))
    front = App("front", broker=broker, store=store)
    with ledger.connect(store) as db, front.transaction(db):
        front.publish(Changed(7))
    steps, step, connect = [], OutboxRelay.step, Fetcher.connect

    async def counted_step(relay):
        steps.append(wait := await step(relay))
        return wait

    async def late_connect(fetcher):
        await auntil(lambda: len(steps) >= 2)
        assert outbox_size(store) == 1
        await connect(fetcher)

    monkeypatch.setattr(OutboxRelay, "step", counted_step)
    monkeypatch.setattr(Fetcher, "connect", late_connect)
    work_until(worker, lambda: done == [7])


@pytest.mark.on("postgres")
def test_a_broker_that_is_down_does_not_keep_the_lock_from_another(site, rig, store):
    site.store = store
    site.deploy(url=rig.proxied_url)
    cut_off = site.worker()
    rig.proxy.close()
    with ledger.connect(store) as db, site.app.transaction(db):
        site.work.enqueue(0)
    until(lambda: "Relaying the outbox to" in cut_off.log)
    mail, task, done = app_with_task("mail", rig.url, store)
    with ledger.connect(store) as db, mail.transaction(db):
        task.enqueue(1)
    work_until(mail, lambda: done)
    site.worker(url=rig.url)  # The broker has a new address, and the old one is gone for good.
    site.wait_done([0])


@pytest.mark.on("redis")
def test_an_event_without_a_subscriber_does_not_block_its_key_for_ever(rig, store, monkeypatch):
    monkeypatch.setattr("postroad.worker.maintenance.outbox_ownership.UNCLAIMED_AFTER", 0.5)
    worker, done = App("shop", broker=rig.url, store=store), []
    worker.on(Changed)(lambda thing: done.append(thing.n))
    work_until(worker, lambda: True)
    front = App("front", broker=rig.proxied_url, store=store)
    with ledger.connect(store) as db, front.transaction(db):
        front.publish(Removed(1, "a"))
        front.publish(Changed(2, "a"))
    work_until(worker, lambda: done)
    assert (done, outbox_size(store)) == ([2], 0)
