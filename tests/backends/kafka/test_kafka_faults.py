"""Failures that are particular to Kafka: refusals, lost connections and expired records."""

import os
import threading
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import closing, suppress

import pytest
from confluent_kafka import TopicPartition

from postroad.backends.kafka import consumer, queue_consumer
from postroad.backends.kafka.group_offsets import GroupOffsets
from postroad.backends.kafka.layout import PartitionId
from postroad.backends.kafka.settings import KafkaSettings
from postroad.core.errors import ConfigError, InvalidPayload, Unavailable
from postroad.core.outcomes import Ack, Dead
from postroad.core.specs import EventSpec, QueueSpec
from postroad.core.urls import BrokerURL
from postroad.runtime import io_thread
from tests.support.inline import work_until
from tests.support.kafka_port import QUEUE, broker_of, send
from tests.support.rigs.kafka import NEW_PROTOCOL, results
from tests.support.scenario import Scenario
from tests.support.waiting import until

pytestmark = pytest.mark.on("kafka")


def test_a_handler_three_times_the_poll_interval_starts_once(site, rig):
    site.deploy(url=rig.url_with({"max.poll.interval.ms": 1_500}))
    site.work.enqueue(1, script=["sleep:4.5"])
    work_until(site.app, site.done)
    assert [run.redelivered for run in site.runs()] == [False]
    assert site.stats().ready == 0


def test_more_keys_run_at_once_than_there_are_partitions(site, rig, join):
    rig.create_topic("shop.q..queue", 1)
    send(site, [f"k{n % 20}" for n in range(40)])
    client = join()
    assert until(lambda: len(client.fetch()) >= 20 and client.fetch()) == [
        f"m{n}" for n in range(20)
    ]


@pytest.mark.parametrize("protocol", [{}, NEW_PROTOCOL], ids=["classic", "consumer"])
def test_a_new_member_gets_partitions_but_no_key_that_still_runs(site, rig, join, protocol):
    # A session that ended early would give the new member's partitions back to the old one.
    site.deploy(url=rig.url_with({"session.timeout.ms": 30_000} | protocol))
    keys = [f"k{n}" for n in range(16)]
    send(site, keys * 2)
    old = join()
    until(lambda: len(old.fetch()) == 16)
    new = join()
    assignment = new.consumer._queues["shop.q"]._assignment
    until(lambda: (new.fetch(), old.fetch()) and any(each.position for each in assignment.owned))
    assert (len(old.fetch()), new.fetch()) == (16, [])
    old.settle(*map(Ack, old.got))
    until(lambda: len(old.fetch() + new.fetch()) >= 32)
    assert new.got
    assert sorted(old.fetch() + new.fetch()) == sorted(f"m{n}" for n in range(32))
    assert not any(delivery.redelivered for delivery in old.got + new.got)


@pytest.mark.parametrize(("batch", "large"), [(1, 1), (100, 1), (2, 0)])
def test_a_record_that_is_too_large_for_its_topic_is_refused_alone(site, rig, batch, large):
    """The broker refuses the whole request, and would take a new producer's next one."""
    rig.create_topic("shop.q..queue", 1, {"max.message.bytes": "10000"})
    site.deploy(url=rig.url_with({"batch.num.messages": batch}))
    refused = send(site, ["k" * (20_000 if n == large else 1) for n in range(20)])
    assert list(refused) == [large]
    assert isinstance(refused[large], InvalidPayload)
    assert "max.message.bytes" in str(refused[large])
    firsts = dict.fromkeys(int(record.value()) for record in rig.read("shop.q..queue"))
    assert list(firsts) == [n for n in range(20) if n != large]


def test_a_send_without_permission_names_the_remedy(site, rig):
    site.work.enqueue(0)
    with rig.denied("write"), pytest.raises(ConfigError, match=r"shop\.work\.\.queue.*permissions"):
        site.work.enqueue(1)
    site.work.enqueue(2)
    assert site.stats().ready == 2


def test_a_consumer_that_may_not_join_says_so_until_it_may(site, rig, join):
    send(site, ["k"])
    with rig.denied("read", "group", "shop"):
        client = join()
        assert "permissions" in str(until(client.error))
    until(lambda: not client.error() and client.got)


def test_an_idle_consumer_says_that_the_cluster_is_out_of_reach(site, rig, join):
    io_thread.run(broker_of(site).declare([QUEUE]))  # This can outlast the timeout below.
    site.deploy(url=rig.url_with({"socket.timeout.ms": 3_000}))
    client = join()
    client.fetch()
    with rig.crashed():
        assert isinstance(until(client.error), Unavailable)
    until(lambda: not client.error())


def test_records_that_expired_unhandled_are_counted_in_the_log(site, rig, join, caplog):
    rig.create_topic("shop.q..queue", 1)
    send(site, ["k"])
    first = join()
    until(first.fetch)
    first.settle(Ack(first.got[0]))
    first.close()
    for _ in range(3):
        send(site, ["k"])
    results(rig.admin.delete_records([TopicPartition(rig.named("shop.q..queue"), 0, 3)]))
    assert site.stats("shop.q").ready == 1
    until(join().fetch)
    assert f"2 records of partition 0 of {rig.named('shop.q..queue')} expired" in caplog.text


