"""Control over when records expire and retries are due, for the `app` fixture."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from postroad.runtime import io_thread
from tests.support import ledger
from tests.support.waiting import until

_TICK = 0.02


@pytest.fixture
def store_clock(app, monkeypatch):
    """The clock of the records. It stands still while the store does. Add to `skipped` to jump."""
    # Pruning goes by the real clock, so this one starts far ahead of it.
    clock = SimpleNamespace(ticked=time.time() + 3_600, skipped=0)
    clock.time = lambda: clock.ticked + clock.skipped
    monkeypatch.setattr("postroad.backends.sqlite.records.time", clock)
    records, ended = app._registry.connections().store.records, threading.Event()

    def tick():
        while not ended.wait(_TICK):
            io_thread.run(records.read([]))
            clock.ticked += _TICK

    with ThreadPoolExecutor(1) as pool:
        ticking = pool.submit(tick)
        yield clock
        ended.set()
        ticking.result()


@pytest.fixture
def end_backoff(tmp_path):
    """A function that waits until a message awaits its retry, and makes that due."""

    def make_due():
        with ledger.connect(f"sqlite:///{tmp_path}/app.db") as db:
            sql = "UPDATE postroad_messages SET due = 1 WHERE state = 0 AND attempt > 1"
            return db.execute(sql).rowcount

    return lambda: until(make_due)
