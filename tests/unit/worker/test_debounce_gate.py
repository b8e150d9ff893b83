"""`debounce` with messages that have been cancelled, delivered twice or held in a crash."""

import sqlite3
from contextlib import closing
from functools import partial

import pytest

from postroad import App
from postroad.client.debounce import key_name, key_store
from postroad.core import debounce
from postroad.core.results import transitions
from postroad.core.results.record import Claim
from postroad.runtime import io_thread
from tests.support.inline import stats_of, work_until


@pytest.fixture
def app(tmp_path):
    return App("shop", broker=f"sqlite:///{tmp_path}/app.db")


@pytest.fixture
def ran():
    return []


@pytest.fixture
def index(app, ran):
    @app.task(debounce="1h", keep_result=True)
    def index(n: int):
        ran.append(n)

    return index


def unsent(task, n):
    """A message that is stamped now and can be sent later, as in a slow transaction."""
    return task._new_message((n,), {}, task._registry.connections())


def send(app, *messages):
    for message in messages:
        app._registry.producer().send_sync(message)


def change(app, message, transition, *arguments):
    store = app._registry.producer().results.store
    io_thread.run(store.update([(message.send.name, partial(transition, *arguments))]))


def test_a_cancelled_send_replaces_no_other(postroad_kit, index, ran):
    first, last = index.enqueue(1), index.enqueue(2)
    last.cancel()
    postroad_kit.drain()
    assert (ran, first.status().state, last.status().state) == ([1], "done", "cancelled")


def test_a_send_that_is_cancelled_while_it_waits_stops_replacing(postroad_kit, app, index, ran):
    late, last = unsent(index, 1), index.enqueue(2)
    postroad_kit.drain(skip="1m")
    last.cancel()
    postroad_kit.drain()
    send(app, late)
    postroad_kit.drain()
    assert ran == [1]


def test_a_copy_of_a_send_that_has_ended_replaces_no_other(postroad_kit, app, index, ran):
    late, last = unsent(index, 1), unsent(index, 2)
    send(app, last)
    postroad_kit.drain()
    send(app, late, last)
    postroad_kit.drain()
    assert ran == [2, 1]


@pytest.mark.parametrize(("lease", "expected"), [(0, [2]), (86_400, [1])], ids=["lapsed", "live"])
def test_a_call_that_began_before_a_late_send_does_not_stand_for_it(
    postroad_kit, app, index, ran, lease, expected
):
    late, last = unsent(index, 1), unsent(index, 2)
    send(app, last)
    change(app, last, transitions.claim, last.send, "another worker", 1, 0, lease)
    send(app, late)
    postroad_kit.drain(skip="2s")
    change(app, last, transitions.succeed, "another worker", None, None)
    postroad_kit.drain()
    assert ran == expected


def test_a_message_that_has_started_keeps_its_crash_count_while_it_waits(app, index, tmp_path):
    message = unsent(index, 1)
    send(app, message)
    stamp = debounce.arrival_of(message.envelope, Claim("", 0, 0, 0)).stamp
    state = debounce.KeyState(queue="shop.index", debounce=3_600, overtaken=(stamp,))
    keys, name = key_store(app._registry.connections().store.records), key_name("shop.index", None)
    io_thread.run(keys.update([(name, lambda *_: state)]))
    with closing(sqlite3.connect(tmp_path / "app.db", isolation_level=None)) as db:
        db.execute("UPDATE postroad_messages SET crashes = 1")
        work_until(app, lambda: stats_of(app)["shop.index"].delayed)
        assert db.execute("SELECT crashes FROM postroad_messages").fetchall() == [(1,)]
