"""Errors that a real node does not give on demand, injected by librdkafka's mock cluster."""

from types import SimpleNamespace

import pytest
from confluent_kafka import KafkaError

from postroad.backends.kafka.layout import KafkaLayout, PartitionId
from postroad.core.errors import Unavailable
from postroad.runtime import io_thread
from tests.support.kafka_mock import LIST_OFFSETS, OFFSET_COMMIT, PRODUCE, MockCluster
from tests.support.kafka_port import QUEUE, broker_of, send
from tests.support.site import Site
from tests.support.waiting import until

MAX_IN_FLIGHT = 5


@pytest.fixture
def mock():
    with MockCluster() as mock:
        layout = KafkaLayout("")
        for topic in (layout.catalog, layout.backup, *layout.owned_by(QUEUE, 1)):
            mock.create_topic(topic.name, topic.partitions)
        yield mock


@pytest.fixture
def site(mock, tmp_path):
    url = f"kafka://{mock.address}?batch.num.messages=1&fetch.wait.max.ms=30"
    with Site(SimpleNamespace(url=url), tmp_path) as site:
        yield site
        io_thread.run(broker_of(site).close())


def stored(site):
    ends = broker_of(site)._cluster.ends([PartitionId("shop.q..queue", 0)])
    return sum(io_thread.run(ends).values())


def test_nothing_is_delivered_until_its_claim_is_committed(site, mock, join, caplog):
    send(site, ["k"])
    with mock.refusing(OFFSET_COMMIT, KafkaError.UNKNOWN):
        client = join()
        until(lambda: client.fetch() or "will be tried again" in caplog.text)
        assert client.fetch() == []
    assert until(client.fetch) == ["m0"]
    assert (client.got[0].crashes, client.got[0].redelivered) == (0, False)


def test_the_producer_stops_at_a_record_that_fails_so_that_none_overtakes_it(site, mock):
    send(site, ["k"])
    mock.fail_next(PRODUCE, KafkaError.UNKNOWN)
    with pytest.raises(Unavailable):
        send(site, ["k"] * 50)
    # The mock stores the requests that were already in flight. Kafka would refuse them, because of
    # the gap in their sequence numbers.
    assert stored(site) <= 1 + MAX_IN_FLIGHT
    assert send(site, ["k"]) == {}


def test_a_lookup_is_retried_while_a_partition_has_no_leader(site, mock):
    send(site, ["k"])
    mock.fail_next(LIST_OFFSETS, *[KafkaError.OFFSET_NOT_AVAILABLE] * 4)
    assert stored(site) == 1
