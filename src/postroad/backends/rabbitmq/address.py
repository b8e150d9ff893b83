"""Reading an amqp:// or amqps:// URL."""

import os
import ssl

import pika

from postroad.backends.shared.tls import tls_context
from postroad.backends.shared.url_options import check_option_names
from postroad.core.errors import ConfigError
from postroad.core.urls import BrokerURL

_TLS_OPTIONS = ("cacertfile", "certfile", "keyfile")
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
            raise ConfigError(f"{url} names TLS files, but amqp:// takes none. Use amqps://.")
        check_option_names(url, _TLS_OPTIONS if secure else ())
        self._url = url
        self.user = url.user or "guest"
        self.password = "guest" if url.password is None else url.password
        self.vhost = url.path or "/"
        self.hosts: list[Host] = [
            (name or "localhost", port or (5671 if secure else 5672)) for name, port in url.hosts
        ]
        self._tls = self._tls_context() if secure else None

    def __str__(self) -> str:
        return str(self._url)

    def prefer(self, host: Host) -> None:
        """Try this host first on later connections."""
        self.hosts = [host, *(other for other in self.hosts if other != host)]

    def parameters(self, host: Host, purpose: str, heartbeat: int) -> pika.ConnectionParameters:
        name, port = host
        return pika.ConnectionParameters(
            host=name,
            port=port,
            virtual_host=self.vhost,
            credentials=pika.PlainCredentials(self.user, self.password),
            ssl_options=pika.SSLOptions(self._tls, server_hostname=name) if self._tls else None,
            heartbeat=heartbeat,
            tcp_options=_KEEPALIVE,
            socket_timeout=_CONNECT_TIMEOUT,
            stack_timeout=2 * _CONNECT_TIMEOUT,
            client_properties={"connection_name": f"postroad {purpose}, process {os.getpid()}"},
        )

    def _tls_context(self) -> ssl.SSLContext:
        files = self._url.query
        return tls_context(
            self._url,
            ca_file=files.get("cacertfile"),
            cert_file=files.get("certfile"),
            key_file=files.get("keyfile"),
        )
