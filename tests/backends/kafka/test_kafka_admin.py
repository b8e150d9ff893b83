"""Creating, checking and deleting topics and groups, and finding offsets by time."""

import time
from datetime import UTC, datetime

import pytest

from postroad.admin.replay import replay_events
from postroad.backends.kafka import consumer
from postroad.backends.kafka.health import _faults
from postroad.backends.kafka.layout import TopicSpec
from postroad.core.errors import ConfigError, QueueMissing
from postroad.runtime import io_thread
from tests.support.inline import work_until
from tests.support.kafka_port import QUEUE, broker_of, declare, findings
from tests.support.scenario import Changed, Removed
from tests.support.waiting import TIMEOUT, until

pytestmark = pytest.mark.on("kafka")

WEEK_MS, MONTH_MS = str(7 * 86_400_000), str(30 * 86_400_000)


def inspector(site):
    return broker_of(site).inspector


def spec(site, queue="shop.work"):
    return site.app._registry.handlers[queue].spec


def next_millisecond():
    """Wait for a moment that is later than all records so far, whose timestamps are in ms."""
    moment = time.time() + 0.002
    until(lambda: time.time() > moment)
    return moment


def test_topics_are_created_as_declared(site, rig):
    url = rig.url_with({"topic.min.insync.replicas": 2})
    site.deploy(url=url, partitions=6, groups={"a": {}})
    site.work.enqueue(1)
    site.app.publish(Changed(1, "k"))
    configs = {topic: rig.config(topic) for topic in rig.topics()}
    assert {
        topic: (partitions, configs[topic]["retention.ms"])
        for topic, partitions in rig.topics().items()
    } == {
        "postroad..catalog": (1, "-1"),
        "thing": (4, WEEK_MS),
        "shop.work..queue": (6, WEEK_MS),
        "shop.work..delay": (8, WEEK_MS),
        "shop.work..dead": (1, MONTH_MS),
        "shop.a..queue": (4, WEEK_MS),
        "shop.a..delay": (4, WEEK_MS),
        "shop.a..dead": (1, MONTH_MS),
    }
    assert {(each["min.insync.replicas"], each["cleanup.policy"]) for each in configs.values()} == {
        ("2", "delete")
    }


def test_a_topic_that_exists_is_used_as_it_is(site, rig):
    rig.create_topic("thing", 3)
    site.deploy(groups={"a": {}})
    with site.app.batch():
        for n in range(20):
            site.app.publish(Changed(n, f"k{n}"))
    work_until(site.app, lambda: len(site.done()) == 20)
    assert rig.topics()["thing"] == rig.topics()["shop.a..queue"] == 3
    assert "thing has 3 partitions, not 4" in findings(site)["kafka-partitions"].evidence


def test_a_topic_that_may_not_be_created_gives_an_error_with_its_settings(site, rig):
    settings = rf"work\.\.queue: .* Give the user Create .* --partitions 4, .*ms={WEEK_MS}"
    with (
        rig.denied("create", "broker"),
        rig.denied("create", prefix="shop.work..queue"),
        pytest.raises(ConfigError, match=settings),
    ):
        site.work.enqueue(1)
    site.work.enqueue(1)
    assert site.stats().ready == 1


def test_too_many_replicas_are_refused_with_the_remedy(site, rig):
    site.deploy(url=rig.url_with({"topic.replication.factor": 3}))
    with pytest.raises(ConfigError, match=r"Lower topic\.replication\.factor"):
        site.work.enqueue(1)


def test_a_keyed_task_cannot_change_its_partitions(site):
    site.deploy(key="key", partitions=4)
    declare(site)
    site.deploy(key="key", partitions=8)
    with pytest.raises(ConfigError, match=r"partitions=8, but was created with 4.*new name"):
        declare(site)


def test_remove_deletes_the_queues_topics_and_group_but_not_the_log(site, rig):
    def groups():
        listing = rig.admin.list_consumer_groups().result(TIMEOUT)
        return {group.group_id for group in listing.valid}

    site.deploy(groups={"a": {}})
    site.app.publish(Changed(1, "k"))
    site.burst("--only", "shop.a")
    assert rig.named("shop.a") in groups()
    until(lambda: site.stats("shop.a").consumers == 0)  # A group with a member cannot be deleted.
    io_thread.run(inspector(site).remove(spec(site, "shop.a")))
    until(lambda: not any(topic.startswith("shop.a") for topic in rig.topics()))
    assert "thing" in rig.topics()
    assert rig.named("shop.a") not in groups()
    assert "shop.a" not in io_thread.run(inspector(site).catalog()).queues


def test_a_deleted_topic_is_created_again_and_an_old_purge_hides_nothing_in_it(site, rig):
    async def purge():
        return [count async for count in inspector(site).purge(spec(site))]

    site.deploy(key="key")
    site.work.enqueue(0, key="k")
    assert io_thread.run(purge()) == [1]
    rig.delete_topic("shop.work..queue")
    assert "shop.work..queue does not exist" in findings(site)["kafka-missing-topic"].evidence
    for n in (1, 2):
        site.work.enqueue(n, key="k")
    assert "shop.work..queue" in rig.topics()
    work_until(site.app, lambda: 2 in site.done())
    assert site.done() == [1, 2]


def test_a_worker_goes_on_after_its_topics_are_deleted_by_a_removal(site, caplog):
    def script():
        site.wait_done([1])
        io_thread.run(inspector(site).remove(spec(site)))
        until(lambda: "The queue shop.work was deleted" in caplog.text)
        site.work.enqueue(2)
        site.wait_done([2])
        return True

    site.work.enqueue(1)
    work_until(site.app, script)
    assert site.done() == [1, 2]


