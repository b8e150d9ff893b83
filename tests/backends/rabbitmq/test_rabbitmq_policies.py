"""Policies that operators set: what Postroad survives, and what `doctor` says of the rest."""

import pytest

from postroad.backends.rabbitmq import layout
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
