"""Late commits, rival claimers, lost answers and bad statistics, at the ports."""

import random
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psycopg
import pytest

from postroad.backends import create_broker
from postroad.backends.postgres import consumer, cursor, parking, schema
from postroad.backends.postgres.batch import to_batch
from postroad.backends.postgres.connection import DEFAULT_TIMEOUT
from postroad.core.envelope import Envelope, Outgoing
from postroad.core.errors import Unavailable
from postroad.core.outcomes import Ack, Release, RetryLater
from postroad.core.specs import EventSpec, QueueSpec
from postroad.core.urls import BrokerURL
from postroad.ports.broker import ConsumerSpec, Credit
from postroad.runtime import io_thread
from tests.support.waiting import until

pytestmark = pytest.mark.on("postgres")

PLAIN = QueueSpec("a.plain")
KEYED = QueueSpec("a.keyed", ordered=True)
EVENT = EventSpec("thing.changed", "thing", key="key")

every_isolation = pytest.mark.parametrize("isolation", psycopg.IsolationLevel.__members__)


def message(destination, name, key=None, body=b"{}"):
    envelope = Envelope(str(name), destination.name, key, "tid", None, time.time(), body)
    return Outgoing(destination, envelope)


def ids(deliveries):
    return [delivery.envelope.id for delivery in deliveries]


def store(db, *messages):
    db.execute("SELECT postroad.store(%s)", [to_batch(messages)])


class Client:
    """A broker with connections of its own, driven from the test's thread."""

    def __init__(self, url, queues, lease):
        self.broker = create_broker(BrokerURL(url))
        self.queues = queues
        io_thread.run(self.broker.declare(queues))
        self.consumer = self.broker.consumer([ConsumerSpec(q, lease, False) for q in queues], self)
        self.losses, self.wakes = [], 0

    def wake(self):
        self.wakes += 1

    def lost(self, deliveries):
        self.losses += deliveries

    def send(self, *messages):
        io_thread.run(self.broker.send(messages))

    def start_fetch(self, outcomes=(), limit=10):
        credits = [Credit(queue.name, limit, 2**30, limit) for queue in self.queues if limit]
        return self.consumer.settle_and_fetch(outcomes, credits)

    def settle_and_fetch(self, outcomes=(), limit=10):
        return io_thread.run(self.start_fetch(outcomes, limit))

    def drain(self, held=()):
        seen = []
        while held or not io_thread.run(self.consumer.is_drained(0)):
            held = self.settle_and_fetch([Ack(delivery) for delivery in held])
            seen += ids(held)
        return seen

    def close(self):
        io_thread.run(self.consumer.close())
        io_thread.run(self.broker.close())


@pytest.fixture
def client(rig):
    clients = []

    def connect(*queues, url=rig.url, lease=3_600):
        clients.append(Client(url, queues, lease))
        return clients[-1]

    yield connect
    for each in clients:
        each.close()


def transaction(rig, isolation="READ_COMMITTED"):
    db = rig.connect()
    db.isolation_level = psycopg.IsolationLevel[isolation]
    db.execute("SELECT 1")  # Takes the snapshot.
    return db


def test_a_lower_id_that_commits_late_waits_for_its_running_key(rig, client):
    one, other = client(KEYED), client(KEYED)
    with transaction(rig) as db:
        store(db, message(KEYED, "late", "k"))
        one.send(message(KEYED, "running", "k"), message(KEYED, "last", "k"))
        held = one.settle_and_fetch()
    assert (ids(held), other.settle_and_fetch()) == (["running"], [])
    assert one.drain(held) == ["late", "last"]


@pytest.mark.parametrize("cause", ["late commit", "release", "lapsed lease"])
def test_a_message_behind_the_cursor_waits_only_until_that_expires(rig, client, monkeypatch, cause):
    monkeypatch.setattr(cursor, "_LIFETIME", 3_600)
    monkeypatch.setattr(consumer, "_RECLAIM_GRACE", 0)
    worker = client(PLAIN)
    with transaction(rig) as db:
        if cause == "late commit":
            store(db, message(PLAIN, "behind"))
        else:
            worker.send(message(PLAIN, "behind"))
            held = worker.settle_and_fetch()
        worker.send(*(message(PLAIN, n) for n in range(500)))
        seen = ids(worker.settle_and_fetch(limit=100))
    if cause == "release":
        worker.settle_and_fetch([Release(held[0])], limit=0)
    elif cause == "lapsed lease":
        rig.query("UPDATE postroad.messages SET due = postroad.now() WHERE id = 'behind'")
    seen += ids(worker.settle_and_fetch(limit=100) + worker.settle_and_fetch(limit=100))
    assert sorted(map(int, seen)) == list(range(300))
    an_hour_on = SimpleNamespace(monotonic=lambda: time.monotonic() + 3_600)
    monkeypatch.setattr(consumer, "time", an_hour_on)
    assert set(ids(worker.settle_and_fetch(limit=2))) == {"behind", "300"}


