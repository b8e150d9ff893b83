"""`Snooze`, `expires` and keys of several fields, where the broker plays a part."""

import time

import pytest

from tests.support.waiting import until


@pytest.mark.parametrize("key", [None, "key"], ids=["plain", "ordered"])
def test_a_snooze_costs_no_attempt_and_holds_back_only_its_key(site, key):
    site.deploy(key=key, attempts=2, concurrency=1)
    site.work.enqueue(1, "k", ["fail:1", "snooze_until:go"])
    site.work.enqueue(2, "k")
    site.work.enqueue(3, "other")
    site.worker()
    site.wait_started(5, n=1)
    site.wait_done([3] if key else [2, 3])
    site.open("go")
    site.wait_done([1, 2])
    first, *others = site.runs(n=1)
    assert (first.attempt, {run.attempt for run in others}) == (1, {2})
    assert not any(run.redelivered for run in others)
    if key:
        site.assert_key_order()


@pytest.mark.parametrize("key", [None, "key"], ids=["plain", "ordered"])
def test_a_snooze_outlives_a_killed_worker(site, rig, key):
    rig.prepare_delays()  # Otherwise the snooze may still be on its way at the kill.
    site.deploy(key=key, attempts=1, lease=3, concurrency=1, prefetch=1)
    site.work.enqueue(1, "k", ["snooze:2.5"])
    worker = site.worker()
    site.wait_started()
    site.work.enqueue(2, "other")
    site.work.enqueue(3, "k")
    site.wait_done([2])  # With room for one message, the worker has settled the snooze by now.
    worker.kill()
    site.worker()
    site.wait_done([1, 3])
    first, second = site.runs(n=1)
    assert second.attempt == 1
    if not (key and rig.features.partitioned):  # There a keyed message waits in the worker.
        assert second.at - first.ended >= 2.5
    if key:
        site.assert_key_order(key="k")


def test_no_attempt_starts_after_the_message_has_expired(site):
    site.deploy(key="key", lease=3)
    worker = site.worker()
    site.work.enqueue(0)
    site.wait_done([0])  # From now on, the worker starts a message soon after its send.
    expiring = site.work.using(expires=5)
    expiring.enqueue(1, "killed", ["wait:never"])
    expiring.enqueue(2, "snoozed", ["snooze:3600"])
    expiring.enqueue(3, "retried", ["retry:3600"])
    expiring.enqueue(4, "killed")
    sent_at = time.time()
    for n, key in enumerate(["killed", "snoozed", "retried"], 5):
        site.work.enqueue(n, key)
    site.wait_started(4)
    worker.kill()
    until(lambda: time.time() > sent_at + 5)
    site.worker()
    site.wait_done([5, 6, 7])
    assert sorted(run.n for run in site.runs() if run.n) == [1, 2, 3, 5, 6, 7]
    assert site.dead() == []


def test_a_key_of_several_fields_reaches_the_broker_and_the_command_line(site):
    site.deploy(key=["key", "pad"])
    site.work.enqueue(1, "a", ["wait:go"], pad="x")
    site.json("enqueue", "shop.work", '{"n": 2, "pad": "x", "key": "a"}')
    site.work.enqueue(3, "a", pad="y")
    site.worker()
    site.wait_done([3])
    site.open("go")
    site.wait_done([1, 2])
    assert [run.n for run in site.runs(key='["a","x"]')] == [1, 2]
    site.assert_key_order()
