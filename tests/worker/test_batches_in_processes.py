"""Batches in worker processes: stops, lost leases, child processes and calls that hang."""

import signal

import pytest

from tests.contract.test_batches import deploy, handled, publish
from tests.support import ledger
from tests.support.scenario import Changed
from tests.support.waiting import SHORT_LEASE, until

pytestmark = pytest.mark.on("sqlite")


def dead(site):
    return [(each["payload"]["n"], each["error"].split(":")[0]) for each in site.dead("shop.rows")]


def test_a_stop_finishes_the_running_batch_and_gives_back_what_was_gathered(site):
    deploy(site, 4, lease=60)
    publish(site, 6, 6, {0: ["wait:go"]})
    worker = site.worker()
    site.wait_started()
    until(lambda: site.stats("shop.rows").unacked == 6)
    worker.send(signal.SIGTERM)
    until(lambda: site.stats("shop.rows").ready == 2)
    site.open("go")
    assert worker.wait() == 0
    assert (site.done(), site.crash_counts()) == ([[0, 1, 2, 3]], [0, 0])
    site.burst()
    assert [(run.n, run.attempt) for run in site.runs()[1:]] == [([4, 5], 1)]


@pytest.mark.parametrize("step", ["wait:never", "hang:never"])
def test_a_batch_that_outlasts_the_grace_goes_back_at_no_cost(site, step):
    deploy(site, 3, lease=60, attempts=1)
    publish(site, 3, 3, {1: [step]})
    worker = site.worker("--grace", "0.2")
    site.wait_started()
    assert worker.stop() == 0
    assert (site.crash_counts(), len(site.runs()), dead(site)) == ([0, 0, 0], 1, [])


def test_one_lost_lease_cancels_the_call_and_costs_no_attempt(site, kind):
    site.deploy(kind=kind, groups={"rows": {"batch_size": 3, "batch_wait": "1h", "lease": 2}})
    publish(site, 3, 3, {0: ["wait:go"]})
    site.worker()
    site.wait_started()
    with ledger.connect(site.rig.url) as db:  # As if another worker had taken it and acked it.
        db.execute("DELETE FROM postroad_messages WHERE key = 'k2'")
    until(lambda: site.runs()[0].error)
    site.open("go")
    site.app.publish(Changed(7, "k7"))
    until(site.done)
    assert [(sorted(run.n), run.attempt) for run in site.runs(ok=True)] == [([0, 1, 7], 1)]


def test_a_gathered_event_whose_lease_is_lost_leaves_room_in_the_batch(site):
    site.deploy(groups={"rows": {"batch_size": 3, "batch_wait": "1h", "lease": SHORT_LEASE}})
    publish(site, 2, 2, {})
    site.worker()
    until(lambda: site.stats("shop.rows").unacked == 2)
    site.rig.query("DELETE FROM postroad_messages WHERE key = 'k0'")
    for _ in range(2):  # The worker has acted on one renewal by the time it makes the next.
        leases = site.rig.query("SELECT due FROM postroad_messages")
        until(lambda leases=leases: site.rig.query("SELECT due FROM postroad_messages") != leases)
    for n in 7, 8:
        site.app.publish(Changed(n, f"k{n}"))
    until(site.done)
    assert [run.n for run in site.runs()] == [[1, 7, 8]]


def test_suspects_are_not_gathered(site):
    deploy(site, 2)
    publish(site, 2, 2, {})
    site.set_crashes(2)
    site.burst()
    assert sorted(site.done()) == [[0], [1]]


def test_an_isolated_batch_is_split_when_its_child_dies_or_an_event_is_invalid(site):
    deploy(site, 5, isolate=True, attempts=1, concurrency=1, recover=True, lease=60)
    publish(site, 5, 5, {3: ["die:1"]})
    with ledger.connect(site.rig.url) as db:
        db.execute("UPDATE postroad_messages SET body = x'7b7d' WHERE key = 'k0'")
    worker = site.burst()
    assert [run.n for run in site.runs()] == [[1, 2, 3, 4], [1, 2], [3, 4], [3], [4]]
    assert not {run.pid for run in site.runs()} & {*worker.consumers}
    assert [each["error"].split(":")[0] for each in site.dead("shop.rows")] == [
        "ChildDied",
        "InvalidMessage",
    ]
    assert len(site.records("recover")) == 2


def test_an_event_that_hangs_its_batch_for_good_is_found(site):
    deploy(site, 3, timeout=0.5, attempts=2, lease=1)
    publish(site, 3, 3, {1: ["hang:never"]})
    site.worker("--grace", "0.5")
    until(lambda: dead(site))
    until(lambda: set(handled(site)) == {0, 2})
    assert dead(site) == [(1, "TimeoutError")]