def test_a_cursor_is_dropped_at_the_end_of_the_queue(rig, client, monkeypatch):
    monkeypatch.setattr(cursor, "_LIFETIME", 3_600)
    worker = client(PLAIN)
    with transaction(rig) as db:
        store(db, message(PLAIN, "late"))
        worker.send(*(message(PLAIN, n) for n in range(150)))
        assert len(worker.settle_and_fetch(limit=100)) == 100
    assert len(worker.settle_and_fetch(limit=100)) == 50
    assert ids(worker.settle_and_fetch(limit=100)) == ["late"]


def test_a_key_that_is_sent_during_a_cursor_keeps_its_order(client, monkeypatch):
    monkeypatch.setattr(cursor, "_LIFETIME", 3_600)
    worker = client(PLAIN)
    worker.send(*(message(PLAIN, n) for n in range(100)))
    assert len(worker.settle_and_fetch(limit=100)) == 100
    newer = QueueSpec(PLAIN.name, ordered=True)
    worker.send(message(newer, "first", "k"), message(newer, "second", "k"))
    assert ids(worker.settle_and_fetch(limit=100)) == ["first"]


@every_isolation
def test_open_transactions_neither_block_nor_fail_each_other(rig, client, isolation):
    worker = client(PLAIN)
    with transaction(rig, isolation) as first, transaction(rig, isolation) as second:
        for db, name in ((first, "first"), (second, "second"), (first, "third")):
            store(db, message(KEYED, name, "k"), message(EVENT, name, "k"), message(PLAIN, name))
            worker.send(message(KEYED, "own", "k"), message(EVENT, "own"), message(PLAIN, "own"))
            io_thread.run(worker.broker.prune())
            assert worker.drain() == ["own"]
        second.rollback()
    assert worker.drain() == ["first", "third"]
    assert client(KEYED).drain() == ["first", "own", "own", "third", "own"]


@every_isolation
@pytest.mark.parametrize("start", [None, 0])
def test_a_new_subscription_gets_events_that_commit_after_it(rig, client, isolation, start):
    queue = QueueSpec("a.late", (EVENT,), ordered=True, start=start)
    publisher = client(PLAIN)
    publisher.send(message(EVENT, "history", "k"))
    with transaction(rig, isolation) as db:
        store(db, message(EVENT, "before", "k"))
        publisher.send(message(EVENT, "overtaking", "other"))
        subscriber = client(queue)
        store(db, message(EVENT, "after", "k"))
        assert subscriber.drain() == ([] if start is None else ["history", "overtaking"])
    publisher.send(message(EVENT, "live", "k"))
    assert subscriber.drain() == ["before", "after", "live"]

    async def logged():
        pages = publisher.broker.inspector.read_log(queue, 0, float("inf"))
        return [envelope.id async for page in pages for envelope in page]

    assert io_thread.run(logged()) == ["history", "before", "overtaking", "after", "live"]


def test_a_copy_of_history_that_was_cut_short_is_finished_before_live_events(rig, client):
    queue = QueueSpec("a.late", (EVENT,), ordered=True, start=0)
    publisher = client(PLAIN)
    publisher.send(*(message(EVENT, n, f"k{n % 500}") for n in range(2_500)))
    rig.query("ALTER TABLE postroad.messages ADD CONSTRAINT cut CHECK (id <> '2400')")
    with pytest.raises(Unavailable):
        io_thread.run(publisher.broker.declare([queue]))
    rig.query("ALTER TABLE postroad.messages DROP CONSTRAINT cut")
    publisher.send(message(EVENT, 2_900, "k400"))
    seen = list(map(int, client(queue).drain()))
    assert sorted(seen) == [*range(2_500), 2_900]
    assert [n for n in seen if n % 500 == 400] == [400, 900, 1_400, 1_900, 2_400, 2_900]


