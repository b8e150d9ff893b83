"""Logins, TLS, and the ACLs that docs/kafka.md lists, on a node that enforces them."""

import base64
import json
import logging
import os
import secrets
import shutil
import sys
import time
from types import SimpleNamespace
from unittest.mock import patch
from urllib.parse import parse_qs, urlsplit

import pytest
from confluent_kafka.admin import NewTopic

from postroad.backends.kafka.settings import KafkaSettings
from postroad.client import connections
from postroad.core.errors import ConfigError
from postroad.core.urls import BrokerURL
from postroad.runtime import io_thread
from tests.support.kafka_secure_node import CERTIFIED_USER, PASSWORD, PLAIN_USER, SecureNode
from tests.support.processes import ROOT
from tests.support.scenario import Changed
from tests.support.site import Site
from tests.support.sqs_environment import REGION, SECRET, confine_aws_clients
from tests.support.waiting import until

pytestmark = pytest.mark.xdist_group("kafka-security")

SCRAM = {"sasl_mechanism": "SCRAM-SHA-512"}
IAM = {"sasl_mechanism": "AWS_MSK_IAM"}
SIGNER = "aws_msk_iam_sasl_signer.MSKAuthTokenProvider.generate_auth_token"
PREFIXES = {
    "The catalog": [("topic", "postroad..catalog")],
    "The other topics": [("topic", "shop."), ("topic", "thing"), ("topic", "postroad..commits")],
    "The groups": [("group", "shop.")],
}
PREFIXES["All topics"] = PREFIXES["The catalog"] + PREFIXES["The other topics"]
PREFIXES["All topics and the groups"] = PREFIXES["All topics"] + PREFIXES["The groups"]


def documented(column, *conditions):
    """The rows of the manual's table of ACLs that say "yes" in a column, or one of `conditions`."""
    table = (ROOT / "docs/kafka.md").read_text().split("| Operation |")[1].split("\n\n")[0]
    rows = [[cell.strip() for cell in row.split("|")[1:-1]] for row in table.splitlines()[2:]]
    at = 2 + ["sender", "worker", "commands"].index(column)
    wanted = ("yes", *conditions)
    return [(row[0], row[1]) for row in rows if row[at] and any(w in row[at] for w in wanted)]


SENDER, WORKER = documented("sender"), documented("worker")
FIRST_SENDER = documented("sender", "Unless they exist")


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    if not shutil.which("openssl"):
        pytest.skip("openssl makes the certificates")
    with SecureNode(tmp_path_factory.mktemp("kafka")) as node:
        yield node
        del node.admin


class Tenant(Site):
    """The scenario app in a namespace of its own. It sends as the superuser until `deploy_as`."""

    def __init__(self, node, folder):
        self.node, self.namespace = node, secrets.token_hex(4)
        super().__init__(SimpleNamespace(url=f"kafka://{node.address}/{self.namespace}"), folder)

    def allow(self, user, rows):
        grants = [
            (operation.replace("Configs", "_configs"), kind, f"{self.namespace}...{prefix}")
            for operation, resources in rows
            for kind, prefix in PREFIXES[resources]
        ]
        self.node.allow(user, grants)

    def url(self, *login, **options):
        return self.node.url(self.namespace, *login, **options)

    def url_with(self, rows, **options):
        """The URL of a new user, who has these rows of the table and nothing else."""
        user = secrets.token_hex(4)
        self.node.add_scram_user(user)
        self.allow(user, rows)
        return self.url(user, **SCRAM, **options)


@pytest.fixture
def site(node, tmp_path):
    with Tenant(node, tmp_path) as site:
        yield site
    # Clients would otherwise keep reconnecting until they are collected.
    for each in list(connections._open.values()):
        if site.namespace in each.url.secret:
            io_thread.run(each.broker.close())


@pytest.fixture
def aws():
    """Dummy keys, and no way to any real service."""
    with patch.dict(os.environ):
        confine_aws_clients()
        yield os.environ


