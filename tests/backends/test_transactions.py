"""`app.transaction(db)` with each database library, on the broker itself and through the outbox."""

import asyncio
import json
import sqlite3
from contextlib import asynccontextmanager, closing, suppress

import asyncpg
import psycopg
import pytest
import sqlalchemy as sa
from sqlalchemy import orm
from sqlalchemy.ext import asyncio as sa_async

from postroad import App
from tests.support import ledger
from tests.support.inline import ready, work_until

pytestmark = pytest.mark.on("sqlite", "postgres")

ASYNC_DRIVERS = {"sqlite": "sqlite+aiosqlite", "postgresql": "postgresql+asyncpg"}


def engine_url(url, is_async=False):
    scheme, rest = url.split(":", 1)
    sync_driver = scheme.replace("postgresql", "postgresql+psycopg")
    return f"{ASYNC_DRIVERS[scheme] if is_async else sync_driver}:{rest}"


@asynccontextmanager
async def begun(library, url):
    """A connection in the transaction that its users would open, and a way to run SQL on it."""

    async def run_blocking(sql):
        db.execute(sa.text(sql) if "sqlalchemy" in library else sql)

    match library:
        case "plain":
            with ledger.connect(url) as db:
                db.row_factory = sqlite3.Row if url.startswith("sqlite") else psycopg.rows.dict_row
                yield db, run_blocking
        case "psycopg-async":
            async with (
                await psycopg.AsyncConnection.connect(url, autocommit=True) as db,
                db.transaction(),
            ):
                yield db, db.execute
        case "asyncpg":
            async with (
                asyncpg.create_pool(url, min_size=1) as pool,
                pool.acquire() as db,
                db.transaction(),
            ):
                yield db, db.execute
        case "sqlalchemy-connection" | "sqlalchemy-session":
            engine = sa.create_engine(engine_url(url), poolclass=sa.NullPool)
            with (orm.sessionmaker(engine) if "session" in library else engine).begin() as db:
                yield db, run_blocking
        case _:
            engine = sa_async.create_async_engine(engine_url(url, True), poolclass=sa.NullPool)
            maker = sa_async.async_sessionmaker(engine) if "session" in library else engine
            async with maker.begin() as db:
                yield db, lambda sql: db.execute(sa.text(sql))


LIBRARIES = ["plain", "sqlalchemy-connection", "sqlalchemy-session"]
LIBRARIES += ["sqlalchemy-async-connection", "sqlalchemy-async-session"]


@pytest.fixture(params=["direct", "outbox"])
def shop(request, rig, tmp_path):
    broker = rig.url if request.param == "direct" else f"sqlite:///{tmp_path}/elsewhere.db"
    ledger.create(rig.url)
    return App("shop", broker=broker, store=rig.url)


def check_library(library, shop, url):
    handled = []
    task = shop.task("work")(lambda n: handled.append(n))

    async def block(db, run, n, fails=False):
        async with shop.transaction(db):
            await run(f"INSERT INTO ledger VALUES ({n})")
            await asyncio.gather(task.aenqueue(n), task.aenqueue(f"100% ? {n}"))
            if fails:
                raise KeyError

    async def use():
        with suppress(KeyError):
            async with begun(library, url) as (db, run):
                await block(db, run, 1)
                raise KeyError
        async with begun(library, url) as (db, run):
            await block(db, run, 2)
            with suppress(KeyError):
                await block(db, run, 3, fails=True)
            await block(db, run, 4)

    asyncio.run(use())
    work_until(shop, lambda: len(handled) >= 4 and ready(shop) == {"shop.work": 0})
    assert sorted(map(str, handled)) == ["100% ? 2", "100% ? 4", "2", "4"]
    assert ledger.rows(url) == [2, 4]


@pytest.mark.parametrize("library", LIBRARIES)
def test_sends_commit_and_roll_back_with_the_users_writes(shop, rig, library):
    check_library(library, shop, rig.url)


@pytest.mark.on("postgres")
@pytest.mark.parametrize("library", ["psycopg-async", "asyncpg"])
def test_so_they_do_on_the_async_postgres_drivers(shop, rig, library):
    check_library(library, shop, rig.url)


def test_so_they_do_in_django(site, rig):
    url = sa.make_url(rig.url)
    settings = {"ENGINE": "django.db.backends.sqlite3", "NAME": url.database}
    if url.host:
        settings |= {"ENGINE": "django.db.backends.postgresql", "HOST": url.host, "PORT": url.port}
        settings |= {"USER": url.username, "PASSWORD": url.password or ""}
    ledger.create(rig.url)
    script = site.script(f"""
from contextlib import suppress
import django.conf, pytest
django.conf.settings.configure(DATABASES={{"default": {json.dumps(settings)}}})
from django.db import connection, transaction

def block(n, fails=False):
    with scenario.app.transaction(connection):
        connection.cursor().execute("INSERT INTO ledger VALUES (%s)", [n])
        scenario.work.enqueue(n)
        if fails:
            raise KeyError

with pytest.raises(ValueError, match="transaction.atomic"):
    block(0)
with suppress(KeyError), transaction.atomic():
    block(1)
    raise KeyError
with transaction.atomic():
    block(2)
    with suppress(KeyError):
        block(3, fails=True)
    block(4)
""")
    assert script.wait() == 0
    site.burst()
    assert sorted(site.done()) == ledger.rows(rig.url) == [2, 4]


