"""Turning a subscription's key order on and off, on SQLite and PostgreSQL."""

import pytest

from postroad.backends.shared.records import decode_queue, to_json
from postroad.core.specs import EventSpec, QueueSpec
from postroad.runtime import io_thread
from tests.support.scenario import Changed

pytestmark = pytest.mark.on("sqlite", "postgres")

ORDERED, UNORDERED = {"a": {}}, {"a": {"ordered": False}}


def stored(site):
    return io_thread.run(site.app._registry.connection().broker.inspector.catalog()).queues[
        "shop.a"
    ]


def start_a_worker(site, groups):
    site.deploy(groups=groups)
    site.burst()


@pytest.mark.parametrize(("worker", "sender"), [(ORDERED, UNORDERED), (UNORDERED, ORDERED)])
def test_only_a_worker_changes_the_order_and_the_backlog_follows(site, worker, sender):
    start_a_worker(site, worker)
    declared = stored(site)
    site.deploy(groups=sender)
    for n in range(5):
        site.app.publish(Changed(n, "k", [f"sleep:{(5 - n) / 50}"]))
    assert stored(site) == declared
    start_a_worker(site, ORDERED)
    assert site.done() == list(range(5))
    site.assert_key_order()
    start_a_worker(site, UNORDERED)
    assert not stored(site).ordered


def test_the_first_release_adds_events_but_cannot_turn_the_order_off(site, rig, backend):
    start_a_worker(site, ORDERED)
    known = stored(site)
    events = (*known.events, EventSpec("thing.added", "thing"))
    spec = to_json(QueueSpec("shop.a", events))
    if backend == "sqlite":
        rig.query(f"INSERT OR REPLACE INTO postroad_queues VALUES ('shop.a', '{spec}', 0, NULL)")
    else:
        request = {"name": "shop.a", "known": to_json(known), "spec": spec, "ordered": False}
        rig.query("CALL postroad.run('declare_queues', %s, NULL, NULL)", to_json([request]))
    table = "postroad_queues" if backend == "sqlite" else "postroad.queues"
    [(spec, ordered)] = rig.query(f"SELECT spec, ordered FROM {table} WHERE name = 'shop.a'")
    assert (ordered, decode_queue(spec).ordered, decode_queue(spec).events) == (True, True, events)
