"""Administrative requests. The mock cluster lacks them, so they are faked as Kafka documents them.

The fakes replace methods of the confluent-kafka client, and everything above those is real.
"""

import time
from concurrent.futures import Future
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
from confluent_kafka import OFFSET_END, Consumer, KafkaError, KafkaException, TopicPartition
from confluent_kafka.admin import AdminClient

from postroad.admin.replay import replay_events
from postroad.backends.kafka import cluster
from postroad.core.errors import ConfigError
from postroad.runtime import io_thread
from tests.support.inline import work_until
from tests.support.scenario import Changed, Removed
from tests.support.waiting import until

pytestmark = pytest.mark.on("kafka")

WEEK_MS = str(7 * 86_400_000)


class FakeAdmin:
    """A fake of the admin API. A request for a name in `refusals` fails with that error code."""

    def __init__(self, mock):
        self.mock = mock
        self.created, self.configs, self.refusals, self.members = {}, {}, {}, {}
        self.deleted_groups = []

    def create_topics(self, new):
        self._check(new.topic)
        if self.mock.call("topic_create", new.topic.encode(), new.num_partitions, 1):
            raise KafkaException(KafkaError(KafkaError.TOPIC_ALREADY_EXISTS))
        self.created[new.topic], self.configs[new.topic] = new, dict(new.config)

    def delete_topics(self, name):
        self._check(name)
        del self.created[name]
        self.mock.delete_topic(name)

    def describe_configs(self, resource):
        self._check(resource.name)
        config = self.configs[resource.name]
        return {name: SimpleNamespace(value=value) for name, value in config.items()}

    def describe_consumer_groups(self, group):
        if group not in self.members:
            raise KafkaException(KafkaError(KafkaError.GROUP_ID_NOT_FOUND))
        return SimpleNamespace(members=self.members[group])

    def delete_consumer_groups(self, group):
        self.deleted_groups.append(group)

    def _check(self, name):
        if name in self.refusals:
            raise KafkaException(KafkaError(self.refusals[name]))


@pytest.fixture
def admin(rig, monkeypatch):
    def as_method(serve):
        def method(_, requests, request_timeout):
            (request,), answer = requests, Future()
            try:
                answer.set_result(serve(request))
            except KafkaException as failure:
                answer.set_exception(failure)
            return {"only": answer}

        return method

    fake = FakeAdmin(rig.mock)
    for name in (name for name in vars(FakeAdmin) if not name.startswith("_")):
        monkeypatch.setattr(AdminClient, name, as_method(getattr(fake, name)))
    return fake


@pytest.fixture
def time_index(rig, monkeypatch):
    """Add the lookup of offsets by timestamp, which the mock cluster lacks."""

    class Indexed(Consumer):
        def offsets_for_times(self, asked, timeout):
            if asked[0].offset < 0:
                return super().offsets_for_times(asked, timeout)
            records = rig.read(asked[0].topic)
            return [TopicPartition(at.topic, at.partition, first(records, at)) for at in asked]

    def first(records, at):
        later = (r for r in records if r.partition() == at.partition)
        return next((r.offset() for r in later if r.timestamp()[1] >= at.offset), OFFSET_END)

    if rig.mock:
        monkeypatch.setattr(cluster, "Consumer", Indexed)


def inspector(site):
    return site.app._registry.connection().broker.inspector


def spec(site, queue="shop.work"):
    return site.app._registry.handlers[queue].spec


def declare(site):
    io_thread.run(site.app._registry.connection().broker.declare([spec(site)]))


def findings(site):
    return {each.check: each for each in io_thread.run(inspector(site).check_health())}


def next_millisecond():
    """Wait for a moment that is later than all records so far, whose timestamps are in ms."""
    moment = time.time() + 0.002
    until(lambda: time.time() > moment)
    return moment


def test_topics_are_created_as_declared(admin, site, rig):
    url = rig.url_with({"topic.replication.factor": 3, "topic.min.insync.replicas": 2})
    site.deploy(url=url.replace("?", "/staging?"), partitions=6, groups={"a": {}})
    site.work.enqueue(1)
    site.app.publish(Changed(1, "k"))
    month_ms = str(30 * 86_400_000)
    assert {
        name.removeprefix("staging..."): (new.num_partitions, new.config["retention.ms"])
        for name, new in admin.created.items()
        if name.startswith("staging...")
    } == {
        "postroad..catalog": (1, "-1"),
        "thing": (4, WEEK_MS),
        "shop.work..queue": (6, WEEK_MS),
        "shop.work..delay": (8, WEEK_MS),
        "shop.work..dead": (1, month_ms),
        "shop.a..queue": (4, WEEK_MS),
        "shop.a..delay": (8, WEEK_MS),
        "shop.a..dead": (1, month_ms),
    }
    assert {
        (new.replication_factor, new.config["min.insync.replicas"], new.config["cleanup.policy"])
        for new in admin.created.values()
    } == {(3, "2", "delete")}


def test_a_topic_that_exists_is_used_as_it_is(admin, site, rig):
    rig.mock.create_topic("thing", 3)
    admin.configs["thing"] = {}
    site.deploy(groups={"a": {}})
    with site.app.batch():
        for n in range(20):
            site.app.publish(Changed(n, f"k{n}"))
    work_until(site.app, lambda: len(site.done()) == 20)
    assert "thing" not in admin.created
    assert admin.created["shop.a..queue"].num_partitions == 3
    assert "thing has 3 partitions, not 4" in findings(site)["kafka-partitions"].evidence