@pytest.mark.parametrize("login", ["PLAIN", "SCRAM-SHA-256", "certificate"])
def test_each_login_sends_over_tls(site, node, login):
    """The other tests log in with SCRAM-SHA-512."""
    if login == "PLAIN":
        user, url = PLAIN_USER, site.url(PLAIN_USER)
    elif login == "certificate":
        files = {"ssl_certificate_location": node.client_certificate}
        files["ssl_key_location"] = node.client_certificate.with_suffix(".key")
        user, url = CERTIFIED_USER, site.url(listener="MUTUAL", security_protocol="SSL", **files)
    else:
        node.add_scram_user("scram", login)
        user, url = "scram", site.url("scram", sasl_mechanism=login)
    site.allow(user, FIRST_SENDER)
    site.deploy(url=url)
    site.work.enqueue(1)
    site.deploy()
    assert site.stats().ready == 1


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"password": f"{PASSWORD}!"}, "Check the user, the password"),
        ({"password": f"{PASSWORD}!", **SCRAM}, "Check the user, the password"),
        ({"ssl_ca_location": None}, "ssl.ca.location"),
    ],
    ids=["PLAIN", "SCRAM", "unknown authority"],
)
def test_a_failed_login_names_the_remedy_and_shows_no_password(
    site, options, remedy, caplog, capfd
):
    site.deploy(url=site.url(PLAIN_USER, socket_timeout_ms=3_000, **options))
    with caplog.at_level(logging.DEBUG), pytest.raises(ConfigError, match=remedy) as raised:
        site.work.enqueue(1)
    assert "s3cr" not in "".join([str(raised.value), caplog.text, *capfd.readouterr()])


@pytest.mark.parametrize("protocol", ["classic", "consumer"])
def test_the_documented_acls_are_enough_for_a_sender_and_a_worker(site, protocol):
    options = {"groups": {"audit": {}}, "lease": 9}
    site.deploy(url=site.url_with(FIRST_SENDER), **options)
    site.work.enqueue(1, script=["fail:1"])
    site.work.enqueue(2, script=["reject:no"])
    site.work.enqueue(3, script=["sleep:3.5", "publish"])  # Its lease is renewed meanwhile.
    site.work.using(delay=0.5).enqueue(5)
    site.app.publish(Changed(6, "key"))
    site.deploy(url=site.url_with(SENDER), **options)
    site.work.enqueue(7)
    site.app.publish(Changed(8, "key"))

    backup = NewTopic(f"{site.namespace}...postroad..commits", 1)
    site.node.admin.create_topics([backup])[backup.topic].result()
    worker = site.worker(url=site.url_with(WORKER, group_protocol=protocol))
    site.wait_done([1, 3, 4, 5, 6, 7, 8])
    until(site.dead)
    assert worker.stop() == 0
    assert sorted(site.done()) == [1, 3, 4, 5, 6, 7, 8]
    assert len(site.dead()) == 1
    assert "authoriz" not in worker.log.lower()


@pytest.mark.parametrize("missing", FIRST_SENDER, ids=" ".join)
def test_a_sender_needs_each_of_its_acls_and_says_so(site, missing):
    rows = [row for row in FIRST_SENDER if row != missing]
    site.deploy(url=site.url_with(rows, socket_timeout_ms=3_000))
    with pytest.raises(ConfigError, match=r"permissions that docs|Give the user Create"):
        site.work.enqueue(1)


@pytest.mark.parametrize("missing", WORKER, ids=" ".join)
def test_a_worker_needs_each_of_its_acls_and_says_so(site, missing):
    site.work.enqueue(1, script=["reject:no"])
    rows = [row for row in WORKER if row != missing]
    worker = site.worker(url=site.url_with(rows, socket_timeout_ms=3_000), wait=False)
    until(lambda: "permissions that docs/kafka.md lists" in worker.log)
    worker.kill()
    stats = site.stats()
    assert (stats.ready + stats.unacked, stats.dead) == (1, 0)


def test_max_depth_needs_to_describe_the_group(site):
    site.work.enqueue(0)
    site.deploy(url=site.url_with(SENDER, socket_timeout_ms=3_000), max_depth=5)
    with pytest.raises(ConfigError, match="permissions that docs"):
        site.work.enqueue(1)
    site.deploy(url=site.url_with(documented("sender", "max_depth")), max_depth=5)
    site.work.enqueue(2)
    assert site.stats().ready == 2