def test_an_event_that_is_both_history_and_live_does_not_block_its_key(rig, client):
    queue = QueueSpec("a.late", (EVENT,), ordered=True, start=0)
    publisher = client(PLAIN)
    publisher.send(message(EVENT, "first", "k"))
    rig.query("ALTER TABLE postroad.messages ADD CONSTRAINT cut CHECK (id <> 'first')")
    with transaction(rig) as db:  # It commits after the subscription is made, but before the copy.
        store(db, message(EVENT, "twice", "k"))
        publisher.send(message(EVENT, "last", "k"))
        with pytest.raises(Unavailable):
            io_thread.run(publisher.broker.declare([queue]))
    rig.query("ALTER TABLE postroad.messages DROP CONSTRAINT cut")
    assert client(queue).drain() == ["first", "twice", "twice", "last"]


def test_an_upgrade_frees_a_key_that_two_copies_of_an_event_had_blocked(rig, client, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(schema, "STEPS", schema.STEPS[:6])
        rig.query(schema.migration_script())
    with transaction(rig) as db:
        store(db, *(message(KEYED, name, "k") for name in ("twice", "twice", "last")))
        db.execute("UPDATE postroad.messages SET log_seq = 0 WHERE id = 'twice'")
        db.execute("UPDATE postroad.messages SET state = 'parked'")
    assert client(KEYED).drain() == ["twice", "twice", "last"]


@pytest.mark.parametrize("purging", [False, True])
@pytest.mark.parametrize("plenty", [1, 250], ids=["pausing", "parking"])
def test_rivals_never_share_a_key_or_strand_a_message(rig, client, purging, plenty, monkeypatch):
    monkeypatch.setattr(parking, "_PLENTY", plenty)
    running, handled, sent = {}, defaultdict(list), threading.Event()

    def send(sender):
        with rig.connect() as db:
            for n in range(200):
                store(db, message(KEYED, f"{sender}:{n}", f"k{n % 3}"))
                time.sleep(random.random() / 500)  # So that commits come out of order.
                db.commit()

    def work(worker):
        outcomes = []
        while outcomes or not (sent.is_set() and io_thread.run(worker.consumer.is_drained(0))):
            held, outcomes = worker.settle_and_fetch(outcomes, random.randint(1, 3)), []
            for delivery in held:
                assert running.setdefault(delivery.envelope.key, delivery) is delivery
            time.sleep(0.001)
            for delivery in held:
                outcomes += random.choices(
                    [Ack(delivery), RetryLater(delivery, 0), Release(delivery)], [8, 1, 1]
                )
                if isinstance(outcomes[-1], Ack):
                    sender, n = delivery.envelope.id.split(":")
                    handled[sender, delivery.envelope.key].append(int(n))
                del running[delivery.envelope.key]

    async def purge():
        return sum([count async for count in workers[0].broker.inspector.purge(KEYED)])

    workers, purged = [client(KEYED) for _ in range(4)], 0
    with ThreadPoolExecutor(7) as pool:
        working = [pool.submit(work, worker) for worker in workers]
        sending = [pool.submit(send, sender) for sender in "abc"]
        try:
            while not all(each.done() for each in sending):
                purged += io_thread.run(purge()) if purging else 0
                time.sleep(0.05)
        finally:
            sent.set()
        for each in sending + working:
            each.result()
    assert sum(map(len, handled.values())) + purged == 600
    assert all(numbers == sorted(set(numbers)) for numbers in handled.values())


def test_keyed_messages_keep_their_order_when_the_queue_no_longer_has_a_key(client):
    worker = client(QueueSpec(KEYED.name))
    worker.send(*(message(KEYED, n, "k") for n in range(3)))
    held = worker.settle_and_fetch()
    assert (ids(held), worker.drain(held)) == (["0"], ["1", "2"])


def test_a_claim_whose_answer_was_lost_is_given_back_at_no_cost(rig, client):
    worker = client(PLAIN, url=rig.proxied_url)
    worker.settle_and_fetch()
    client(PLAIN).send(message(PLAIN, 1))
    with rig.connect() as db:
        db.execute("LOCK postroad.messages IN SHARE MODE")
        fetching = io_thread.submit(worker.start_fetch())
        until(lambda: rig.query("SELECT 1 FROM pg_locks WHERE NOT granted"))
        rig.proxy.cut()
        assert isinstance(fetching.exception(), Unavailable)
    until(lambda: rig.query("SELECT 1 FROM postroad.messages WHERE state = 'leased'"))
    (delivery,) = worker.settle_and_fetch()
    assert (delivery.crashes, delivery.redelivered) == (0, False)


def test_a_client_that_does_not_read_its_answer_holds_no_lock(rig, client):
    other = client(KEYED)
    other.send(message(KEYED, "large", "a", bytes(15 * 2**20)), message(KEYED, "small", "b"))
    request = """{"lease": 1, "sources":
        [{"queue": "a.keyed", "lease": 3600, "count": 1, "bytes": 1, "outcomes": []}]}"""
    frozen = rig.connect(autocommit=True)
    frozen.pgconn.send_query(f"CALL postroad.run('exchange', '{request}', NULL, NULL)".encode())
    until(lambda: rig.query("SELECT 1 FROM pg_stat_activity WHERE wait_event = 'ClientWrite'"))
    assert ids(other.settle_and_fetch()) == ["small"]
    frozen.close()


@pytest.mark.parametrize("outage", ["restart", "cut"])
def test_a_holder_may_renew_a_lease_that_ended_during_an_outage(rig, client, outage, monkeypatch):
    holder = client(PLAIN, lease=0.1)
    holder.consumer._connection._base_timeout = DEFAULT_TIMEOUT  # The short lease made it 1 s.
    rival = client(PLAIN, url=rig.proxied_url)
    rival.settle_and_fetch()
    holder.send(message(PLAIN, 1))
    held = holder.settle_and_fetch()
    until(lambda: rig.query("SELECT 1 FROM postroad.messages WHERE due < postroad.now()"))
    if outage == "restart":
        with rig.crashed():
            pass
        rival = client(PLAIN)
        # It counts from the server's start, and recovery may take any time on a busy machine.
        monkeypatch.setattr("postroad.backends.postgres.consumer._RECLAIM_GRACE", 600)
    else:
        rig.proxy.cut()
    assert until(lambda: attempt(rival.settle_and_fetch)) == [[]]
    io_thread.run(holder.consumer.extend(held))
    assert holder.losses == []
    monkeypatch.undo()
    assert until(rival.settle_and_fetch)[0].crashes == 1
    io_thread.run(holder.consumer.extend(held))
    assert holder.losses == held


def attempt(call):
    try:
        return [call()]
    except Unavailable:
        return None


def test_a_send_that_is_held_up_does_not_hold_up_renewal(rig, client):
    worker = client(PLAIN)
    worker.send(message(PLAIN, 1))
    held = worker.settle_and_fetch()
    with rig.connect() as db:
        db.execute("LOCK postroad.log")
        sending = io_thread.submit(worker.broker.send([message(EVENT, 2)]))
        until(lambda: rig.query("SELECT 1 FROM pg_locks WHERE NOT granted"))
        io_thread.run(worker.consumer.extend(held))
        assert not sending.done()
    assert sending.result() == {}


def test_a_notification_wakes_a_consumer_that_is_not_polling(rig, client):
    worker = client(PLAIN)
    worker.settle_and_fetch()
    until(lambda: worker.wakes)  # The poll timer fires once, and only a fetch sets it again.
    until(lambda: worker.send(message(PLAIN, 1)) or worker.wakes > 1)


def counters(rig, sql):
    """A session publishes its statistics as it ends."""
    others = "FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
    until(lambda: not rig.query(f"SELECT pg_terminate_backend(pid) {others}"))
    return rig.query(f"SELECT {sql} WHERE relname = 'messages'")[0][0]


def test_an_idle_fetch_from_200_queues_is_one_call_that_writes_nothing(rig, client):
    worker = client(*(QueueSpec(f"a.q{n}", ordered=bool(n % 2)) for n in range(200)))
    rig.query(f"ALTER DATABASE {rig.database} SET track_functions = pl")
    for _ in range(10):
        worker.settle_and_fetch()
    assert counters(rig, "n_tup_upd FROM pg_stat_user_tables") == 0
    calls = dict(rig.query("SELECT funcname, calls FROM pg_stat_user_functions"))
    assert (calls["exchange"], calls.get("pick")) == (10, None)


@pytest.mark.parametrize("queue", [PLAIN, KEYED], ids=["plain", "keyed"])
def test_a_claim_reads_no_backlog_though_it_was_planned_on_an_empty_table(rig, client, queue):
    worker = client(queue)
    rig.query("ALTER TABLE postroad.messages SET (autovacuum_enabled = false)")
    rig.query("VACUUM ANALYZE postroad.messages")
    worker.send(*(message(queue, n, "k") for n in range(8)))
    worker.drain()
    rig.query(
        """
        INSERT INTO postroad.messages (queue, state, lane, due, id, name, tid, published_at, body)
        SELECT %s, state::postroad.state, CASE WHEN %s THEN lane END, postroad.now() + delay,
               n, '', '', 0, ''
        FROM generate_series(1, 30000) n,
             LATERAL (VALUES ('ready', 'w' || n, 0), ('ready', 'd' || n, 3600),
                             ('parked', 'stuck', -60)) AS kinds (state, lane, delay)
        """,
        queue.name,
        queue.ordered,
    )
    held = worker.settle_and_fetch()
    io_thread.run(worker.consumer.extend(held))
    assert len(worker.settle_and_fetch([RetryLater(held[0], 9), *map(Ack, held[1:])])) == 10
    by_index = "SELECT sum(idx_tup_read) FROM pg_stat_user_indexes WHERE relid = t.relid"
    read = f"seq_tup_read + ({by_index}) FROM pg_stat_user_tables t"
    assert counters(rig, read) < 2_000


@pytest.fixture
def busy_worker(client, monkeypatch):
    """A worker that has paused parking for good, and the first of four messages of 300 keys."""
    monkeypatch.setattr(parking, "_PAUSE", 3_600)
    worker = client(KEYED)
    worker.send(*(message(KEYED, n, f"k{n % 300}") for n in range(1_200)))
    return worker, worker.settle_and_fetch(limit=300)


def test_a_busy_worker_keeps_key_order_with_one_update_for_each_message(rig, busy_worker):
    worker, held = busy_worker
    for first in range(0, 1_200, 300):
        assert sorted(map(int, ids(held))) == list(range(first, first + 300))
        assert worker.settle_and_fetch(limit=1_000) == []
        held = worker.settle_and_fetch(list(map(Ack, held)), limit=1_000)
    assert counters(rig, "n_tup_upd FROM pg_stat_user_tables") == 1_200


def test_a_busy_worker_gets_the_messages_that_another_has_parked(client, busy_worker):
    worker, held = busy_worker
    assert client(KEYED).settle_and_fetch(limit=1_000) == []
    assert sorted(map(int, worker.drain(held))) == list(range(300, 1_200))


def test_a_busy_worker_keeps_to_its_byte_budget(busy_worker):
    worker, held = busy_worker
    fetching = worker.consumer.settle_and_fetch(list(map(Ack, held)), [Credit(KEYED.name, 9, 5, 9)])
    assert ids(io_thread.run(fetching)) == ["300", "301", "302"]


def test_a_worker_whose_keys_all_fail_reaches_the_key_behind_them(busy_worker):
    worker, held = busy_worker
    worker.send(message(KEYED, "behind", "other"))
    worker.settle_and_fetch([RetryLater(delivery, 3_600) for delivery in held])
    assert ids(until(worker.settle_and_fetch)) == ["behind"]


def test_a_worker_whose_calls_are_slow_reaches_the_key_behind_them(client):
    worker = client(KEYED)
    worker.send(*(message(KEYED, n, f"k{n % 300}") for n in range(1_200)))
    worker.send(message(KEYED, "behind", "other"))
    assert len(worker.settle_and_fetch(limit=300)) == 300
    assert ids(until(worker.settle_and_fetch)) == ["behind"]


def test_a_claim_that_parks_nothing_waits_for_an_unfinished_fan_out(rig, client):
    """The publisher may commit after `exchange` has finished the fan-outs that it could see."""
    queue, publisher = QueueSpec("a.late", (EVENT,), ordered=True), client(PLAIN)
    pick = "SELECT cardinality(postroad.pick_without_parking('a.late', 10, 1000))"
    with transaction(rig) as db:
        store(db, message(EVENT, "before", "k"))
        client(queue)
        publisher.send(message(EVENT, "after", "k"))
        assert rig.query(pick) == [(1,)]
    assert rig.query(pick) == [(0,)]


def test_claims_are_cheap_again_once_a_long_transaction_lets_vacuum_run(rig, client):
    def pages_per_fetch():
        pages = "heap_blks_hit + idx_blks_hit FROM pg_statio_user_tables"
        before = counters(rig, pages)
        until(lambda: attempt(worker.settle_and_fetch))
        return counters(rig, pages) - before

    worker = client(PLAIN)
    rig.query("ALTER TABLE postroad.messages SET (autovacuum_enabled = false)")
    with transaction(rig, "REPEATABLE_READ"):
        held = []
        for _ in range(20):
            worker.send(*(message(PLAIN, n) for n in range(1_000)))
            held = worker.settle_and_fetch(list(map(Ack, held)), limit=1_000)
            assert len(held) == 1_000
        worker.drain(held)
        rig.query("VACUUM postroad.messages")
    bloated = pages_per_fetch()
    rig.query("VACUUM postroad.messages")
    assert pages_per_fetch() < bloated / 10
    assert rig.query("SELECT pg_relation_size('postroad.messages')") == [(0,)]
