"""Senders that run older or newer code than the workers."""

import time

import pytest
from msgspec.structs import replace

from postroad.backends import create_broker
from postroad.core.envelope import Envelope, Outgoing, new_id
from postroad.core.specs import EventSpec, QueueSpec
from postroad.core.urls import BrokerURL
from postroad.runtime import io_thread

pytestmark = pytest.mark.on("kafka")

CHANGED = EventSpec("thing.changed", "thing", key="key")
REMOVED = EventSpec("thing.removed", "thing", key="key")
WATCHER = QueueSpec("shop.watch", events=(CHANGED,), ordered=True)


@pytest.fixture
def broker(rig):
    broker = create_broker(BrokerURL(rig.url))
    yield broker
    io_thread.run(broker.close())


def test_a_sender_adds_events_and_changes_nothing_else(broker):
    other = replace(CHANGED, key=None, retention=60, partitions=3)
    senders = replace(WATCHER, events=(other, REMOVED), ordered=False, partitions=3)
    io_thread.run(broker.declare([WATCHER]))
    io_thread.run(broker.declare([senders], by_sender=True))
    envelope = Envelope(new_id(), other.name, None, "tid", None, time.time(), b"{}")
    assert io_thread.run(broker.send([Outgoing(other, envelope)])) == {}
    catalog = io_thread.run(broker.inspector.catalog())
    assert catalog.queues == {WATCHER.name: replace(WATCHER, events=(CHANGED, REMOVED))}
    assert catalog.events == {CHANGED.name: CHANGED, REMOVED.name: REMOVED}


def test_keys_sent_before_the_workers_had_a_key_are_kept(site):
    site.deploy()
    site.work.enqueue(0, key="k")
    site.deploy(key="key")
    for n in range(1, 4):
        site.work.enqueue(n, key="k", script=["fail:1"] if n == 1 else [])
    site.worker()
    site.wait_done(range(4))
    assert [(run.n, run.key) for run in site.runs(ok=True) if run.n] == [
        (1, "k"),
        (2, "k"),
        (3, "k"),
    ]
