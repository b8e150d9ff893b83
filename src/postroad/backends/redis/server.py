"""Finding the primary, connecting to it, and checking that Postroad can run on it."""

import asyncio
import re
import ssl
import time
from contextlib import suppress
from functools import partial
from typing import Any

from redis.asyncio import Connection, SSLConnection, UnixDomainSocketConnection
from redis.asyncio.connection import AbstractConnection
from redis.exceptions import ResponseError

from postroad.backends.redis.errors import cluster_error, translate_error
from postroad.backends.redis.health import check_failover, check_health
from postroad.backends.redis.sentinels import Sentinels
from postroad.backends.redis.settings import Address, RedisSettings
from postroad.backends.shared.tls import tls_context
from postroad.core.errors import ConfigError, PostroadError, Unavailable
from postroad.core.log import log
from postroad.core.urls import BrokerURL
from postroad.ports.broker import Finding


class RedisServer:
    """Opens connections to the primary that a URL names, and remembers what they learn about it."""

    def __init__(self, url: BrokerURL) -> None:
        self.url = url
        self.settings = RedisSettings(url)
        to_sentinel = partial(self._new_connection, **self.settings.sentinel_login)
        self.sentinels = (
            Sentinels(url, self.settings, to_sentinel) if self.settings.service else None
        )
        self.first_seen_at = 0.0
        """When this process first reached the server since its last restart or failover."""
        self.findings: list[Finding] = []
        """What the health checks found when the latest connection was opened."""
        self._run_id: str | None = None
        self._warned: set[str] = set()

    async def connect(self, timeout: float) -> AbstractConnection:
        """Connect to the primary. The timeout applies to it and to the Sentinels separately."""
        settings = self.settings
        address = settings.addresses[0]
        if self.sentinels:
            address = (await self.sentinels.refresh(timeout)).primary
        connection = self._new_connection(address, **settings.login)
        try:
            async with asyncio.timeout(timeout):
                self._inspect(address, await _read_info(connection))
                # SELECT comes after the checks, because its error would hide that this is a
                # Cluster.
                if settings.database:
                    await connection.send_command("SELECT", settings.database)
                    await connection.read_response()
        except BaseException:
            await connection.disconnect(nowait=True)
            raise
        return connection

    def is_replaced(self, connection: AbstractConnection) -> bool:
        """Whether the Sentinels name another primary than the one that this connection leads to."""
        return self.sentinels is not None and self.sentinels.view.primary != address_of(connection)

    async def close(self) -> None:
        if self.sentinels:
            await self.sentinels.close()

    def translate_error(self, error: Exception) -> PostroadError:
        return translate_error(error, self.url, self.settings.redact(str(error)))

    def tls_context(self) -> ssl.SSLContext | None:
        """None without TLS. Call it for each connection, as certificates are renewed in place."""
        if (tls := self.settings.tls) is None:
            return None
        context = tls_context(
            self.url,
            ca_file=tls.ca_file,
            cert_file=tls.cert_file,
            key_file=tls.key_file,
            verify=tls.verify,
        )
        context.load_default_certs()  # As in redis-py, a named authority adds to the system's.
        context.check_hostname = tls.check_hostname
        return context

    def _new_connection(self, address: Address, **options: Any) -> AbstractConnection:
        host, port = address
        # Callers put a timeout on each whole round trip, so the socket needs none.
        options |= {"socket_timeout": None, "socket_connect_timeout": None, "protocol": 2}
        if path := self.settings.socket_path:
            return UnixDomainSocketConnection(path=path, **options)
        if (context := self.tls_context()) is None:
            return Connection(host=host, port=port, **options)
        connection = SSLConnection(host=host, port=port, **options)
        connection.ssl_context.context = context
        return connection

    def _inspect(self, address: Address, info: dict[str, str]) -> None:
        """Refuse an unsupported server, warn of unsafe settings once, and notice a restart."""
        self._refuse_unsupported(info)
        if info.get("role") == "slave":
            if self.sentinels:
                self.sentinels.demoted = address
            # This error is retried, because DNS and Sentinels lag behind during a failover.
            raise Unavailable(
                f"{self.url} leads to a replica. Name the primary, or wait for failover."
            )
        # A server that is loading its data after a restart reports AOF as off, even if it is on.
        if info.get("loading") == "1":
            raise Unavailable(f"{self.url} is still loading its data.")
        if self.settings.fsync and info.get("aof_enabled") == "0":
            raise ConfigError(
                f"{self.url} has AOF off, but fsync=true needs it. Set appendonly yes."
            )
        self.findings = list(check_health(self.url, info))
        is_guarded = self.sentinels is not None and self.sentinels.view.is_complete
        if not is_guarded and "replicas" not in self.url.query:
            self.findings += check_failover(self.url, info)
        for finding in self.findings:
            if finding.finding not in self._warned:
                self._warned.add(finding.finding)
                log.warning("%s %s", finding.evidence, finding.remedy)
        run_id = info.get("run_id")
        if run_id is None or run_id != self._run_id:
            self._run_id, self.first_seen_at = run_id, time.monotonic()

    def _refuse_unsupported(self, info: dict[str, str]) -> None:
        url = self.url
        mode = info.get("server_mode") or info.get("redis_mode")
        if mode == "cluster":
            raise cluster_error(url)
        if mode == "sentinel":
            raise ConfigError(
                f"{url} is a Sentinel. Write {url.scheme}+sentinel://host:port/name-of-the-primary."
            )
        version = info.get("redis_version")
        needed = (7, 2) if self.settings.fsync else (7, 0)
        if version and tuple(map(int, re.findall("[0-9]+", version))) < needed:
            who = "fsync=true" if self.settings.fsync else "Postroad"
            raise ConfigError(
                f"{url} is Redis {version}, but {who} needs {needed[0]}.{needed[1]}. Upgrade it."
            )


def address_of(connection: AbstractConnection) -> Address:
    assert isinstance(connection, Connection), "Sentinels never name a Unix socket"
    return connection.host, connection.port


async def _read_info(connection: AbstractConnection) -> dict[str, str]:
    """Settings come from INFO, since hosted servers forbid CONFIG. Empty if INFO is forbidden."""
    await connection.send_command("INFO")
    with suppress(ResponseError):
        text = (await connection.read_response()).decode(errors="replace")
        return dict(re.findall(r"^(\w+):(.*?)\r?$", text, re.MULTILINE))
    return {}