def test_a_removal_is_reported_even_if_the_queue_is_back_by_the_next_check(site, join, monkeypatch):
    def is_reported():
        try:
            worker.settle()
        except QueueMissing as missing:
            return missing.args == (QUEUE.name,)

    monkeypatch.setattr(consumer, "_WATCH_INTERVAL", 3_600)
    worker = join()
    worker.settle()
    io_thread.run(inspector(site).remove(QUEUE))
    io_thread.run(broker_of(site).declare([QUEUE]))
    worker.consumer._watcher.wake_threadsafe()
    until(is_reported)


def test_a_worker_creates_a_topic_that_was_deleted_by_hand(site, rig, caplog):
    def script():
        site.wait_done([1])
        rig.delete_topic("shop.work..queue")
        until(lambda: "shop.work..queue" in rig.topics())
        rig.produce("shop.work..queue", {"value": b'{"n": 2}', "key": b"k"})
        site.wait_done([2])
        return True

    # A worker looks at its topics after every three timeouts.
    site.deploy(url=rig.url_with({"socket.timeout.ms": 3_000}), key="key")
    site.work.enqueue(1, key="k")
    work_until(site.app, script)
    assert "The queue shop.work was deleted" in caplog.text


def test_queues_counts_members_and_lag(site):
    site.deploy(concurrency=2, prefetch=2)
    site.work.using(delay="1h").enqueue(0)
    for n in range(5):
        site.work.enqueue(n, script=["wait:go"])
    assert site.stats().consumers == 0

    def counts():
        stats = site.stats()
        return stats.ready, stats.unacked, stats.delayed, stats.consumers

    def look():
        site.wait_started(2)
        until(lambda: counts() == (3, 2, 1, 1))
        site.open("go")
        return True

    work_until(site.app, look)


@pytest.mark.parametrize(
    ("topic", "setting", "value", "check", "severity"),
    [
        ("shop.work..queue", "cleanup.policy", "compact,delete", "compacted", "problem"),
        (
            "shop.work..dead",
            "unclean.leader.election.enable",
            "true",
            "unclean-election",
            "problem",
        ),
        ("postroad..catalog", "retention.ms", WEEK_MS, "catalog-expires", "problem"),
        ("shop.work..queue", "retention.ms", "1000", "short-retention", "warning"),
        ("shop.work..delay", "retention.bytes", "1000", "short-retention", "warning"),
    ],
)
def test_doctor_names_a_setting_that_loses_messages(
    site, rig, topic, setting, value, check, severity
):
    declare(site)
    assert set(findings(site)) == {"kafka-one-replica"}
    rig.configure(topic, setting, value)
    found = findings(site)[f"kafka-{check}"]
    assert (found.severity, found.evidence) == (
        severity,
        f"The topic {rig.named(topic)} has {setting}={value}.",
    )


def test_doctor_wants_two_replicas_in_sync():
    topic, config = TopicSpec("t", 1, 60), {"min.insync.replicas": "1"}
    assert list(_faults(topic, [2], config)) == [("kafka-min-insync", "has min.insync.replicas=1")]


def test_the_command_line_needs_no_store_and_doctor_says_what_it_could_not_check(site, rig):
    site.deploy(groups={"a": {}})
    site.app.publish(Changed(1, "k", ["reject:no"]))
    work_until(site.app, lambda: site.stats("shop.a").dead == 1)
    assert site.json("replay", "shop.a", "--since", "earliest")["count"] == 1
    assert site.json("dead", "redrive", "shop.a", "--all")["count"] == 1
    assert [(q["ready"], q["dead"]) for q in site.json("queues")] == [(2, 0), (0, 0)]
    with rig.denied("describe_configs"):
        report = site.cli("doctor", "--window", "0.1s", "--json")
    assert "kafka-settings-hidden" in report.stdout, report.stderr


def test_a_subscription_starts_at_a_given_time(site):
    site.app.publish(Changed(1, "k"))
    site.app.publish(Changed(1, "21"))
    between = datetime.fromtimestamp(next_millisecond(), UTC).isoformat()
    site.app.publish(Removed(2, "k"))
    site.deploy(groups={"now": {}, "all": {"start": "earliest"}, "some": {"start": between}})
    site.app.publish(Changed(3, "k"))
    site.app.publish(Changed(3, "21"))
    work_until(site.app, lambda: site.done().count(3) == 6)
    assert sorted(site.done(queue="shop.now")) == [3, 3]
    assert sorted(site.done(queue="shop.all")) == [1, 1, 2, 3, 3]
    assert sorted(site.done(queue="shop.some")) == [2, 3, 3]


def test_replay_appends_a_time_range_for_one_subscription(site):
    site.deploy(groups={"a": {}, "b": {}})
    site.app.publish(Changed(1, "k"))
    since = next_millisecond()
    sent = site.app.publish(Changed(2, "k")), site.app.publish(Removed(3, "k"))
    end = next_millisecond()
    site.app.publish(Changed(4, "k"))
    work_until(site.app, lambda: len(site.done()) == 8)
    connections = site.app._registry.connections()
    assert io_thread.run(replay_events(connections, spec(site, "shop.a"), since, end, int)) == 2
    work_until(site.app, lambda: len(site.done()) == 10)
    assert [run.id for run in site.runs(queue="shop.a")[4:]] == [each.id for each in sent]
    assert site.stats("shop.b").ready == 0