def test_the_documented_acls_are_enough_for_the_commands(site, node):
    site.deploy(groups={"audit": {}})
    site.work.enqueue(1, script=["reject:no"])
    site.app.publish(Changed(2))
    site.burst()
    env = {"POSTROAD_BROKER": site.url_with(documented("commands", ""))}
    assert site.json("dead", "redrive", "shop.work", "--all", env=env)["count"] == 1
    assert site.json("replay", "shop.audit", "--since", "earliest", env=env)["count"] == 1
    assert site.json("purge", "shop.work", "--yes", env=env)["count"] == 1
    findings = site.cli("doctor", "--json", env=env).stdout
    assert "kafka-one-replica" in findings
    assert "kafka-settings-hidden" not in findings
    until(lambda: site.stats().consumers == 0)  # A group with a member cannot be deleted.
    site.json("remove", "shop.work", "--yes", env=env)
    topic, group = f"{site.namespace}...shop.work..queue", f"{site.namespace}...shop.work"
    until(lambda: topic not in node.admin.list_topics(timeout=30).topics)
    assert group not in [each.group_id for each in node.admin.list_consumer_groups().result().valid]


def iam_settings(host, login=""):
    return KafkaSettings(BrokerURL(f"kafka://{login}{host}:9098?sasl.mechanism=AWS_MSK_IAM"))


@pytest.mark.parametrize(
    ("host", "region"),
    [
        ("b-1.shop.abc123.c2.kafka.us-east-2.amazonaws.com", "us-east-2"),
        ("boot-abc123.c1.kafka-serverless.ap-south-1.amazonaws.com", "ap-south-1"),
        ("127.0.0.1", REGION),
    ],
)
def test_an_iam_token_is_signed_for_the_clusters_region(aws, host, region):
    """No client is made here, and signing takes no request."""
    settings = iam_settings(host)
    config = settings.producer()
    assert (config["security.protocol"], config["sasl.mechanism"]) == ("SASL_SSL", "OAUTHBEARER")
    token, expires = settings.login_callback()["oauth_cb"](None)
    signed = parse_qs(urlsplit(base64.urlsafe_b64decode(f"{token}==").decode()).query)
    assert signed["Action"] == ["kafka-cluster:Connect"]
    key, _, *scope = signed["X-Amz-Credential"][0].split("/")
    assert (key, *scope) == ("testing", region, "kafka-cluster", "aws4_request")
    assert expires == pytest.approx(time.time() + 900, abs=60)


def test_an_iam_login_that_cannot_work_is_refused_with_the_remedy(aws, site):
    with pytest.raises(ConfigError, match="Leave out the user"):
        iam_settings("127.0.0.1", "me:pw@")
    no_signer = {SIGNER.rpartition(".")[0]: None}
    with patch.dict(sys.modules, no_signer), pytest.raises(ConfigError, match=r"postroad\[msk\]"):
        iam_settings("127.0.0.1")
    del aws["AWS_ACCESS_KEY_ID"], aws["AWS_SECRET_ACCESS_KEY"]
    site.deploy(url=site.url(**IAM))
    with pytest.raises(ConfigError, match="has no AWS credentials"):
        site.work.enqueue(1)
    del aws["AWS_DEFAULT_REGION"]
    with pytest.raises(ConfigError, match="Set AWS_REGION"):
        iam_settings("127.0.0.1")


def test_a_refused_iam_token_is_not_shown(aws, site):
    """The node cannot check AWS's signatures, so it refuses them all."""
    site.deploy(url=site.url(socket_timeout_ms=3_000, **IAM))
    with pytest.raises(ConfigError, match="IAM policy") as raised:
        site.work.enqueue(1)
    token_start = base64.urlsafe_b64encode(b"https://kafka").decode()[:16]
    assert token_start not in str(raised.value)
    assert SECRET not in str(raised.value)


def test_iam_tokens_are_renewed_while_a_sender_is_idle(aws, site):
    """The signer is replaced by one whose tokens the node accepts, for five seconds each."""
    signed_at = []

    def sign(region):
        signed_at.append(now := time.time())
        parts = {"alg": "none"}, {"sub": "role", "exp": now + 5}
        encoded = (base64.urlsafe_b64encode(json.dumps(part).encode()) for part in parts)
        # The client checks its token only once a second, so it is told to renew early.
        return "".join(f"{part.decode().rstrip('=')}." for part in encoded), (now + 2) * 1_000

    site.allow("role", FIRST_SENDER)
    with patch(SIGNER, sign):
        site.deploy(url=site.url(**IAM))
        site.work.enqueue(1)
        all_expired_at = signed_at[-1] + 5
        until(lambda: signed_at[-1] > all_expired_at)
        site.work.enqueue(2)
    site.deploy()
    assert site.stats().ready == 2
