"""How many partitions Postroad takes, and what happens when an operator adds or limits them."""

import subprocess

import pytest
from confluent_kafka.admin import NewPartitions

from postroad import App
from postroad.core.errors import ConfigError
from tests.support import kafka_node, maven
from tests.support.inline import work_until
from tests.support.kafka_port import declare, findings
from tests.support.rigs.kafka import Server, results
from tests.support.site import Site
from tests.support.waiting import until

pytestmark = pytest.mark.on("kafka")

KEYS = [f"k{n}" for n in range(20)]
POLICY = """
import java.util.Map;
import org.apache.kafka.common.errors.PolicyViolationException;

public class Cap implements org.apache.kafka.server.policy.CreateTopicPolicy {
    public void validate(RequestMetadata request) {
        if (request.numPartitions() > 4)
            throw new PolicyViolationException("This plan allows 4 partitions in a topic");
    }
    public void configure(Map<String, ?> settings) {}
    public void close() {}
}
"""


def grow(rig, topic, partitions):
    results(rig.admin.create_partitions([NewPartitions(rig.named(topic), partitions)]))
    until(lambda: rig.topics()[topic] == partitions)


def places(rig, topic):
    """Each key with each partition that has a record of it."""
    return {(record.key(), record.partition()) for record in rig.read(topic)}


def send_from_a_new_process(site, send, **config):
    code = f"for n, key in enumerate({KEYS}): {send}"
    assert site.script(code, **config).wait() == 0


@pytest.mark.parametrize(
    ("topic", "send"),
    [
        ("shop.work..queue", "scenario.work.enqueue(n, key)"),
        ("thing", "app.publish(Changed(n, key))"),
    ],
    ids=["task", "event"],
)
def test_added_partitions_move_no_key_and_doctor_names_them(site, rig, topic, send):
    site.deploy(key="key", groups={"a": {}})
    send_from_a_new_process(site, send)
    before = places(rig, topic)
    grow(rig, topic, 7)
    send_from_a_new_process(site, send)
    assert places(rig, topic) == before
    evidence = findings(site)["kafka-added-partitions"].evidence
    assert f"{topic} has 7 partitions, and its keys use 4" in evidence


@pytest.mark.parametrize("first", ["workers", "senders"])
def test_keys_use_added_partitions_once_the_code_declares_them(site, rig, first):
    site.deploy(key="key")
    declare(site)
    grow(rig, "shop.work..queue", 7)
    if first == "workers":
        assert site.worker("--burst", partitions=7).wait() == 0
    send_from_a_new_process(site, "scenario.work.enqueue(n, key)", partitions=7)
    rig.produce("shop.work..queue", *({"key": key, "value": b"{}"} for key in KEYS))
    assert len(places(rig, "shop.work..queue")) == len(KEYS)
    assert "kafka-added-partitions" not in findings(site)


def test_a_running_worker_reads_partitions_added_to_a_subscriptions_own_topic(site, rig):
    def script():
        rig.produce("shop.a..queue", {"value": b'{"n": 1}', "headers": headers})
        site.wait_done([1])
        grow(rig, "shop.a..queue", 6)
        rig.produce("shop.a..queue", {"value": b'{"n": 2}', "headers": headers, "partition": 5})
        site.wait_done([2])
        return True

    headers = {"ce_type": "thing.changed"}
    site.deploy(groups={"a": {}})
    declare(site)
    # A worker looks at its topics after every three timeouts.
    site.deploy(url=rig.url_with({"socket.timeout.ms": 3_000}), groups={"a": {}})
    work_until(site.app, script)
    assert site.done() == [1, 2]


@pytest.mark.parametrize(("options", "total"), [({}, 25), ({"partitions": 1}, 6)])
def test_a_task_takes_the_documented_number_of_partitions(rig, options, total):
    App("shop", broker=rig.url).task("work", **options)(lambda: None).enqueue()
    assert sum(n for topic, n in rig.topics().items() if topic.startswith("shop.work")) == total


@pytest.mark.parametrize("tiers", [4, 8])
def test_doctor_accepts_a_delay_topic_of_either_size(site, rig, tiers):
    rig.create_topic("shop.work..delay", tiers)
    declare(site)
    assert "kafka-partitions" not in findings(site)


def test_a_topic_policys_refusal_is_reported_in_its_own_words(backend, tmp_path):
    (tmp_path / "Cap.java").write_text(POLICY)
    javac = [maven.java("javac"), "-proc:none", "-cp", kafka_node.libs() / "*", "Cap.java"]
    subprocess.run(javac, cwd=tmp_path, check=True)
    server = Server({"create.topic.policy.class.name": "Cap"}, classes=tmp_path)
    try:
        with server.rig(tmp_path) as rig, Site(rig, tmp_path) as site:
            site.deploy(partitions=5)
            with pytest.raises(
                ConfigError, match=r"plan allows 4 partitions.*`partitions=`"
            ) as raised:
                site.work.enqueue(1)
            assert "Give the user" not in str(raised.value)
            site.deploy(partitions=4)
            site.work.enqueue(1)
            assert site.stats().ready == 1
    finally:
        server.stop()
