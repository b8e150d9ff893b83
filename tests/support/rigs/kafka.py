"""librdkafka's mock cluster, or the real one whose URL is in POSTROAD_TEST_KAFKA."""

import os
import secrets
from contextlib import closing, contextmanager, suppress
from socket import SHUT_WR
from urllib.parse import urlencode, urlsplit

from confluent_kafka import OFFSET_BEGINNING, Consumer, Producer, TopicPartition
from confluent_kafka.admin import AdminClient

from postroad.backends.kafka.settings import KafkaSettings
from postroad.client import connections as connection
from postroad.core.urls import BrokerURL
from postroad.runtime import io_thread
from tests.support.kafka_mock import PRODUCE, MockCluster
from tests.support.proxy import Proxy
from tests.support.rig import Rig
from tests.support.waiting import TIMEOUT

IN_ORDER = {"sticky.partitioning.linger.ms": 900_000}
"""Many tests expect one sender's unkeyed messages roughly in order, so those share a partition."""
QUICK = {
    # The mock's rebalances take a second less than the session, however soon all have joined.
    "session.timeout.ms": 1_300,
    "heartbeat.interval.ms": 100,
    # It answers an empty fetch only after this long, even if a record comes meanwhile.
    "fetch.wait.max.ms": 30,
    # No less: a producer's first send waits up to a second for the client's own timers.
    "socket.timeout.ms": 3_000,
    "socket.connection.setup.timeout.ms": 2_000,
    "reconnect.backoff.ms": 20,
    "reconnect.backoff.max.ms": 200,
    # It keeps only 5 MiB of a partition.
    "compression.type": "lz4",
}
NEW_PROTOCOL = {
    "group.protocol": "consumer",
    "session.timeout.ms": None,
    "heartbeat.interval.ms": None,
}
_TIMED_WHILE_JOINING = "::test_three_workers_hold_one_rate_smoothly"
"""In the classic protocol the mock rebalances again whenever a member syncs after the leader."""


class Server:
    """Each test has a mock cluster of its own, or a namespace on the real one."""

    @contextmanager
    def rig(self, folder):
        if url := os.environ.get("POSTROAD_TEST_KAFKA"):
            rig = RealRig(url)
            try:
                yield rig
            finally:
                rig.disconnect()
                rig.delete_topics()
        else:
            with MockCluster() as mock, AdvertisedProxy(mock.port) as proxy:
                rig = MockRig(mock, proxy)
                try:
                    yield rig
                finally:
                    rig.disconnect()

    def stop(self):
        pass


class KafkaRig(Rig):
    unknown_stats = ("oldest_age",)

    def __init__(self):
        self._name = f"test-{secrets.token_hex(4)}"

    def topic(self, name):
        return name

    def plain(self, kind, **config):
        """A client that knows nothing of Postroad."""
        return kind(KafkaSettings(BrokerURL(self.url)).admin() | config)

    def produce(self, topic, *records):
        """Each record is a value, or the arguments of `Producer.produce`."""
        producer = self.plain(Producer, partitioner="murmur2_random")
        for record in records:
            fields = record if isinstance(record, dict) else {"value": record}
            producer.produce(self.topic(topic), **fields)
        assert producer.flush(TIMEOUT) == 0

    def read(self, topic):
        """All of its records, in each partition's order."""
        config, topic = {"group.id": self._name, "enable.partition.eof": True}, self.topic(topic)
        with closing(self.plain(Consumer, **config)) as consumer:
            left = set(consumer.list_topics(topic, TIMEOUT).topics[topic].partitions)
            consumer.assign([TopicPartition(topic, n, OFFSET_BEGINNING) for n in left])
            records = []
            while left:
                message = consumer.poll(TIMEOUT)
                if message.error():
                    left.discard(message.partition())
                else:
                    records.append(message)
            return records

    def disconnect(self):
        """Close this process's clients, which would keep reconnecting until they are collected."""
        for each in list(connection._open.values()):
            if self._name in each.url.secret:
                io_thread.run(each.broker.close())


class MockRig(KafkaRig):
    _BY_TIME = "finds no offset for a time"
    _MEMBERS = "cannot describe a group's members"
    stand_in_limits = {  # noqa: RUF012
        "*::test_a_new_subscription_starts_now_at_the_earliest_or_at_a_moment*": _BY_TIME,
        "*::test_replay_appends_a_stretch_of_the_log_under_the_same_ids*": _BY_TIME,
        "*::test_the_command_line_sends_with_the_declared_key*": _BY_TIME,
        "*::test_a_blob_stays_for_the_log_each_subscription_and_a_replay*": _BY_TIME,
        "*::test_queues_counts_what_the_broker_can_tell*": _MEMBERS,
    }

    def __init__(self, mock, proxy):
        super().__init__()
        self.mock = mock
        self.proxy = proxy
        is_timed = _TIMED_WHILE_JOINING in os.environ.get("PYTEST_CURRENT_TEST", "")
        self.url = self.url_with(IN_ORDER | (NEW_PROTOCOL if is_timed else {}))
        self.proxied_url = self.url_with(IN_ORDER, port=proxy.port)

    def url_with(self, query, port=None):
        """None leaves a setting out."""
        query = QUICK | {"client.id": self._name} | query
        given = urlencode({name: value for name, value in query.items() if value is not None})
        return f"kafka://127.0.0.1:{port or self.mock.port}?{given}"

    def refusing_writes(self):
        return self.mock.refusing(PRODUCE)

    def crashed(self):
        return self.mock.down()


class RealRig(KafkaRig):
    """Its tests of faults skip: the cluster is not ours to break, and clients bypass a proxy."""

    def __init__(self, url):
        super().__init__()
        parts = urlsplit(url)
        query = "&".join(filter(None, [urlencode(IN_ORDER), parts.query]))
        self.url = f"kafka://{parts.netloc}/{self._name}?{query}"

    def topic(self, name):
        return f"{self._name}...{name}"

    def __getattr__(self, name):
        if name in ("mock", "proxied_url", "url_with"):
            self.crashed()
        raise AttributeError(name)

    def crashed(self):
        import pytest

        pytest.skip("faults cannot be injected into a real cluster")

    refusing_writes = crashed

    def delete_topics(self):
        admin = self.plain(AdminClient)
        topics = admin.list_topics(timeout=30).topics
        if ours := [name for name in topics if name.startswith(self.topic(""))]:
            for deletion in admin.delete_topics(ours).values():
                deletion.result()


class AdvertisedProxy(Proxy):
    """Clients connect to the address that a broker advertises, so this puts its own in there."""

    def _pump(self, source, sink):
        theirs, ours = (b"127.0.0.1" + port.to_bytes(4) for port in (self._target_port, self.port))
        with suppress(OSError):
            while data := source.recv(65_536):
                if source not in self._muted:
                    sink.sendall(data.replace(theirs, ours))
        if source not in self._muted:
            with suppress(OSError):
                sink.shutdown(SHUT_WR)
