"""Turning a kafka:// URL into the configuration of each librdkafka client."""

import re
from typing import Any

from postroad.backends.kafka import msk
from postroad.backends.shared.url_options import read_option
from postroad.core.errors import ConfigError
from postroad.core.urls import BrokerURL

Config = dict[str, Any]

_DEFAULTS: Config = {
    "client.id": "postroad",
    "socket.timeout.ms": 10_000,
    "socket.keepalive.enable": True,
    "socket.nagle.disable": True,
    "reconnect.backoff.max.ms": 2_000,
    "log_level": 0,
    # A topic that the cluster created by itself would have the wrong partitions and retention.
    "allow.auto.create.topics": False,
}
_PRODUCING_DEFAULTS: Config = {
    "linger.ms": 1,
    "message.max.bytes": 2**20,
    # Otherwise a burst of tasks would all go to one partition, and so to one worker.
    "sticky.partitioning.linger.ms": 0,
}
_PRODUCING: Config = {
    "enable.idempotence": True,
    "acks": "all",
    "partitioner": "murmur2_random",
    # If one record could time out by itself, the next one with its key would overtake it.
    "message.timeout.ms": 0,
    # The same goes for a record that a broker refuses, so the client must stop there.
    "enable.gapless.guarantee": True,
}
_FETCHING_DEFAULTS: Config = {
    # The limit in bytes counts only payloads, so small records need a limit on their number too.
    "queued.max.messages.kbytes": 16 * 1_024,
    "queued.min.messages": 10_000,
    "fetch.queue.backoff.ms": 20,
    # A larger fetch would overfill a partition's buffer, and the rest would be fetched again.
    "max.partition.fetch.bytes": 128 * 1_024,
}
_CONSUMING: Config = {
    "enable.auto.commit": False,
    "enable.auto.offset.store": False,
    "enable.partition.eof": True,
    "auto.offset.reset": "error",
}
_RESERVED = {
    *_PRODUCING,
    *_CONSUMING,
    *("bootstrap.servers", "metadata.broker.list", "request.required.acks", "delivery.timeout.ms"),
    *("group.id", "group.instance.id", "partition.assignment.strategy", "transactional.id"),
    *("auto.commit.enable", "delivery.report.only.error", "allow.auto.create.topics"),
    *("retries", "message.send.max.retries"),
}
"""The properties that the guarantees depend on, which a URL may not set."""
_CALLBACK = re.compile(r".*_cb|on_.*|logger|default\.topic\.config")
_MECHANISM = "sasl.mechanism", "sasl.mechanisms"
"""librdkafka accepts both names."""
_MSK_HINT = f" For Amazon MSK's IAM login, set sasl.mechanism={msk.MECHANISM}."
_TOPIC_PREFIX = "topic."
_TOPIC_OPTIONS = {"topic.replication.factor", "topic.min.insync.replicas"}
_SECRET = re.compile(r"password|secret|passphrase|\.pem$|jaas|oauthbearer\.config|private")
_MIN_SESSION, _MAX_SESSION = 6.0, 45.0
"""In seconds. By default, brokers refuse a session timeout below the minimum."""


