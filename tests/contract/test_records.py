"""The store's records, on each backend that can be a store."""

import asyncio
import json
import random
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest

from postroad.backends import create_broker
from postroad.backends.shared import watches
from postroad.client.sessions import session_for
from postroad.core.errors import QueueFull, Unavailable
from postroad.core.urls import BrokerURL
from postroad.ports.records import Record, RecordWrite
from postroad.runtime import io_thread
from tests.backends.postgres.test_postgres_failover import absent_standby
from tests.backends.test_transactions import LIBRARIES, begun
from tests.support.rigs.redis import Node
from tests.support.waiting import TIMEOUT, until

pytestmark = pytest.mark.on("sqlite", "postgres", "redis")

ODD_NAME = "ключ {x} '\"%?\\ \n😀"
ODD_VALUE = '{"b": 1.0,  "a": "é\\u0000\\"\\\\ % ? 😀", "b": 1e400}\n'.encode()


class Client:
    """Blocking calls to the records of a store, on connections of its own."""

    def __init__(self, url):
        self.broker = create_broker(BrokerURL(url))
        self.store = self.broker.store

    def write(self, *writes):
        return io_thread.run(self.store.records.write(writes))

    def read(self, *names):
        return io_thread.run(self.store.records.read(names)).records

    def now(self):
        return io_thread.run(self.store.records.read([])).now

    def due(self, app="shop", limit=100):
        return io_thread.run(self.store.records.due(app, limit))

    def names(self, queue="shop.work", after="", limit=100):
        return io_thread.run(self.store.records.names(queue, after, limit))

    @contextmanager
    def watching(self, name):
        async def call(function, *args):
            return function(*args)

        changed = threading.Event()
        end = io_thread.run(call(self.store.records.watch, name, changed.set))
        try:
            yield changed
        finally:
            io_thread.run(call(end))


@pytest.fixture
def connect(rig, monkeypatch):
    # Each round of listening starts with a call to every watch, which would hide a lost one.
    monkeypatch.setattr(watches, "_ROUND", 2 * TIMEOUT)
    clients = []

    def connect(url=rig.url):
        clients.append(Client(url))
        return clients[-1]

    yield connect
    for client in clients:
        io_thread.run(client.broker.close())


@pytest.fixture
def client(connect):
    return connect()


def record(version):
    return Record(version, b"[%d]" % version)


def put(name, expected, version, app="shop", queue="shop.work", **options):
    new = None if version is None else record(version)
    return RecordWrite(name, expected, new, app, queue, **options)


def test_only_writes_that_expect_the_current_version_are_made(client):
    assert client.write() == {}
    assert client.write(*(put(name, None, 0) for name in "abcde")) == {}
    conflicts = client.write(
        put("a", 0, 2),
        put("b", None, 2),
        put("c", 7, 2),
        put("d", 0, None),
        put("e", None, None),
        put("f", 0, 2),
        put("g", None, None),
        put("h", 0, None),
    )
    assert conflicts == {"b": record(0), "c": record(0), "e": record(0), "f": None, "h": None}
    assert client.read(*"gfedcba") == [None, None, record(0), None, record(0), record(0), record(2)]
    assert client.names() == [*"abce"]


def test_names_versions_and_values_come_back_exactly(client):
    large = json.dumps("é" * 1_200_000, ensure_ascii=False).encode()
    stored = {ODD_NAME: Record(2**52 - 1, ODD_VALUE)}
    stored |= {f"large {n}": Record(n, large + b" " * n) for n in range(3)}
    stored |= {f"small {n}": record(n) for n in range(1100)}
    writes = [RecordWrite(name, None, new, ODD_NAME, ODD_NAME) for name, new in stored.items()]
    assert client.write(*writes) == {}
    assert client.read(*stored) == list(stored.values())
    assert client.write(*writes) == stored
    assert client.names(ODD_NAME, "small 999") == [ODD_NAME]
    assert client.write(put(ODD_NAME, 2**52 - 2, 1)) == {ODD_NAME: stored[ODD_NAME]}
    assert client.write(put(ODD_NAME, 2**52 - 1, None, ODD_NAME, ODD_NAME)) == {}


