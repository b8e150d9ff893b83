"""A private Kafka node, with a namespace for each test."""

import secrets
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from socket import SHUT_WR
from tempfile import TemporaryDirectory
from urllib.parse import urlencode

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaException, Producer, TopicPartition
from confluent_kafka.admin import (
    AclBinding,
    AclBindingFilter,
    AdminClient,
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    NewTopic,
)

from postroad.client import connections
from postroad.core.errors import ConfigError
from postroad.runtime import io_thread
from tests.support.kafka_node import Node
from tests.support.proxy import Proxy
from tests.support.rig import Rig
from tests.support.waiting import TIMEOUT, until

IN_ORDER = {"sticky.partitioning.linger.ms": 900_000}
"""Many tests expect one sender's unkeyed messages roughly in order, so those share a partition."""
QUICK = {
    # Leases in tests are a few seconds, and a killed worker should be noticed as soon.
    "session.timeout.ms": 1_500,
    "heartbeat.interval.ms": 100,
    # No less: a producer's first send waits up to a second for the client's own timers.
    "socket.timeout.ms": 3_000,
    "socket.connection.setup.timeout.ms": 2_000,
    "reconnect.backoff.ms": 20,
    "reconnect.backoff.max.ms": 200,
}
NEW_PROTOCOL = {
    "group.protocol": "consumer",
    "session.timeout.ms": None,
    "heartbeat.interval.ms": None,
}
_PROPERTIES = {
    # Everything is allowed until a test calls `denied`.
    "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
    "allow.everyone.if.no.acl.found": "true",
    "group.consumer.min.heartbeat.interval.ms": 100,
    "group.consumer.heartbeat.interval.ms": 100,
    "group.consumer.min.session.timeout.ms": 1_000,
    # By default, expired records are deleted only every 5 minutes. A test that wrongly needs them
    # would then fail rarely, instead of always.
    "log.initial.task.delay.ms": 0,
    "log.retention.check.interval.ms": 500,
}


class Server:
    def __init__(self, properties=(), classes=None):
        self._folder = TemporaryDirectory(prefix="postroad-kafka-")
        self.node = Node(Path(self._folder.name), _PROPERTIES | dict(properties))
        self.node.classes = classes
        try:
            self.node.start()
        except BaseException:
            self.stop()
            raise

    @contextmanager
    def rig(self, folder):
        with AdvertisedProxy(self.node.port) as proxy, closing(KafkaRig(self.node, proxy)) as rig:
            yield rig

    def stop(self):
        self.node.kill()
        self._folder.cleanup()


