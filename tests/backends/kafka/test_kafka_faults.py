"""Failures that are particular to Kafka: rebalances, elections, refusals and expiry."""

import os
import threading
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import closing, suppress

import pytest
from confluent_kafka import KafkaError

from postroad.backends.kafka import consumer
from postroad.backends.kafka.group_offsets import GroupOffsets
from postroad.backends.kafka.layout import PartitionId
from postroad.backends.kafka.settings import KafkaSettings
from postroad.core.envelope import Envelope, Outgoing
from postroad.core.errors import ConfigError, InvalidPayload, Unavailable
from postroad.core.outcomes import Ack, Dead
from postroad.core.specs import EventSpec, QueueSpec
from postroad.core.urls import BrokerURL
from postroad.ports.broker import ConsumerSpec, Credit
from postroad.runtime import io_thread
from tests.support.inline import work_until
from tests.support.kafka_mock import (
    FIND_COORDINATOR,
    JOIN_GROUP,
    LIST_OFFSETS,
    OFFSET_COMMIT,
    PRODUCE,
)
from tests.support.rigs.kafka import NEW_PROTOCOL
from tests.support.scenario import Scenario
from tests.support.waiting import until

pytestmark = pytest.mark.on("kafka")

QUEUE = QueueSpec("shop.q", key="key", ordered=True, partitions=4)
PARTITION = PartitionId("topic", 0)
ONE_BY_ONE = {"batch.num.messages": 1}
MAX_IN_FLIGHT = 5


def broker_of(site):
    return site.app._registry.connection().broker


def send(site, keys, destination=QUEUE):
    """Send one message for each key. Its body is its index."""
    envelopes = [
        Envelope(f"m{n}", destination.name, key, "tid", None, 1e9, b"%d" % n)
        for n, key in enumerate(keys)
    ]
    return io_thread.run(broker_of(site).send([Outgoing(destination, each) for each in envelopes]))


class PortConsumer:
    """Drives a consumer through the broker port, as a worker would, and keeps its deliveries."""

    def __init__(self, broker, queue, ack_first):
        async def open_consumer():
            await broker.declare([queue])
            return broker.consumer([ConsumerSpec(queue, 30, ack_first)], self)

        self.consumer, self.queue, self.got = io_thread.run(open_consumer()), queue, []

    def wake(self):
        """The tests poll, so they need no waking."""

    def lost(self, deliveries):
        raise AssertionError(f"lost {deliveries}")

    def fetch(self):
        credit = Credit(self.queue.name, 100, 2**20, 100)
        self.got += io_thread.run(self.consumer.settle_and_fetch([], [credit]))
        return [delivery.envelope.id for delivery in self.got]

    def settle(self, *outcomes):
        io_thread.run(self.consumer.settle_and_fetch(outcomes, []))

    def error(self):
        try:
            self.fetch()
        except (ConfigError, Unavailable) as error:
            return error


@pytest.fixture
def join(site):
    clients = []

    def join(queue=QUEUE, ack_first=False):
        clients.append(PortConsumer(broker_of(site), queue, ack_first))
        return clients[-1]

    yield join
    for client in clients:
        io_thread.run(client.consumer.close())


def test_a_handler_three_times_the_poll_interval_starts_once(site, rig):
    site.deploy(url=rig.url_with({"max.poll.interval.ms": 1_300}), lease=2)
    site.work.enqueue(1, script=["sleep:3.9"])
    work_until(site.app, site.done)
    assert [run.redelivered for run in site.runs()] == [False]
    assert site.stats().ready == 0


def test_more_keys_run_at_once_than_there_are_partitions(site, rig, join):
    rig.mock.create_topic("shop.q..queue", 1)
    send(site, [f"k{n % 20}" for n in range(40)])
    client = join()
    assert until(lambda: len(client.fetch()) >= 20 and client.fetch()) == [
        f"m{n}" for n in range(20)
    ]