def test_events_that_expire_before_the_first_worker_starts_are_counted_in_the_log(
    site, rig, join, caplog
):
    event = EventSpec("thing.changed", "thing", partitions=1, retention=1)
    queue = QueueSpec("shop.q", (event,))
    send(site, ["k"], event)  # This one is from before the subscription, so it is not missed.
    io_thread.run(broker_of(site).declare([queue]))
    send(site, ["k"] * 3, event)
    until(lambda: site.stats("shop.q").ready == 0)
    late = join(queue)
    until(lambda: late.fetch() or "expired" in caplog.text)
    assert late.got == []
    assert f"3 records of partition 0 of {rig.named('thing')} expired" in caplog.text


def test_a_burst_with_nothing_to_run_is_drained_only_after_it_has_logged_what_expired(
    site, rig, join, caplog, monkeypatch
):
    monkeypatch.setattr(queue_consumer, "_JOIN_TIME", 3_600)  # A busy machine may join slowly.
    rig.create_topic("shop.q..queue", 1)
    send(site, ["k"])
    results(rig.admin.delete_records([TopicPartition(rig.named("shop.q..queue"), 0, 1)]))
    late = join()
    until(lambda: late.fetch() or io_thread.run(late.consumer.is_drained(0)))
    assert f"1 record of partition 0 of {rig.named('shop.q..queue')} expired" in caplog.text


def test_an_event_that_another_deploy_has_just_subscribed_to_is_kept(site, rig, join, monkeypatch):
    monkeypatch.setattr(consumer, "_WATCH_INTERVAL", 3_600)
    old, added = EventSpec("a.old", "log"), EventSpec("a.added", "log")
    client = join(QueueSpec("shop.s", (old,)))
    send(site, ["k"], old)
    until(client.fetch)
    newer = Scenario(site.folder, f"{rig.url}&client.software.version=2")
    io_thread.run(broker_of(newer).declare([QueueSpec("shop.s", (old, added))]))
    send(newer, ["k"], added)
    send(newer, ["k"], old)
    until(lambda: client.fetch() and [d.envelope.name for d in client.got].count("a.old") == 2)
    assert [delivery.envelope.name for delivery in client.got] == ["a.old", "a.added", "a.old"]


def test_a_repeated_outcome_of_a_message_acked_on_receipt_makes_one_dead_letter(site, join):
    queue = QueueSpec("shop.q")
    send(site, [None], queue)
    client = join(queue, ack_first=True)
    until(client.fetch)
    outcome = Dead(client.got[0], "error", "", 1)
    client.settle(outcome)
    client.settle(outcome)
    client.close()
    assert site.stats("shop.q").dead == 1


def test_the_largest_message_still_fits_as_a_dead_letter(site, rig):
    site.deploy(attempts=1)
    pad = os.urandom((rig.features.max_body_bytes - 9_000) // 2).hex()
    site.work.enqueue(1, script=["reject:" + "é" * 4_000], pad=pad)
    work_until(site.app, lambda: site.stats().dead)
    assert site.stats().ready == 0


@pytest.fixture
def partition(rig):
    rig.create_topic("topic", 1)
    return PartitionId(rig.named("topic"), 0)


@pytest.fixture
def groups(rig):
    url = rig.url_with({"socket.timeout.ms": 3_000}, port=rig.proxy.port)
    with closing(GroupOffsets(KafkaSettings(BrokerURL(url)))) as groups:
        yield groups


def test_offsets_can_be_read_and_written_however_often_a_request_is_cut_off(rig, groups, partition):
    async def is_stored(offset):
        with suppress(Unavailable):
            await groups.commit("g", {partition: (offset, "note")})
            return await groups.committed("g", [partition]) == {partition: (offset, "note")}

    for offset in range(20):
        under_way = [io_thread.submit(groups.committed("g", [partition])) for _ in range(5)]
        wait(under_way, return_when=FIRST_COMPLETED)
        rig.proxy.cut()
        until(lambda offset=offset: io_thread.run(is_stored(offset)))


def test_a_group_that_may_not_be_read_names_the_remedy_until_it_may(rig, groups, partition):
    def answer():
        try:
            return io_thread.run(groups.committed(rig.named("g"), [partition]))
        except (ConfigError, Unavailable) as error:
            return str(error)

    with rig.denied("all", "group"):
        until(lambda: "permissions" in answer())
    until(lambda: answer() == {})


def test_many_groups_do_not_keep_a_client_each(site, partition):
    def clients():
        return sum(thread.name == "postroad-kafka" for thread in threading.enumerate())

    groups, before = broker_of(site)._cluster.groups, clients()
    for n in range(24):
        io_thread.run(groups.commit(f"g{n}", {partition: (n, "")}))
    assert io_thread.run(groups.committed("g1", [partition])) == {partition: (1, "")}
    until(lambda: clients() <= before + 16)
