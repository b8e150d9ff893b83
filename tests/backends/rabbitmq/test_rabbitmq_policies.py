"""Policies that operators set: what Postroad survives, and what `doctor` says of the rest."""

import time

import pytest
from pika import BasicProperties

from postroad import QueueFull
from postroad.backends.rabbitmq import layout, management
from postroad.core.envelope import NOT_BEFORE
from postroad.runtime import io_thread
from tests.support.scenario import Changed
from tests.support.waiting import TIMEOUT, until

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
    rig.put_in_shortest_delay_tier("gone.queue", [b"{}"] * 10)
    with rig.plain_pika() as channel:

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


@pytest.fixture
def check_health(site, rig, monkeypatch):
    """A function that runs the broker's health checks as a user with only the monitoring tag."""
    nothing = dict.fromkeys(["configure", "write", "read"], "^$")
    rig.node.api("PUT", "users/monitor", {"password": "monitor", "tags": "monitoring"})
    rig.node.api("PUT", f"permissions/{rig.vhost}/monitor", nothing)
    api = f"http://monitor:monitor@127.0.0.1:{rig.node.api_port}"
    monkeypatch.setenv("POSTROAD_RABBITMQ_API", api)
    monkeypatch.setattr(management, "_TIMEOUT", TIMEOUT)  # A late answer would be a finding.
    return lambda: io_thread.run(site.app._registry.connection().broker.inspector.check_health())


DROP_HEAD = {"max-length": 5, "overflow": "drop-head"}
POLICIES = [
    # The pattern, the definition, the severity of the one finding, and a queue that it names.
    (r"^shop\.work$", {"max-length": 5}, "warning", "shop.work"),
    (r"^shop\.work$", DROP_HEAD, "problem", "shop.work"),
    (r":0$", {"max-length": 5}, "warning", "shop.late:0"),
    (r"late:0$", DROP_HEAD | {"overflow": "reject-publish-dlx"}, "problem", "shop.late:0"),
    (r"work:dead$", {"max-length-bytes": 500}, "warning", "shop.work:dead"),
    (r"late:dead$", {"max-length": 5}, "problem", "shop.late:dead"),
    (r"late:dead$", {"max-length": 5, "overflow": "reject-publish"}, "warning", "shop.late:dead"),
    (r":dead$", {"message-ttl": 3_600_000}, "problem", "shop.work:dead"),
    (r":dead$", {"delivery-limit": 20}, "problem", "shop.work:dead"),
    (r":history$", {"message-ttl": 3_600_000}, "problem", "shop.late:0:history"),
    (r"unrouted", {"expires": 3_600_000}, "problem", layout.UNROUTED),
    (r"delay:3$", {"overflow": "drop-head"}, "problem", layout.tier(3)),
    (r"delay:23$", {"message-ttl": 3_000}, "warning", layout.tier(23)),
    (r"catalog", {"max-length-bytes": 10**9}, "problem", layout.CATALOG),
    (r":log$", {"max-length-bytes": 10**9}, "warning", "thing:log"),
    (r":log$", {"max-length-bytes": 10**9, "max-length": 5}, None, None),
    (r"^elsewhere$", DROP_HEAD, None, None),
]


def test_doctor_names_each_harmful_policy_and_operator_policy(site, rig, check_health):
    with rig.plain_pika() as channel:
        # An earlier version declared its dead-letter queues without an overflow setting.
        for queue in ("shop.late:dead", "elsewhere"):
            channel.queue_declare(queue, durable=True, arguments={"x-queue-type": "quorum"})
    site.deploy(groups={"late": {"start": "earliest", "partitions": 1}})
    site.app.publish(Changed(1))
    # A delay that moves between tiers would be reported as late while the node is young.
    site.work.using(delay="1h").enqueue(2)
    assert check_health() == []
    for kind in ("policies", "operator-policies"):
        for pattern, definition, severity, queue in POLICIES:
            set_policy(rig, pattern, definition, kind=kind)
            found = [
                (each.severity, "policy 'limits'" in each.evidence and queue in each.evidence)
                for each in check_health()
            ]
            assert found == ([(severity, True)] if severity else []), (kind, pattern, definition)


def test_doctor_judges_only_the_policy_that_applies(site, rig, check_health):
    site.work.enqueue(1)
    set_policy(rig, "^shop", DROP_HEAD)
    set_policy(rig, "^shop", {"delivery-limit": -1}, name="exempt", priority=1)
    assert check_health() == []
    set_policy(rig, "^shop", {"overflow": "drop-head"}, name="exempt", priority=1)
    set_policy(rig, "^shop", {"max-length": 5}, name="cap", kind="operator-policies")
    (found,) = check_health()
    assert found.severity == "problem"
    assert "operator policy 'cap' sets max-length" in found.evidence


def test_doctor_reports_a_stalled_delay_tier(site, rig, check_health):
    set_policy(rig, r"^shop\.work$", {"max-length": 1})
    site.work.using(delay="1h").enqueue(0)
    with pytest.raises(QueueFull):
        list(map(site.work.enqueue, range(50)))
    rig.put_in_shortest_delay_tier("shop.work", [b"{}"] * 40)
    (found,) = until(lambda: [each for each in check_health() if each.check == "late-delays"])
    assert "postroad:delay:" in found.evidence