@pytest.mark.parametrize("protocol", [{}, NEW_PROTOCOL], ids=["classic", "consumer"])
def test_a_new_member_gets_partitions_but_no_key_that_still_runs(site, rig, join, protocol):
    site.deploy(url=rig.url_with(protocol))
    keys = [f"k{n}" for n in range(16)]
    send(site, keys * 2)
    old = join()
    until(lambda: len(old.fetch()) == 16)
    new = join()
    assignment = new.consumer._queues[QUEUE.name]._assignment
    until(lambda: (new.fetch(), old.fetch()) and any(each.position for each in assignment.owned))
    assert (len(old.fetch()), new.fetch()) == (16, [])
    old.settle(*map(Ack, old.got))
    until(lambda: len(old.fetch() + new.fetch()) >= 32)
    assert new.got
    assert sorted(old.fetch() + new.fetch()) == sorted(f"m{n}" for n in range(32))
    assert not any(delivery.redelivered for delivery in old.got + new.got)


def test_nothing_is_delivered_until_its_claim_is_committed(site, rig, join, caplog):
    send(site, ["k"])
    with rig.mock.refusing(OFFSET_COMMIT, KafkaError.UNKNOWN):
        client = join()
        until(lambda: client.fetch() or "will be tried again" in caplog.text)
        assert client.fetch() == []
    assert until(client.fetch) == ["m0"]
    assert (client.got[0].crashes, client.got[0].redelivered) == (0, False)


def test_the_producer_stops_at_a_record_that_fails_so_that_none_overtakes_it(site, rig):
    site.deploy(url=rig.url_with(ONE_BY_ONE))
    send(site, ["k"])
    rig.mock.fail_next(PRODUCE, KafkaError.UNKNOWN)
    with pytest.raises(Unavailable):
        send(site, ["k"] * 50)
    # The mock stores the requests that were already in flight. Kafka would refuse them, because of
    # the gap in their sequence numbers.
    assert len(rig.read("shop.q..queue")) <= 1 + MAX_IN_FLIGHT
    assert send(site, ["k"]) == {}


def test_a_record_that_is_too_large_for_its_topic_is_refused_alone(site, rig):
    site.deploy(url=rig.url_with(ONE_BY_ONE))
    send(site, ["k"])
    rig.mock.fail_next(PRODUCE, 0, KafkaError.MSG_SIZE_TOO_LARGE)
    refused = send(site, ["k"] * 20)
    assert list(refused) == [1]
    assert isinstance(refused[1], InvalidPayload)
    assert "max.message.bytes" in str(refused[1])
    assert {int(record.value()) for record in rig.read("shop.q..queue")} == set(range(20)) - {1}


def test_a_send_without_permission_names_the_remedy(site, rig):
    site.work.enqueue(0)
    rig.mock.fail_next(PRODUCE, KafkaError.TOPIC_AUTHORIZATION_FAILED)
    with pytest.raises(ConfigError, match=r"shop\.work\.\.queue.*permissions"):
        site.work.enqueue(1)
    site.work.enqueue(2)
    assert site.stats().ready == 2


def test_a_consumer_that_may_not_join_says_so_until_it_may(site, rig, join):
    send(site, ["k"])
    with rig.mock.refusing(JOIN_GROUP, KafkaError.GROUP_AUTHORIZATION_FAILED):
        client = join()
        assert "permissions" in str(until(client.error))
    until(lambda: not client.error() and client.got)


def test_an_idle_consumer_says_that_the_cluster_is_out_of_reach(rig, join):
    client = join()
    client.fetch()
    with rig.crashed():
        assert isinstance(until(client.error), Unavailable)
    until(lambda: not client.error())


def test_a_lookup_is_retried_while_a_partition_has_no_leader(site, rig):
    site.work.enqueue(1)
    rig.mock.fail_next(LIST_OFFSETS, *[KafkaError.OFFSET_NOT_AVAILABLE] * 4)
    assert site.stats().ready == 1