def test_an_expired_record_is_absent_before_it_is_pruned(client):
    client.write(put("brief", None, 1, keep=0.2), put("long", None, 1, keep=600))
    client.write(put("revived", None, 1, keep=600))
    assert client.write(put("revived", 1, 2)) == {}
    until(lambda: client.read("brief") == [None])
    assert client.write(put("brief", 1, 2)) == {"brief": None}
    assert client.write(put("brief", None, 3, queue="shop.other")) == {}
    io_thread.run(client.store.prune())
    assert client.read("brief", "long", "revived") == [record(3), record(1), record(2)]
    assert (client.names(), client.names("shop.other")) == (["revived"], ["brief"])


def stored_rows(rig, backend):
    if backend == "redis":
        return rig.ask("KEYS", "postroad:{:store}:records*")
    return rig.query(f"SELECT name FROM postroad{'_' if backend == 'sqlite' else '.'}records")


def test_nothing_stays_of_expired_and_deleted_records(client, rig, backend):
    for batch in range(6):
        names = [f"{batch} {n}" for n in range(1000)]
        client.write(*(put(name, None, 1, due=5.0) for name in names))
        client.write(*(put(name, 1, 2, keep=0.01) for name in names))
    client.write(put("a", None, 1, due=5.0), put("b", None, 1, keep=600), put("c", None, 1))
    client.write(put("a", 1, None), put("b", 1, None), put("c", 1, 2, keep=0.01))
    until(lambda: client.read("c") == [None])
    assert stored_rows(rig, backend)
    io_thread.run(client.store.prune())
    assert not stored_rows(rig, backend)


def test_due_records_are_listed_by_app_and_earliest_first(client):
    assert (client.due().names, client.due().next_at) == ([], None)
    now = client.now()
    times = {"a": now - 1, "b": now - 3, "c": now - 2, "d": now + 900, "e": now + 600, "f": None}
    client.write(*(put(name, None, 1, due=due) for name, due in times.items()))
    client.write(put("other", None, 1, app="bank", due=now - 9))
    due = client.due(limit=2)
    assert (due.names, due.next_at) == (["b", "c"], pytest.approx(now + 600, abs=1e-5, rel=0))
    assert now <= due.now <= client.now()
    client.write(put("a", 1, 2), put("b", 1, 2, keep=600, due=now), put("c", 1, None))
    assert client.due().names == []
    client.write(put("d", 1, 2, due=client.now() + 0.2))
    assert until(lambda: client.due().names) == ["d"]


def test_names_are_paged_in_the_order_of_their_bytes(client):
    names = ["B", "a", "a b", "a-", "ab", "é", "\uffff", "😀"]
    client.write(*(put(name, None, 1) for name in reversed(names)))
    client.write(put("aa", None, 1, keep=600), put("ac", None, 1, queue="shop.other"))
    assert client.names() == names
    assert client.names(after="a", limit=3) == names[2:5]
    client.write(put("a", 1, 2, keep=600))
    assert client.names(limit=2) == ["B", "a b"]


def test_racing_writers_lose_no_update(connect):
    def count(seed):
        client, rng = connect(), random.Random(seed)
        for turn in range(10):
            names = [f"{turn // 2} {n}" for n in rng.sample(range(50), 50)]
            known = dict.fromkeys(names)
            while known:
                versions = {name: old and old.version for name, old in known.items()}
                known = client.write(*(put(name, v, (v or 0) + 1) for name, v in versions.items()))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(count, range(4)))
    names = [f"{turn} {n}" for turn in range(5) for n in range(50)]
    assert connect().read(*names) == [record(8)] * 250


def check_watching(watcher, writer):
    with watcher.watching(ODD_NAME) as changed, watcher.watching(ODD_NAME) as also_changed:
        assert changed.wait(TIMEOUT), "watching starts late, so its start gets a call"
        with watcher.watching(ODD_NAME) as ended:
            pass
        ended.clear()
        for version, client in enumerate([writer, watcher, writer]):
            changed.clear()
            also_changed.clear()
            client.write(put(ODD_NAME, version - 1 if version else None, version, notify=True))
            assert changed.wait(TIMEOUT)
            assert also_changed.wait(TIMEOUT)
        assert not ended.is_set()


