"""How a URL becomes the client's configuration, and how names become topics."""

import logging
import re
from urllib.parse import quote

import pytest
from confluent_kafka import KafkaError

from postroad import App
from postroad.backends.kafka.errors import explain
from postroad.backends.kafka.layout import KafkaLayout
from postroad.backends.kafka.settings import KafkaSettings
from postroad.core.errors import ConfigError
from postroad.core.specs import QueueSpec
from postroad.core.urls import BrokerURL
from tests.support.processes import run_cli

pytestmark = pytest.mark.xdist_group("kafka")

SECRET = "s3cr/et@#word"


def settings(url):
    return KafkaSettings(BrokerURL(url))


def test_a_login_means_sasl_over_tls_unless_the_query_says_otherwise():
    config = settings(f"kafka://me:{quote(SECRET, safe='')}@one,two:9093,[::1]").producer()
    assert config["bootstrap.servers"] == "one:9092,two:9093,[::1]:9092"
    assert (config["sasl.username"], config["sasl.password"]) == ("me", SECRET)
    assert (config["security.protocol"], config["sasl.mechanism"]) == ("SASL_SSL", "PLAIN")
    query = "security.protocol=SASL_PLAINTEXT&sasl.mechanism=SCRAM-SHA-512"
    config = settings(f"kafka://me:pw@one?{query}").member("group", 30)
    assert config["security.protocol"] == "SASL_PLAINTEXT"
    assert config["sasl.mechanism"] == "SCRAM-SHA-512"


def test_clients_are_set_up_for_the_guarantees():
    producer, member = settings("kafka://").producer(), settings("kafka://").member("group", 30)
    assert (producer["enable.idempotence"], producer["acks"]) == (True, "all")
    assert (member["enable.auto.commit"], member["auto.offset.reset"]) == (False, "error")
    assert member["partition.assignment.strategy"] == "cooperative-sticky"


@pytest.mark.parametrize(("lease", "session_ms"), [(2, 6_000), (30, 15_000), (600, 45_000)])
def test_the_session_follows_the_lease_within_what_brokers_allow(lease, session_ms):
    assert settings("kafka://").member("group", lease)["session.timeout.ms"] == session_ms


@pytest.mark.parametrize(
    ("url", "text"),
    [
        ("kafka://h?acks=1", "sets acks, which Postroad sets itself"),
        ("kafka://h?retries=1", "sets retries, which Postroad sets itself"),
        ("kafka://h?group.id=mine", "sets group.id"),
        ("kafka://h?oauth_cb=f", "takes a Python object"),
        ("kafka://h?topic.replication.factor=many", "Give a whole number"),
        ("kafka://h/two.words", "cannot be the namespace"),
        ("kafka+ssl://h", "security.protocol"),
    ],
)
def test_a_url_that_breaks_a_rule_is_refused_with_the_remedy(url, text):
    with pytest.raises(ConfigError, match=text):
        settings(url)


@pytest.mark.on("kafka")
def test_an_unknown_setting_is_named(rig):
    task = App("shop", broker=rig.url_with({"lingr.ms": 5})).task("work")(lambda: None)
    with pytest.raises(ConfigError, match=r"lingr\.ms.*configuration properties"):
        task.enqueue()


def test_topics_are_legal_and_never_shared():
    names = [
        "a.b",
        "a.b.queue",
        "a.b.dead",
        "a.é",
        "a.è",
        "a.-",
        "a." + "x" * 250,
        "a." + "x" * 251,
    ]
    topics = [
        topic.name
        for layout in map(KafkaLayout, ["", "a", "n" * 40])
        for name in names
        for topic in layout.owned_by(QueueSpec(name), 1)
    ]
    assert len(set(topics)) == len(topics)
    assert all(re.fullmatch(r"[A-Za-z0-9._-]{1,249}", topic) for topic in topics)


@pytest.mark.parametrize("name", ["sasl.password", "ssl.key.password", "ssl.key.pem"])
def test_a_secret_that_the_client_repeats_is_masked(name):
    given = settings(f"kafka://h?{name}={quote(SECRET, safe='')}")
    error = explain(given, KafkaError(KafkaError._AUTHENTICATION, f"refused {SECRET}"))
    assert isinstance(error, ConfigError)
    assert "refused ***" in str(error)


def test_a_secret_that_ends_up_in_a_numeric_option_is_masked():
    secret = quote(SECRET, safe="")
    with pytest.raises(ConfigError, match=r"socket\.timeout\.ms=\*\*\* .*whole number"):
        settings(f"kafka://me:{secret}@h?socket.timeout.ms={secret}")


@pytest.mark.on("kafka")
def test_a_failed_login_names_the_remedy_and_shows_no_password(rig, caplog, capfd):
    """The node has no SASL, so it refuses every login."""
    query = {"security.protocol": "SASL_PLAINTEXT", "ssl.key.password": SECRET}
    query["socket.timeout.ms"] = 3_000
    url = rig.url_with(query).replace("//", f"//me:{quote(SECRET, safe='')}@")
    task = App("shop", broker=url).task("work")(lambda: None)
    with caplog.at_level(logging.DEBUG), pytest.raises(ConfigError, match="password") as raised:
        task.enqueue()
    done = run_cli("queues", "--broker", url)
    assert done.returncode != 0
    assert "sasl.mechanism" in done.stderr
    output = [str(raised.value), caplog.text, done.stdout, done.stderr, *capfd.readouterr()]
    assert "s3cr" not in "".join(output)