def test_a_connection_that_would_autocommit_is_refused(shop, rig):
    if rig.url.startswith("sqlite"):
        plain = sqlite3.connect(rig.path, isolation_level=None)
    else:
        plain = psycopg.connect(rig.url, autocommit=True)
    engine = sa.create_engine(
        engine_url(rig.url), isolation_level="AUTOCOMMIT", poolclass=sa.NullPool
    )
    with closing(plain), engine.begin() as connection:
        for db in (plain, connection):
            with pytest.raises(ValueError, match="would commit each statement"):
                shop.transaction(db).__enter__()


def test_a_connection_to_another_database_is_refused(shop, backend, servers, tmp_path):
    (tmp_path / "other").mkdir()
    with servers(backend).rig(tmp_path / "other") as other:
        for url in (other.url, f"sqlite:///{tmp_path}/third.db"):
            with ledger.connect(url) as db, pytest.raises(ValueError, match="not on the store's"):
                shop.transaction(db).__enter__()


def test_a_send_that_outlives_the_block_raises(shop, rig):
    task = shop.task("work")(lambda: None)

    async def use():
        with ledger.connect(rig.url) as db, shop.transaction(db):
            straggler = asyncio.create_task(task.aenqueue())
        await straggler

    with pytest.raises(ValueError, match="outlived"):
        asyncio.run(use())


def test_a_blocking_send_on_an_async_connection_names_the_remedy(shop, rig):
    task = shop.task("work")(lambda: None)

    async def use():
        async with begun("sqlalchemy-async-session", rig.url) as (db, _), shop.transaction(db):
            task.enqueue()

    with pytest.raises(ValueError, match="aenqueue"):
        asyncio.run(use())


def test_committing_inside_the_block_loses_nothing(shop, rig):
    handled = []
    task = shop.task("work")(lambda n: handled.append(n))
    with ledger.connect(rig.url) as db, shop.transaction(db):
        task.enqueue(1)
        db.commit()
    work_until(shop, lambda: handled)
    assert handled == [1]


@pytest.mark.on("postgres")
def test_transactions_that_commit_out_of_order_are_both_delivered(shop, rig):
    handled = []
    task = shop.task("work")(lambda n: handled.append(n))
    with ledger.connect(rig.url) as early:
        with shop.transaction(early):
            task.enqueue(1)
        with ledger.connect(rig.url) as late, shop.transaction(late):
            task.enqueue(2)
        work_until(shop, lambda: handled)
    work_until(shop, lambda: len(handled) == 2)
    assert handled == [2, 1]


@pytest.mark.on("sqlite")
@pytest.mark.parametrize("direct", [True, False])
def test_it_works_as_the_first_call_inside_a_write_transaction_on_a_new_file(
    site, tmp_path, direct
):
    site.store = None if direct else f"sqlite:///{tmp_path}/own.db"
    site.deploy(groups={"a": {}})
    script = site.script("""
with ledger.connect(scenario._database) as db:
    db.execute("BEGIN IMMEDIATE")
    db.execute("CREATE TABLE orders (n)")
    with scenario.app.transaction(db):
        scenario.app.publish(Changed(1, "k"))
""")
    assert script.wait() == 0
    site.burst()
    assert site.done() == [1]


@pytest.mark.on("sqlite")
def test_an_app_with_no_handlers_can_run_a_worker_for_its_outbox(site, tmp_path):
    site.store = f"sqlite:///{tmp_path}/own.db"
    site.deploy()
    with ledger.connect(site.store) as db, site.app.transaction(db):
        site.work.enqueue(1)
    (tmp_path / "front.py").write_text("from postroad import App\napp = App('front')")
    assert site.cli("worker", "front:app", "--burst", cwd=tmp_path).returncode == 0
    assert site.stats().ready == 1


@pytest.mark.on("redis")
def test_a_redis_store_refuses_with_the_remedy(rig):
    with (
        closing(sqlite3.connect(":memory:")) as db,
        pytest.raises(ValueError, match="POSTROAD_STORE"),
    ):
        App("shop", broker=rig.url).transaction(db).__enter__()


@pytest.mark.on("rabbitmq")
@pytest.mark.parametrize("options", [{"once": True}, {"rate": "1/s"}, {"cron": "* * * * *"}])
def test_what_needs_a_store_fails_at_start_up_without_one(site, options):
    worker = site.worker(wait=False, **options)
    assert worker.wait() == 2
    assert "needs a store" in worker.log
