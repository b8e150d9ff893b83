"""`drain(inline=True)` without Django. test_django.py has Django's `TestCase` and pytest-django."""

import asyncio
import sqlite3
import threading
from contextlib import closing, suppress
from contextvars import ContextVar

import pytest
import sqlalchemy
from sqlalchemy.orm import Session

from postroad import current
from postroad.testing import Kit


@pytest.fixture
def path(tmp_path):
    return tmp_path / "test.db"


@pytest.fixture
def kit(path):
    with Kit(store=f"sqlite:///{path}") as kit:
        yield kit


@pytest.fixture
def db(kit, path):
    """sqlite3 lets only this thread use it."""
    with closing(sqlite3.connect(path)) as db:
        db.execute("CREATE TABLE notes (text)")
        yield db


def notes(db):
    return [text for (text,) in db.execute("SELECT text FROM notes")]


def test_handlers_share_the_open_transaction_and_its_sends_count_once(app, kit, db):
    @app.task(keep_result=True)
    async def last() -> int:
        return len(notes(db))

    @app.task(once=True)
    def note(text: str):
        with app.transaction(db):
            db.execute("INSERT INTO notes VALUES (?)", (text,))
            receipts.append(last.enqueue())
        if current().attempt == 1:
            raise KeyError("after the commit")

    receipts = []
    with suppress(KeyError), app.transaction(db):
        note.enqueue("rolled back")
        raise KeyError
    with app.transaction(db):
        note.enqueue("kept")
    kit.drain(inline=True)
    assert (notes(db), [each.result() for each in receipts]) == (["kept"], [1])
    assert db.in_transaction
    db.commit()
    assert (kit.sent(note), kit.sent(last), kit.dead()) == ([{"text": "kept"}], [{}], [])


def test_sessions_inside_one_outer_transaction_on_postgresql(app, postgres_url):
    engine = sqlalchemy.create_engine(postgres_url.replace("postgresql:", "postgresql+psycopg:"))
    seen = []
    note = app.task("note")(lambda n: seen.append(n))
    with Kit(store=postgres_url) as kit, engine.connect() as connection:
        connection.begin()
        for n, end in enumerate([Session.commit, Session.rollback, Session.commit]):
            with Session(connection, join_transaction_mode="create_savepoint") as session:
                with app.transaction(session):
                    note.enqueue(n)
                end(session)
        kit.drain(inline=True)
    engine.dispose()
    assert sorted(seen) == [0, 2]


def test_every_kind_of_call_is_on_the_tests_thread(app, postroad_kit):
    threads, user = {}, ContextVar("user")

    def note(what):
        threads[what] = threading.current_thread()

    @app.middleware
    async def around(message):
        await asyncio.sleep(0.001)
        user.set("ann")
        yield

    @app.task(attempts=1, isolate=True, recover=lambda *_: note("recover"))
    async def fail():
        note("async")
        raise KeyError

    @app.task
    def step() -> None:
        asyncio.run(asyncio.sleep(0))
        note(user.get())

    @app.workflow
    def flow() -> None:
        step.enqueue().result()
        note("workflow")

    fail.enqueue(), flow.enqueue()
    postroad_kit.drain(inline=True)
    kinds = "async", "recover", "ann", "workflow"
    assert threads == dict.fromkeys(kinds, threading.current_thread())


def test_so_in_an_async_test_unless_the_call_would_wait_for_its_own_loop(app, kit, db):
    count = app.task("count", attempts=1)(lambda: seen.append(notes(db)))
    seen = []

    async def around(message):
        yield

    async def test():
        with app.transaction(db):
            db.execute("INSERT INTO notes VALUES ('open')")
            count.enqueue()
        await kit.adrain(inline=True)
        app.middleware(around)
        count.enqueue()
        await kit.adrain(inline=True)

    asyncio.run(test())
    assert seen == [["open"]]
    assert "from a sync test" in kit.dead()[0].error


def test_a_task_that_never_ends_times_out(app, postroad_kit):
    @app.task(concurrency=1)
    def again():
        again.enqueue(), again.enqueue()

    again.enqueue()
    with pytest.raises(TimeoutError, match=r"shop\.again still had work"):
        postroad_kit.drain(inline=True, timeout=0.3)