def test_a_topic_that_may_not_be_created_gives_an_error_with_its_settings(
    admin, site, rig, monkeypatch
):
    async def ignore(*_):
        """A cluster without auto.create.topics.enable ignores the request."""

    monkeypatch.setattr(cluster.Cluster, "auto_create", ignore)
    admin.refusals["shop.work..queue"] = KafkaError.TOPIC_AUTHORIZATION_FAILED
    with pytest.raises(ConfigError, match=rf"work\.\.queue .* --partitions 4 .*ms={WEEK_MS}"):
        site.work.enqueue(1)
    rig.mock.create_topic("shop.work..queue", 4)
    site.work.enqueue(1)
    assert site.stats().ready == 1


def test_too_many_replicas_are_refused_with_the_remedy(admin, site):
    admin.refusals["postroad..catalog"] = KafkaError.INVALID_REPLICATION_FACTOR
    with pytest.raises(ConfigError, match=r"Lower topic\.replication\.factor"):
        site.work.enqueue(1)


def test_a_keyed_task_cannot_change_its_partitions(admin, site):
    site.deploy(key="key", partitions=4)
    declare(site)
    site.deploy(key="key", partitions=8)
    with pytest.raises(ConfigError, match=r"partitions=8, but was created with 4.*new name"):
        declare(site)


def test_remove_deletes_the_queues_topics_and_group_but_not_the_log(admin, site):
    site.deploy(groups={"a": {}})
    site.app.publish(Changed(1, "k"))
    io_thread.run(inspector(site).remove(spec(site, "shop.a")))
    assert set(admin.created) == {"postroad..catalog", "thing"}
    assert admin.deleted_groups == ["shop.a"]
    assert io_thread.run(inspector(site).catalog()).queues == {}


def test_a_deleted_topic_is_created_again_and_an_old_purge_hides_nothing_in_it(admin, site):
    async def purge():
        return [count async for count in inspector(site).purge(spec(site))]

    site.deploy(key="key")
    site.work.enqueue(0, key="k")
    assert io_thread.run(purge()) == [1]
    admin.delete_topics("shop.work..queue")
    assert "shop.work..queue does not exist" in findings(site)["kafka-missing-topic"].evidence
    for n in (1, 2):
        site.work.enqueue(n, key="k")
    assert "shop.work..queue" in admin.created
    work_until(site.app, lambda: 2 in site.done())
    assert site.done() == [1, 2]


def test_a_worker_goes_on_after_its_topics_are_deleted_by_a_removal(admin, site, caplog):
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


def test_a_worker_creates_a_topic_that_was_deleted_by_hand(admin, site, rig, caplog):
    def script():
        site.wait_done([1])
        admin.delete_topics("shop.work..queue")
        until(lambda: "shop.work..queue" in admin.created)
        rig.produce("shop.work..queue", {"value": b'{"n": 2}', "key": b"k"})
        site.wait_done([2])
        return True

    site.deploy(key="key")
    site.work.enqueue(1, key="k")
    work_until(site.app, script)
    assert "The queue shop.work was deleted" in caplog.text


def test_queues_counts_members_and_lag(admin, site):
    site.deploy(concurrency=2, prefetch=2)
    site.work.using(delay="1h").enqueue(0)
    for n in range(5):
        site.work.enqueue(n, script=["wait:go"])
    assert site.stats().consumers == 0
    admin.members["shop.work"] = ["one", "two"]

    def look():
        site.wait_started(2)
        stats = site.stats()
        site.open("go")
        assert (stats.ready, stats.unacked, stats.delayed, stats.consumers) == (3, 2, 1, 2)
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
    admin, site, topic, setting, value, check, severity
):
    declare(site)
    assert set(findings(site)) == {"kafka-one-replica"}
    admin.configs[topic][setting] = value
    found = findings(site)[f"kafka-{check}"]
    assert (found.severity, found.evidence) == (
        severity,
        f"The topic {topic} has {setting}={value}.",
    )


def test_doctor_wants_two_replicas_in_sync(admin, site, rig):
    assert not rig.mock.call("broker_add", 2)
    rig.mock.create_topic("shop.work..queue", 4, replicas=2)
    admin.configs["shop.work..queue"] = {"min.insync.replicas": "1"}
    declare(site)
    assert "shop.work..queue has" in findings(site)["kafka-min-insync"].evidence
    assert "shop.work..queue" not in findings(site)["kafka-one-replica"].evidence


def test_the_command_line_needs_no_store_and_doctor_says_what_it_could_not_check(site, rig):
    assert rig.mock
    site.deploy(groups={"a": {}})
    site.app.publish(Changed(1, "k", ["reject:no"]))
    work_until(site.app, lambda: site.stats("shop.a").dead == 1)
    assert site.json("replay", "shop.a", "--since", "earliest")["count"] == 1
    assert site.json("dead", "redrive", "shop.a", "--all")["count"] == 1
    assert [(q["ready"], q["dead"]) for q in site.json("queues")] == [(2, 0), (0, 0)]
    report = site.cli("doctor", "--window", "0.1s", "--json")
    assert "kafka-settings-hidden" in report.stdout, report.stderr


def test_a_subscription_starts_at_a_given_time(time_index, site):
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


def test_replay_appends_a_time_range_for_one_subscription(time_index, site):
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
