"""Policies that operators set: what Postroad survives, and what `doctor` says of the rest."""

import time

import pytest
from pika import BasicProperties

from postroad.backends.rabbitmq import layout
from postroad.core.envelope import NOT_BEFORE
from tests.support.scenario import Changed
from tests.support.waiting import until

pytestmark = pytest.mark.on("rabbitmq")


def set_policy(rig, pattern, definition, name="limits", kind="policies", **more):
    policy = {"pattern": pattern, "definition": definition, "apply-to": "queues"} | more
    rig.node.api("PUT", f"{kind}/{rig.vhost}/{name}", policy)


def test_a_length_limit_deletes_no_dead_letter(site, rig):
    set_policy(rig, ".*", {"max-length": 5})
    worker = site.worker()
    for n in range(20):
        site.work.enqueue(n, script=["reject:no"])
        site.wait_started(n + 1)
    until(lambda: "refused a message for shop.work:dead" in worker.log)
    site.work.enqueue(20, script=["fail:1"])
    site.wait_done([20])
    rig.node.api("DELETE", f"policies/{rig.vhost}/limits")
    until(lambda: site.stats().dead == 20)
    assert sorted(letter["payload"]["n"] for letter in site.dead()) == list(range(20))


def test_a_subscription_whose_history_does_not_fit_refuses_to_start(site, rig):
    with site.app.batch():
        for n in range(500):
            site.app.publish(Changed(n, "k"))
    set_policy(rig, ".*", {"max-length": 5})
    worker = site.worker(wait=False, groups={"late": {"start": "earliest", "partitions": 1}})
    assert worker.wait() != 0
    assert "refused the past events of shop.late" in worker.log
    assert site.runs() == []


def test_a_length_limit_deletes_no_unrouted_delay(site, rig):
    set_policy(rig, "unrouted", {"max-length": 2})
    site.work.using(delay="1h").enqueue(0)
    with rig.plain_pika() as channel:
        for _ in range(10):
            channel.basic_publish(layout.tier(0), layout.delay_key(1, "gone.queue"), b"{}")

        def count(queue):
            return channel.queue_declare(queue, passive=True).method.message_count

        until(lambda: count(layout.UNROUTED) >= 2 and not count(layout.tier(0)))
        rig.node.api("DELETE", f"policies/{rig.vhost}/limits")
        until(lambda: count(layout.UNROUTED) == 10)


def test_a_ttl_on_the_tiers_makes_no_delay_or_retry_early(site, rig):
    set_policy(rig, "^postroad:delay:", {"message-ttl": 200})
    site.work.using(delay="68m").enqueue(0)
    site.worker()
    due = time.time() + 4
    site.work.using(delay=4).enqueue(1)
    site.work.enqueue(2, script=["retry:4"])
    with rig.plain_pika() as channel:
        from_an_older_sender = BasicProperties(headers={NOT_BEFORE: f"{due * 1_000 + 1:.0f}"})
        key = layout.delay_key(32, "shop.work")
        channel.basic_publish(layout.tier(5), key, b'{"n": 3}', from_an_older_sender)
    site.wait_done([1, 2, 3])
    assert sorted(run.n for run in site.runs(ok=True) if run.at >= due) == [1, 2, 3]
    assert site.runs(n=0) == []
