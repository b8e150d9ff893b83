"""What an amqp:// or amqps:// URL means."""

import os
import ssl

import pika

from postroad.core.errors import ConfigError
from postroad.core.urls import BrokerURL

_TLS_OPTIONS = ("cacertfile", "certfile", "keyfile")
_CONNECT_TIMEOUT = 5.0
_KEEPALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 6}
"""A long lease makes heartbeats so rare that a firewall would forget an idle connection."""

Host = tuple[str, int]


class Address:
    def __init__(self, url: BrokerURL) -> None:
        secure = url.scheme == "amqps"
        if url.variant or url.query.keys() - (_TLS_OPTIONS if secure else ()):
            raise ConfigError(
                f"The URL of {url} has options that Postroad does not take. amqp:// takes none,"
                f" and amqps:// takes {', '.join(_TLS_OPTIONS)}. Remove the others."
            )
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
        """Try this one first from now on."""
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
        try:
            context = ssl.create_default_context(cafile=files.get("cacertfile"))
            if "certfile" in files:
                # Without a password, OpenSSL would ask for one on the terminal.
                context.load_cert_chain(files["certfile"], files.get("keyfile"), password="")
        except OSError as error:
            raise ConfigError(
                f"The TLS files of {self} ({', '.join(files.values())}) cannot be used: {error}."
                " Name readable PEM files, with a key that is not encrypted."
            ) from None
        return context
