"""Consumer groups: slow rebalances, the brokers' own session, and commits that expire."""

import json
import logging
import signal

import confluent_kafka
import pytest
from confluent_kafka import KafkaException, TopicCollection
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource

from postroad.backends import create_broker
from postroad.backends.kafka import consumer
from postroad.backends.kafka.member import GroupMember
from postroad.core.errors import ConfigError
from postroad.core.outcomes import Ack, Release
from postroad.core.specs import EventSpec, QueueSpec
from postroad.core.urls import BrokerURL
from tests.support.inline import work_until
from tests.support.kafka_port import QUEUE, send
from tests.support.rigs.kafka import NEW_PROTOCOL, results
from tests.support.waiting import TIMEOUT, until

pytestmark = pytest.mark.on("kafka")

EVENT = EventSpec("thing.changed", "thing", partitions=1)


def group_state(rig, queue="shop.work"):
    (group,) = results(rig.admin.describe_consumer_groups([rig.named(queue)]))
    return group.state.name, len(group.members)


def expire_commits(rig, queue):
    """Delete the queue's groups, as Kafka does when they have had no members for a week."""

    def are_gone():
        listing = rig.admin.list_consumer_groups().result(TIMEOUT).valid
        groups = [each.group_id for each in listing if each.group_id.startswith(rig.named(queue))]
        try:
            return not groups or results(rig.admin.delete_consumer_groups(groups))
        except KafkaException:
            return False  # The last member has not left yet.

    until(are_gone)


@pytest.mark.parametrize("timeout_ms", [10_000, 3_000], ids=["in time", "timed out"])
def test_a_commit_that_waits_through_a_rebalance_costs_no_partition(
    site, rig, monkeypatch, timeout_ms
):
    """A frozen member keeps the group waiting, while another has outcomes to commit."""
    lost, commits, sent = [], [], []
    on_revoke, commit = GroupMember._on_revoke, GroupMember.commit

    def watched_revoke(self, client, partitions):
        lost.append(len(partitions) == len(self._tokens))
        on_revoke(self, client, partitions)

    async def watched_commit(self, offsets):
        is_stored = False
        try:
            return (is_stored := await commit(self, offsets))
        finally:
            commits.append(is_stored)

    def send_one():
        sent.append(len(sent))
        site.work.enqueue(sent[-1], key=f"k{sent[-1] % 20}")

    def script():
        frozen = site.worker()
        until(lambda: group_state(rig) == ("STABLE", 2))
        leaving = site.worker()
        until(lambda: group_state(rig) == ("STABLE", 3))
        frozen.send_to_group(signal.SIGSTOP)
        leaving.send_to_group(signal.SIGTERM)
        until(lambda: group_state(rig)[0] == "PREPARING_REBALANCING")
        commits.clear()
        until(lambda: send_one() or False in commits)
        site.wait_done(sent)
        assert True not in lost
        return True

    monkeypatch.setattr(GroupMember, "_on_revoke", watched_revoke)
    monkeypatch.setattr(GroupMember, "commit", watched_commit)
    timing = {"session.timeout.ms": 6_000, "socket.timeout.ms": timeout_ms}
    site.deploy(url=rig.url_with(timing), key="key", partitions=6)
    send_one()
    work_until(site.app, lambda: site.done() and script())
    site.assert_key_order()
    assert len(site.runs()) == len(sent)


@pytest.mark.parametrize("version", ["2.6.1", "2.12.2"])
def test_an_old_client_is_refused(rig, monkeypatch, version):
    monkeypatch.setattr(confluent_kafka, "__version__", version)
    with pytest.raises(ConfigError, match=r"2\.13 or later, and 2\.\d+\.\d is installed"):
        create_broker(BrokerURL(rig.url))


def test_a_keys_next_claim_shares_a_commit_with_the_ack_before_it(site, monkeypatch):
    """Commits limit the speed of one key, so there must not be two for each message."""
    commits, commit = [], GroupMember.commit

    def counted(self, offsets):
        commits.append(offsets)
        return commit(self, offsets)

    monkeypatch.setattr(GroupMember, "commit", counted)
    site.deploy(key="key", kind="async")
    with site.app.batch():
        for n in range(200):
            site.work.enqueue(n, key="k")
    work_until(site.app, lambda: len(site.done()) == 200)
    assert 200 <= len(commits) < 250


