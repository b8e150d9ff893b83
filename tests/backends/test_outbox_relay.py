"""The outbox relay, when the broker refuses some of what was committed."""

import pytest

from postroad import App
from tests.support import ledger
from tests.support.inline import ready, work_until
from tests.support.scenario import Changed, Removed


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
    done = []
    worker.task("other")(lambda n: done.append(n))
    with ledger.connect(store) as db, sender.transaction(db):
        for n in range(2_500):
            full.enqueue(n)
        other.enqueue(-1)

    work_until(worker, lambda: done)
    assert outbox_size(store) > 1_000
    assert "A message for shop.full stays in the outbox" in caplog.text

    rig.node.api("DELETE", f"policies/{rig.vhost}/bound")
    work_until(worker, lambda: not outbox_size(store))
    worker.task("full", concurrency=50)(lambda n: done.append(n))
    work_until(worker, lambda: len(set(done)) == 2_501)


@pytest.mark.on("rabbitmq")
def test_no_event_overtakes_a_refused_one_with_its_key(rig, store):
    app, done = App("shop", broker=rig.url, store=store), []
    app.on(Changed, Removed, group="all")(lambda thing: done.append(thing.n))
    work_until(app, lambda: True)
    publisher = app._registry.connection().broker._publisher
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
