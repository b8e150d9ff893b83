"""Routing keys, which no release may change, and URLs. These tests need no server."""

from fnmatch import fnmatchcase

import pytest

from postroad.backends.rabbitmq import layout
from postroad.backends.rabbitmq.address import RabbitMQAddress
from postroad.core.envelope import Envelope
from postroad.core.errors import ConfigError
from postroad.core.specs import QueueSpec
from postroad.core.urls import BrokerURL


def keyed(key):
    return Envelope("id", "work", key, "tid", None, 0, b"")


def test_a_key_keeps_its_route_in_every_release():
    assert layout.bucket_key(keyed("123456789")) == "0.1.0.0.1.0.0.1.1.0"
    assert layout.partition_of(keyed("123456789"), QueueSpec("a.b", ordered=True)) == 4
    assert layout.delay_key(layout.ticks_in(0.6), "a.b") == "0." * 21 + "1.0.1.a.b"


@pytest.mark.parametrize("total", [1, 3, 16, 100, 256])
def test_an_event_is_routed_to_the_one_partition_that_a_task_would_be_sent_to(total):
    queue = QueueSpec("a.b", ordered=True, partitions=total)
    bindings = [
        (n, p.replace("*", "?")) for n in range(total) for p in layout.bucket_patterns(n, total)
    ]
    one_per_bucket = {layout.bucket_of(e): e for e in map(keyed, map(str, range(20_000)))}
    assert len(one_per_bucket) == 1024
    for envelope in one_per_bucket.values():
        key = layout.bucket_key(envelope)
        matches = [n for n, pattern in bindings if fnmatchcase(key, pattern)]
        assert matches == [layout.partition_of(envelope, queue)]


def test_the_longest_name_fits_a_delayed_routing_key():
    key = layout.delay_key(layout.ticks_in(1e12), "q" * 200)
    assert (len(key) <= 255, layout.destination_in(key)) == (True, "q" * 200)


@pytest.mark.parametrize(
    ("url", "hosts", "user", "vhost"),
    [
        ("amqp://", [("localhost", 5672)], "guest", "/"),
        ("amqp://me:x@a,b:1/%2F", [("a", 5672), ("b", 1)], "me", "/"),
        ("amqps://me:x@a/shop", [("a", 5671)], "me", "shop"),
    ],
)
def test_a_url_is_read_with_the_usual_defaults(url, hosts, user, vhost):
    address = RabbitMQAddress(BrokerURL(url))
    assert (address.hosts, address.user, address.vhost) == (hosts, user, vhost)


@pytest.mark.parametrize(
    ("options", "heartbeat", "timeout"),
    [
        ("", 5, 5),
        ("heartbeat=600&socket_timeout=0.5", 5, 0.5),
        ("heartbeat=2&connection_timeout=30000", 2, 30),
    ],
)
def test_a_url_sets_the_timeout_and_can_only_shorten_the_heartbeat(options, heartbeat, timeout):
    address = RabbitMQAddress(BrokerURL(f"amqp://a?{options}"))
    parameters = address.parameters(address.hosts[0], "test", address.heartbeat)
    assert (parameters.heartbeat, parameters.socket_timeout) == (heartbeat, timeout)


@pytest.mark.parametrize(
    ("url", "remedy"),
    [
        ("amqp://me:hunter2@a?heartbeat=0", "how a dead connection is noticed"),
        ("amqp://me:hunter2@a?hartbeat=30", "'hartbeat' is not an option .*heartbeat"),
        ("amqp://me:hunter2@a?frame_max=1", "from 8192 to 131072"),
        ("amqp://me:hunter2@a?socket_timeout=0.0", "seconds above 0"),
        ("amqps://me:hunter2@a?auth_mechanism=external", "the login is by password"),
        ("amqps://me:hunter2@a?verify=no", "verify_peer or verify_none"),
        ("amqps://me:hunter2@a?cacert=ca.pem", "The options are cacertfile, certfile, keyfile"),
        ("amqp+ssl://me:hunter2@a", "Use amqp://, or amqps:// for TLS"),
        ("amqp://me:hunter2@a?cacertfile=ca.pem", "amqp:// takes none"),
        ("amqps://me:hunter2@a?cacertfile=missing.pem", "readable PEM files"),
    ],
)
def test_an_option_that_would_do_nothing_is_refused(url, remedy):
    with pytest.raises(ConfigError, match=remedy) as refusal:
        RabbitMQAddress(BrokerURL(url))
    assert "hunter2" not in str(refusal.value)