def test_a_worker_warns_of_a_session_that_outlasts_its_lease_and_the_remedy_works(site, rig):
    site.deploy(url=rig.url_with(NEW_PROTOCOL), lease=2, tasks={"other": {"lease": 3}})
    entry = ConfigEntry(
        "consumer.session.timeout.ms", "2000", incremental_operation=AlterConfigOpType.SET
    )
    change = ConfigResource("group", rig.named("shop.work"), incremental_configs=[entry])
    results(rig.admin.incremental_alter_configs([change]))
    site.work.enqueue(1, script=["wait:go"])
    doomed = site.worker()
    site.wait_started()
    doomed.kill()
    site.open("go")
    worker = site.worker()
    until(site.done, timeout=35)
    until(lambda: "shop.other has a lease of 3 s" in worker.log)
    assert "only after 45 s" in worker.log
    assert "shop.work has a lease" not in worker.log


@pytest.mark.parametrize(
    ("queue", "destination"),
    [(QUEUE, QUEUE), (QueueSpec("shop.q", (EVENT,)), EVENT)],
    ids=["task", "subscription"],
)
def test_handled_messages_do_not_run_again_when_the_commits_have_expired(
    site, rig, join, queue, destination
):
    first = join(queue)
    send(site, ["a", "b", "c"], destination)
    until(lambda: len(first.fetch()) == 3)
    first.settle(*(Ack(each) for each in first.got if each.envelope.key != "b"))
    first.settle(*(Release(each) for each in first.got if each.envelope.key == "b"))
    first.close()
    expire_commits(rig, "shop.q")
    send(site, ["d"], destination)
    assert site.stats("shop.q").ready == 2
    second = join(queue)
    until(lambda: len(second.fetch()) >= 2)
    assert sorted(each.envelope.key for each in second.got) == ["b", "d"]


def test_a_worker_that_is_killed_has_backed_its_commits_up(site, rig):
    site.work.enqueue(1)
    doomed = site.extended_worker("""
        from postroad.backends.kafka import consumer
        consumer._BACKUP_INTERVAL = 0.1
    """)
    site.wait_done([1])

    def backed_up_offsets():
        return [json.loads(each.value())["commit"][0] for each in rig.read("postroad..commits")]

    until(lambda: "postroad..commits" in rig.topics() and 1 in backed_up_offsets())
    doomed.kill()
    expire_commits(rig, "shop.work")
    site.work.enqueue(2)
    site.burst()
    assert site.done() == [1, 2]
    assert rig.config("postroad..commits")["cleanup.policy"] == "compact"


def test_a_backup_hides_nothing_in_a_topic_that_was_created_again(site, rig, join):
    first = join()
    send(site, ["k"])
    until(first.fetch)
    first.settle(Ack(first.got[0]))
    first.close()
    assert rig.read("postroad..commits")
    rig.delete_topic("shop.q..queue")
    rig.create_topic("shop.q..queue", 4)
    expire_commits(rig, "shop.q")
    rig.produce("shop.q..queue", *[{"key": b"k", "value": b"{}"}] * 2)
    assert site.stats("shop.q").ready == 2


def test_a_worker_that_may_not_use_the_backup_warns_once_and_works(site, rig, caplog, monkeypatch):
    monkeypatch.setattr(consumer, "_BACKUP_INTERVAL", 0.05)
    site.work.enqueue(1)
    with rig.denied("all", prefix="postroad..commits"), caplog.at_level(logging.WARNING):
        work_until(site.app, lambda: site.done() and "not backed up" in caplog.text)
        assert site.stats().ready == 0
    assert caplog.text.count("not backed up") == 1


def test_a_copy_in_the_first_format_still_opens(site, rig):
    send(site, ["k"] * 3)
    topic, partition = rig.named("shop.q..queue"), rig.read("shop.q..queue")[0].partition()
    (described,) = results(rig.admin.describe_topics(TopicCollection([topic])))
    key = f'["{rig.named("shop.q")}","{topic}",{partition}]'
    value = f'{{"topic_id":"{described.topic_id}","commit":[2,""]}}'
    rig.create_topic("postroad..commits", 1)
    rig.produce("postroad..commits", b"not ours", {"key": key, "value": value})
    assert site.stats("shop.q").ready == 1
