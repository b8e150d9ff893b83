"""Reading an amqp:// or amqps:// URL."""

import os
import ssl

import pika
from pika.channel import MAX_CHANNELS
from pika.spec import FRAME_MAX_SIZE

from postroad.backends.shared.tls import tls_context
from postroad.backends.shared.url_options import check_option_names, read_option
from postroad.core.errors import ConfigError
from postroad.core.urls import BrokerURL

_TLS_OPTIONS = ("cacertfile", "certfile", "keyfile", "verify", "server_name_indication")
_OPTIONS = (
    *("heartbeat", "connection_timeout", "socket_timeout"),
    *("channel_max", "frame_max", "auth_mechanism"),
)
_IGNORED_OPTIONS = ("connection_attempts", "retry_delay", "blocked_connection_timeout")
"""Options of pika's URLs. Postroad reconnects by itself, and `send_timeout` limits every wait."""
_HEARTBEAT = 5
_CONNECT_TIMEOUT = 5.0
_KEEPALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 6}
"""With a long lease, the system notices a dead peer sooner than the heartbeats do."""

Host = tuple[str, int]


class RabbitMQAddress:
    """The hosts, login and TLS settings of a URL. Printing it never shows the password."""

    def __init__(self, url: BrokerURL) -> None:
        secure = url.scheme == "amqps"
        if url.variant:
            raise ConfigError(
                f"{url.scheme}+{url.variant}:// is not supported. Use amqp://, or amqps:// for TLS."
            )
        if not secure and url.query.keys() & _TLS_OPTIONS:
            raise ConfigError(f"{url} has TLS options, but amqp:// takes none. Use amqps://.")
        check_option_names(url, (*(_TLS_OPTIONS if secure else ()), *_OPTIONS, *_IGNORED_OPTIONS))
        read_option(url, "auth_mechanism", "(?i)plain", "plain, since the login is by password")
        self._url = url
        self.user = url.user or "guest"
        self.password = "guest" if url.password is None else url.password
        self.vhost = url.path or "/"
        self.hosts: list[Host] = [
            (name or "localhost", port or (5671 if secure else 5672)) for name, port in url.hosts
        ]
        self.heartbeat = _read_heartbeat(url)
        """In seconds. A consuming connection takes its heartbeat from the lease instead, and uses
        this value only to time its keep-alive pings."""
        self._connect_timeout = _read_connect_timeout(url)
        self._channel_max = _read_integer(url, "channel_max", 0, 2**16 - 1)
        self._frame_max = _read_integer(url, "frame_max", 2**13, 2**17)
        self._server_name = url.query.get("server_name_indication")
        self._tls = _read_tls(url) if secure else None

    def __str__(self) -> str:
        return str(self._url)

    def prefer(self, host: Host) -> None:
        """Try this host first on later connections."""
        self.hosts = [host, *(other for other in self.hosts if other != host)]

    def parameters(self, host: Host, purpose: str, heartbeat: int) -> pika.ConnectionParameters:
        name, port = host
        tls = pika.SSLOptions(self._tls, self._server_name or name) if self._tls else None
        return pika.ConnectionParameters(
            host=name,
            port=port,
            virtual_host=self.vhost,
            credentials=pika.PlainCredentials(self.user, self.password),
            ssl_options=tls,
            channel_max=self._channel_max or MAX_CHANNELS,
            frame_max=self._frame_max or FRAME_MAX_SIZE,
            heartbeat=heartbeat,
            tcp_options=_KEEPALIVE,
            socket_timeout=self._connect_timeout,
            stack_timeout=2 * self._connect_timeout,
            client_properties={"connection_name": f"postroad {purpose}, process {os.getpid()}"},
        )


def _read_tls(url: BrokerURL) -> ssl.SSLContext:
    verify = read_option(url, "verify", "verify_peer|verify_none", "verify_peer or verify_none")
    return tls_context(
        url,
        ca_file=url.query.get("cacertfile"),
        cert_file=url.query.get("certfile"),
        key_file=url.query.get("keyfile"),
        verify=verify != "verify_none",
    )


def _read_heartbeat(url: BrokerURL) -> int:
    """The URL can only shorten the heartbeat. A longer one would just slow failover down."""
    expected = "1 or more seconds, since heartbeats are how a dead connection is noticed"
    seconds = read_option(url, "heartbeat", "[1-9][0-9]{0,8}", expected)
    return min(int(seconds or _HEARTBEAT), _HEARTBEAT)


def _read_connect_timeout(url: BrokerURL) -> float:
    if milliseconds := _read_integer(url, "connection_timeout", 1, 3_600_000):
        return milliseconds / 1_000
    seconds = read_option(
        url, "socket_timeout", r"(?=.*[1-9])[0-9]{1,4}(\.[0-9]{1,3})?", "seconds above 0"
    )
    return float(seconds or _CONNECT_TIMEOUT)


def _read_integer(url: BrokerURL, name: str, lowest: int, highest: int) -> int | None:
    expected = f"a whole number from {lowest} to {highest}"
    value = read_option(url, name, "[0-9]{1,9}", expected)
    if value is not None and not lowest <= int(value) <= highest:
        raise ConfigError(f"{name}={value} in {url} is not valid. Give {expected}.")
    return None if value is None else int(value)