def test_work_goes_on_in_order_when_leaders_and_the_coordinator_move(site, rig):
    def move_midway():
        site.wait_started(n=10)
        for number in range(4):
            assert not rig.mock.call("partition_set_leader", b"shop.work..queue", number, 2)
        assert not rig.mock.call("coordinator_set", b"group", b"shop.work", 2)
        for n in range(20, 40):
            site.work.enqueue(n, key=f"k{n % 5}")
        site.open("go")
        site.wait_done(range(40))
        return True

    site.deploy(key="key")
    assert not rig.mock.call("broker_add", 2)
    rig.mock.create_topic("shop.work..queue", 4, replicas=2)
    assert not rig.mock.call("coordinator_set", b"group", b"shop.work", 1)
    for n in range(20):
        site.work.enqueue(n, key=f"k{n % 5}", script=["wait:go"] * (n == 10))
    work_until(site.app, move_midway)
    site.assert_key_order()
    assert len(site.runs()) == 40


def test_records_that_expired_unhandled_are_counted_in_the_log(site, rig, join, caplog):
    rig.mock.create_topic("shop.q..queue", 1)
    send(site, ["k"])
    first = join()
    until(first.fetch)
    first.settle(Ack(first.got[0]))
    io_thread.run(first.consumer.close())
    for _ in range(3):
        send(site, ["k"])
    rig.mock.expire("shop.q..queue", 0, before=3)
    assert site.stats("shop.q").ready == 1
    until(join().fetch)
    assert "2 records of partition 0 of shop.q..queue expired" in caplog.text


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
    io_thread.run(client.consumer.close())
    assert site.stats("shop.q").dead == 1


def test_the_largest_message_still_fits_as_a_dead_letter(site, rig):
    site.deploy(attempts=1)
    pad = os.urandom((rig.features.max_body_bytes - 9_000) // 2).hex()
    site.work.enqueue(1, script=["reject:" + "é" * 4_000], pad=pad)
    work_until(site.app, lambda: site.stats().dead)
    assert site.stats().ready == 0


@pytest.fixture
def groups(rig):
    rig.mock.create_topic(PARTITION.topic, 1)
    with closing(GroupOffsets(KafkaSettings(BrokerURL(rig.url)))) as groups:
        yield groups


def test_offsets_can_be_read_and_written_however_often_a_request_is_cut_off(rig, groups):
    async def is_stored(offset):
        with suppress(Unavailable):
            await groups.commit("g", {PARTITION: (offset, "note")})
            return await groups.committed("g", [PARTITION]) == {PARTITION: (offset, "note")}

    for offset in range(40):
        under_way = [io_thread.submit(groups.committed("g", [PARTITION])) for _ in range(5)]
        wait(under_way, return_when=FIRST_COMPLETED)
        with rig.crashed():
            pass
        until(lambda offset=offset: io_thread.run(is_stored(offset)))


def test_a_group_that_may_not_be_read_names_the_remedy_until_it_may(rig, groups):
    def answer():
        try:
            return io_thread.run(groups.committed("g", [PARTITION]))
        except (ConfigError, Unavailable) as error:
            return str(error)

    with rig.mock.refusing(FIND_COORDINATOR, KafkaError.GROUP_AUTHORIZATION_FAILED):
        until(lambda: "permissions" in answer())
    until(lambda: answer() == {})


def test_many_groups_do_not_keep_a_client_each(groups):
    def clients():
        return sum(thread.name == "postroad-kafka" for thread in threading.enumerate())

    before = clients()
    for n in range(40):
        io_thread.run(groups.commit(f"g{n}", {PARTITION: (n, "")}))
    assert io_thread.run(groups.committed("g1", [PARTITION])) == {PARTITION: (1, "")}
    until(lambda: clients() <= before + 16)