def test_a_watch_hears_of_writes_until_it_ends(connect):
    check_watching(connect(), connect())


def test_a_watcher_that_reads_next_misses_nothing(connect):
    watcher, writer = connect(), connect()
    with ThreadPoolExecutor(1) as pool:
        for name in map(str, range(30)):
            pool.submit(writer.write, put(name, None, 1, notify=True))
            with watcher.watching(name) as changed:
                while watcher.read(name) == [None]:
                    assert changed.wait(TIMEOUT)
                    changed.clear()


async def write_in(db, client, *writes):
    session = session_for(db)
    await session.begin()
    assert await client.store.outbox.join(session)
    return await client.store.outbox.write_records(session, writes)


def check_transactions(library, client, url):
    odd = Record(2**52 - 1, ODD_VALUE)
    client.write(put("changed", None, 1), put("deleted", None, 1))
    writes = [put("changed", 1, 2, due=5.0), put("deleted", 1, None), put("absent", 1, 2)]
    writes.append(RecordWrite(ODD_NAME, None, odd, "shop", "shop.work", keep=600))

    async def use(fails):
        with suppress(KeyError):
            async with begun(library, url) as (db, _):
                assert await write_in(db, client, *writes) == {"absent": None}
                assert await write_in(db, client, put(ODD_NAME, None, 3)) == {ODD_NAME: odd}
                if fails:
                    raise KeyError

    asyncio.run(use(fails=True))
    assert client.read("changed", "deleted", ODD_NAME) == [record(1), record(1), None]
    asyncio.run(use(fails=False))
    assert client.read("changed", "deleted", ODD_NAME) == [record(2), None, odd]
    assert client.names() == client.due().names == ["changed"]


@pytest.mark.on("sqlite", "postgres")
@pytest.mark.parametrize("library", LIBRARIES)
def test_writes_commit_and_roll_back_with_a_users_transaction(client, rig, library):
    check_transactions(library, client, rig.url)


@pytest.mark.on("postgres")
@pytest.mark.parametrize("library", ["psycopg-async", "asyncpg"])
def test_so_they_do_on_the_async_postgres_drivers(client, rig, library):
    check_transactions(library, client, rig.url)


@pytest.mark.on("postgres", "redis")
def test_records_and_watches_outlive_a_killed_server(connect, rig):
    watcher, writer = connect(), connect()
    with watcher.watching("a") as changed:
        assert changed.wait(TIMEOUT)
        writer.write(put("a", None, 1, due=5.0))
        with rig.crashed():
            with pytest.raises(Unavailable):
                writer.write(put("a", 1, 2))
            changed.clear()
        assert changed.wait(TIMEOUT), "the outage may have hidden a change"
        assert writer.read("a") == [record(1)]
        assert writer.names() == writer.due().names == ["a"]
        changed.clear()
        writer.write(put("a", 1, 2, notify=True))
        assert changed.wait(TIMEOUT)


@pytest.mark.on("postgres", "redis")
def test_the_listening_connection_is_shared_and_then_closed(client, rig, backend, monkeypatch):
    def listeners():
        if backend == "redis":
            clients = rig.ask("CLIENT", "LIST", "TYPE", "pubsub")
            return re.findall(rf"^id=(\d+) .* db={rig.database} ", clients, re.MULTILINE)
        return rig.query("SELECT pid FROM pg_stat_activity WHERE query LIKE 'LISTEN postroad_r%'")

    monkeypatch.setattr(watches, "_ROUND", 1)
    client.write(put("a", None, 1, notify=True))
    assert not listeners()
    with client.watching("a"):
        first = until(listeners)
    with client.watching("b"):
        assert until(listeners) == first
    until(lambda: not listeners())
    with client.watching("c") as changed:
        assert changed.wait(TIMEOUT)