class KafkaRig(Rig):
    """Its methods take the names of topics and groups without the namespace."""

    unknown_stats = ("oldest_age",)
    refusals = (ConfigError, TimeoutError)

    def __init__(self, node, proxy):
        self.node = node
        self.proxy = proxy
        self._namespace = f"test-{secrets.token_hex(4)}"
        self.url = self.url_with(IN_ORDER)
        self.proxied_url = self.url_with(IN_ORDER, port=proxy.port)
        self.admin = self.plain(AdminClient)

    def close(self):
        # This process's clients would keep reconnecting until they are collected.
        for each in list(connections._open.values()):
            if self._namespace in each.url.secret:
                io_thread.run(each.broker.close())
        if topics := [self.named(name) for name in self.topics()]:
            results(self.admin.delete_topics(topics))
        del self.admin

    def url_with(self, query, port=None):
        """None leaves a setting out."""
        given = {name: value for name, value in (QUICK | query).items() if value is not None}
        return f"kafka://127.0.0.1:{port or self.node.port}/{self._namespace}?{urlencode(given)}"

    def named(self, name):
        """What Kafka calls this topic or group."""
        return f"{self._namespace}...{name}"

    def plain(self, kind, **config):
        """A client that knows nothing of Postroad."""
        quiet = {"log_level": 0, "reconnect.backoff.max.ms": 200}
        return kind({"bootstrap.servers": self.node.address} | quiet | config)

    def topics(self):
        """The number of partitions of each topic."""
        return {
            name.removeprefix(self.named("")): len(topic.partitions)
            for name, topic in self.admin.list_topics(timeout=TIMEOUT).topics.items()
            if name.startswith(self.named(""))
        }

    def create_topic(self, topic, partitions, config=()):
        new = NewTopic(self.named(topic), partitions, config=dict(config))
        results(self.admin.create_topics([new]))
        until(lambda: topic in self.topics())

    def delete_topic(self, topic):
        results(self.admin.delete_topics([self.named(topic)]))
        until(lambda: topic not in self.topics())

    def config(self, topic):
        (entries,) = results(
            self.admin.describe_configs([ConfigResource("topic", self.named(topic))])
        )
        return {name: entry.value for name, entry in entries.items()}

    def configure(self, topic, name, value):
        entry = ConfigEntry(name, value, incremental_operation=AlterConfigOpType.SET)
        change = ConfigResource("topic", self.named(topic), incremental_configs=[entry])
        results(self.admin.incremental_alter_configs([change]))
        until(lambda: self.config(topic)[name] == value)

    def produce(self, topic, *records):
        """Each record is a value, or the arguments of `Producer.produce`."""
        producer = self.plain(Producer, partitioner="murmur2_random")
        for record in records:
            fields = record if isinstance(record, dict) else {"value": record}
            producer.produce(self.named(topic), **fields)
        assert producer.flush(TIMEOUT) == 0

    def read(self, topic):
        """All of its records, in each partition's order."""
        config = {"group.id": "plain", "enable.partition.eof": True, "fetch.wait.max.ms": 10}
        with closing(self.plain(Consumer, **config)) as consumer:
            left = set(range(self.topics()[topic]))
            consumer.assign([TopicPartition(self.named(topic), n, OFFSET_BEGINNING) for n in left])
            records = []
            while left:
                message = consumer.poll(TIMEOUT)
                if message.error():
                    left.discard(message.partition())
                else:
                    records.append(message)
            return records

    @contextmanager
    def denied(self, operation, kind="topic", prefix=""):
        """A block in which ACLs deny one operation on the topics or groups with this prefix.

        The kind "broker" is the client's name for the cluster as a whole.
        """
        name = "kafka-cluster" if kind == "broker" else self.named(prefix)
        scope = kind, name, "literal" if kind == "broker" else "prefixed"
        ours = AclBindingFilter(*scope, None, None, "any", "any")
        # Once a resource has any ACL, only what an ACL allows is allowed.
        for count, rule in enumerate([("all", "allow"), (operation, "deny")], 1):
            results(self.admin.create_acls([AclBinding(*scope, "User:*", "*", *rule)]))
            until(lambda count=count: len(self.admin.describe_acls(ours).result()) == count)
        try:
            yield
        finally:
            results(self.admin.delete_acls([ours]))
            until(lambda: not self.admin.describe_acls(ours).result())

    def refusing_writes(self):
        """Take the permission away, since a single node never lacks replicas."""
        return self.denied("write")

    @contextmanager
    def crashed(self):
        self.node.kill()
        try:
            yield
        finally:
            self.node.start()

    def ensure_recovered(self):
        """A busy node can fail to load its groups as it starts, and then stays without them."""
        while not self._has_group_coordinator():
            print("Kafka has no group coordinator, and is restarted:", self.node.output[-2_000:])
            self.node.kill()
            self.node.start()

    def _has_group_coordinator(self):
        deadline = time.monotonic() + TIMEOUT
        with closing(self.plain(Consumer, **{"group.id": "plain"})) as consumer:
            while time.monotonic() < deadline:
                with suppress(KafkaException):
                    consumer.committed([TopicPartition("any", 0)], timeout=5)
                    return True
                time.sleep(0.2)
        return False


def results(futures):
    """Wait for the answers to an admin request."""
    return [future.result(TIMEOUT) for future in futures.values()]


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