class KafkaSettings:
    """A checked kafka:// URL. Its query may set any librdkafka property that is not reserved."""

    def __init__(self, url: BrokerURL) -> None:
        self.url = url
        self.namespace = _namespace(url)
        if reserved := sorted(_RESERVED & url.query.keys()):
            raise ConfigError(
                f"The URL of {url} sets {reserved[0]}, which Postroad sets itself to keep its"
                " guarantees. Leave it out."
            )
        if callbacks := sorted(filter(_CALLBACK.fullmatch, url.query)):
            raise ConfigError(
                f"The URL of {url} sets {callbacks[0]}, which takes a Python object and cannot be"
                f" given as text. Leave it out.{_MSK_HINT if callbacks[0] == 'oauth_cb' else ''}"
            )
        given = {name: value for name, value in url.query.items() if name not in _TOPIC_OPTIONS}
        self._msk = None
        if names := [name for name in _MECHANISM if given.get(name, "").upper() == msk.MECHANISM]:
            self._msk = msk.MskLogin(url)
            given = {"security.protocol": "SASL_SSL"} | given | dict.fromkeys(names, "OAUTHBEARER")
        self._given = _login(url) | given | {"bootstrap.servers": _servers(url)}
        secrets = [url.password, *(v for name, v in url.query.items() if _SECRET.search(name))]
        self._secrets = sorted(filter(None, secrets), key=len, reverse=True)
        self.timeout = self._number("socket.timeout.ms", _DEFAULTS["socket.timeout.ms"]) / 1_000
        """How many seconds any one call waits for the cluster."""
        self.replicas = self._number("topic.replication.factor", -1)
        self.topic_config = {
            name.removeprefix(_TOPIC_PREFIX): str(self._number(name, 0))
            for name in url.query.keys() & {"topic.min.insync.replicas"}
        }
        self._session_ms = self._number("session.timeout.ms", 0)

    def scrub(self, text: str) -> str:
        """Mask the URL's secrets in a text that is about to be shown."""
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text

    @property
    def uses_iam(self) -> bool:
        return self._msk is not None

    def login_callback(self) -> Config:
        """What a new client needs to get its login tokens, if anything. This call may block."""
        if self._msk is None:
            return {}
        # The client would hide why the callback fails, so the first token is signed here.
        self._msk.token()
        return {"oauth_cb": self._msk.token}

    def admin(self) -> Config:
        return _DEFAULTS | self._given

    def producer(self) -> Config:
        return _DEFAULTS | _PRODUCING_DEFAULTS | self._given | _PRODUCING

    def fetcher(self, group: str) -> Config:
        """For a consumer that never joins its group. librdkafka requires a group id anyway."""
        return _DEFAULTS | _FETCHING_DEFAULTS | self._given | _CONSUMING | {"group.id": group}

    def non_member(self, group: str) -> Config:
        """For access to a group's offsets, which the newer protocol allows only to members."""
        return self.fetcher(group) | {"group.protocol": "classic"}

    def member(self, group: str, lease: float) -> Config:
        config = self.fetcher(group)
        # With Kafka 4's group protocol, the brokers choose the timing and the assignor.
        if config.get("group.protocol") == "consumer":
            return config
        session_ms = int(self.session(lease) * 1_000)
        timing = {"session.timeout.ms": session_ms, "heartbeat.interval.ms": session_ms // 10}
        return timing | config | {"partition.assignment.strategy": "cooperative-sticky"}

    def session(self, lease: float) -> float:
        """The group's session timeout, in seconds.

        It is half of the lease, within limits. The group needs that long to notice a dead worker,
        and the partition's next owner uses the other half to see that the worker stays silent.
        """
        return self._session_ms / 1_000 or min(max(lease / 2, _MIN_SESSION), _MAX_SESSION)

    def _number(self, name: str, default: int) -> int:
        try:
            text = read_option(self.url, name, r"[1-9][0-9]{0,8}", "a whole number above 0")
        except ConfigError as error:
            raise ConfigError(self.scrub(str(error))) from None
        return int(text or default)


def _namespace(url: BrokerURL) -> str:
    if not re.fullmatch(r"[A-Za-z0-9-]{0,40}", url.path):
        raise ConfigError(
            f"{url.path!r} cannot be the namespace in a kafka:// URL. Use up to 40 ASCII letters,"
            " digits and '-', as in kafka://host:9092/staging, or leave it out."
        )
    return url.path


def _servers(url: BrokerURL) -> str:
    hosts = [(f"[{host}]" if ":" in host else host, port) for host, port in url.hosts]
    return ",".join(f"{host or 'localhost'}:{port or 9092}" for host, port in hosts)


def _login(url: BrokerURL) -> Config:
    if url.variant:
        raise ConfigError(
            f"kafka+{url.variant}:// is not a scheme. Write kafka://, and choose TLS or SASL in"
            " the query, as in ?security.protocol=SASL_SSL."
        )
    if not url.user:
        return {}
    login = {"sasl.username": url.user, "sasl.password": url.password or ""}
    if "sasl.mechanisms" not in url.query:
        login["sasl.mechanism"] = "PLAIN"
    return login | {"security.protocol": "SASL_SSL"}