@pytest.mark.on("postgres")
def test_a_batch_does_not_wait_for_a_users_transaction(client, rig):
    client.write(put("changed", None, 1), put("deleted", None, 1), put("read", None, 1))
    held = [put("changed", 1, 2), put("deleted", 1, None), put("added", None, 2)]
    others = [put(str(n), None, 1) for n in range(200)]
    with rig.connect() as db:
        assert asyncio.run(write_in(db, client, *held, put("read", None, 2))) == {"read": record(1)}
        conflicts = client.write(*others[:100], *held, put("read", 1, 3), *others[100:])
        assert conflicts == {"changed": record(1), "deleted": record(1), "added": None}
    assert client.read("read", *(write.name for write in others)) == [record(3)] + [record(1)] * 200


@pytest.mark.on("postgres")
@pytest.mark.parametrize("expected", [None, 1])
@pytest.mark.parametrize("commits", [True, False])
def test_a_transaction_waits_for_another(client, rig, expected, commits):
    client.write(put("a", None, expected))
    with ThreadPoolExecutor(1) as pool, rig.connect() as second, rig.connect() as first:
        asyncio.run(write_in(first, client, put("a", expected, 2)))
        waiting = pool.submit(asyncio.run, write_in(second, client, put("a", expected, 3)))
        until(lambda: rig.query("SELECT 1 FROM pg_locks WHERE NOT granted"))
        first.commit() if commits else first.rollback()
        assert waiting.result() == ({"a": record(2)} if commits else {})
    assert client.read("a") == [record(2 if commits else 3)]


@pytest.mark.on("postgres")
def test_records_work_through_a_pooler_at_any_isolation_level(connect, rig):
    rig.query(f"ALTER DATABASE {rig.database} SET default_transaction_isolation = serializable")
    with rig.pooled() as url:
        check_watching(connect(url), connect(url))
        connect(url).write(put(ODD_NAME, 2, None))
        check_transactions("plain", connect(url), url)


@pytest.mark.on("postgres")
def test_neither_a_write_nor_its_repeat_is_confirmed_without_the_standby(client, rig):
    rig.query(f"ALTER DATABASE {rig.database} SET statement_timeout = '500ms'")
    client.read("a")
    with absent_standby(rig):
        for notify in (True, False):
            with pytest.raises(Unavailable, match="standby"):
                client.write(put("a", None, 1, notify=notify))
    assert client.write(put("a", None, 1)) == {"a": record(1)}


@pytest.mark.on("redis")
def test_a_write_and_its_repeat_wait_for_the_replicas(connect, rig):
    client = connect(f"{rig.url}?replicas=1")
    client.store.records._connection._timeout = 0.5
    for _ in range(2):
        before = rig.ask("INFO", "persistence")["rdb_changes_since_last_save"]
        with pytest.raises(Unavailable, match="replicas=1"):
            client.write(put("a", None, 1))
        assert rig.ask("INFO", "persistence")["rdb_changes_since_last_save"] > before


@pytest.mark.on("redis")
def test_a_full_redis_changes_records_and_adds_only_so_many(client, rig):
    client.write(put("a", None, 1), put("b", None, 1))
    large = Record(2, json.dumps("x" * 17 * 2**20).encode())
    with rig.refusing_writes():
        assert client.write(put("c", None, 1)) == {}
        assert client.write(RecordWrite("a", 1, large, "shop", "shop.work")) == {}
        with pytest.raises(QueueFull):
            client.write(put("d", None, 1))
        assert client.write(put("b", 1, 2, keep=600), put("c", 1, None)) == {}
        io_thread.run(client.store.prune())
        assert client.read(*"bcd") == [record(2), None, None]
        assert (client.names(), client.due().names) == (["a"], [])
    assert {rig.ask("TTL", key) for key in stored_rows(rig, "redis")} == {-1}


@pytest.mark.on("redis")
@pytest.mark.parametrize("channels", ["&postroad:*", "resetchannels"])
def test_the_documented_rights_suffice_and_channels_are_optional(connect, channels):
    with Node(f"user app on >pw ~postroad:* {channels} +@all -@dangerous +info") as node:
        url = node.url.replace("//", "//app:pw@")
        check_watching(connect(url), connect(url))
