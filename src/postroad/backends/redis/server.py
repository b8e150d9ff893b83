"""Finding the primary, connecting to it, and checking that Postroad can run on it."""

import asyncio
import re
import time
from contextlib import suppress
from typing import Any

from redis.asyncio import Connection, SSLConnection, UnixDomainSocketConnection
from redis.asyncio.connection import AbstractConnection
from redis.exceptions import ResponseError

from postroad.backends.redis.errors import CLIENT_ERRORS, cluster_error, translate_error
from postroad.backends.redis.health import check_health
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
        self.first_seen_at = 0.0
        """When this process first reached the server since its last restart or failover."""
        self.findings: list[Finding] = []
        """What the health checks found when the latest connection was opened."""
        self._run_id: str | None = None
        self._warned: set[str] = set()

    async def connect(self, timeout: float) -> AbstractConnection:
        """Connect to the primary. The timeout applies to it and to each Sentinel separately."""
        settings = self.settings
        address = await self._ask_sentinels(timeout) if settings.service else settings.addresses[0]
        connection = self._new_connection(address, **settings.login)
        try:
            async with asyncio.timeout(timeout):
                self._inspect(await _read_info(connection))
                # SELECT comes after the checks, because its error would hide that this is a
                # Cluster.
                if settings.database:
                    await connection.send_command("SELECT", settings.database)
                    await connection.read_response()
        except BaseException:
            await connection.disconnect(nowait=True)
            raise
        return connection

    def translate_error(self, error: Exception) -> PostroadError:
        return translate_error(error, self.url, self.settings.redact(str(error)))

    def _new_connection(self, address: Address, **options: Any) -> AbstractConnection:
        host, port = address
        # Callers put a timeout on each whole round trip, so the socket needs none.
        options |= {"socket_timeout": None, "socket_connect_timeout": None, "protocol": 2}
        if path := self.settings.socket_path:
            return UnixDomainSocketConnection(path=path, **options)
        if (tls := self.settings.tls) is None:
            return Connection(host=host, port=port, **options)
        # The files are read for each connection, since certificates are renewed in place.
        context = tls_context(
            self.url,
            ca_file=tls.ca_file,
            cert_file=tls.cert_file,
            key_file=tls.key_file,
            verify=tls.verify,
        )
        context.check_hostname = tls.check_hostname
        connection = SSLConnection(host=host, port=port, **options)
        connection.ssl_context.context = context
        return connection

    async def _ask_sentinels(self, timeout: float) -> Address:
        sentinels, failures = self.settings.addresses, []
        for sentinel in list(sentinels):
            try:
                return await self._ask(sentinel, timeout)
            except (*CLIENT_ERRORS, ConfigError) as error:
                failures.append(
                    error if isinstance(error, ConfigError) else self.translate_error(error)
                )
                self._try_last(sentinel)
        # Prefer an error that is retried: a Sentinel that was down may yet know the primary.
        raise next((f for f in failures if isinstance(f, Unavailable)), failures[0])

    async def _ask(self, sentinel: Address, timeout: float) -> Address:
        service = self.settings.service
        connection = self._new_connection(sentinel, **self.settings.sentinel_login)
        try:
            async with asyncio.timeout(timeout):
                await connection.send_command("SENTINEL", "GET-MASTER-ADDR-BY-NAME", service)
                primary = await connection.read_response()
        finally:
            await connection.disconnect(nowait=True)
        if primary is None:
            raise ConfigError(
                f"The Sentinels of {self.url} monitor no primary named {service!r}. Use the name"
                " that `sentinel monitor` gives it."
            )
        return primary[0].decode(), int(primary[1])

    def _try_last(self, sentinel: Address) -> None:
        self.settings.addresses.sort(key=sentinel.__eq__)

    def _inspect(self, info: dict[str, str]) -> None:
        """Refuse an unsupported server, warn of unsafe settings once, and notice a restart."""
        self._refuse_unsupported(info)
        self.findings = list(check_health(self.url, info))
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
        if self.settings.fsync and info.get("aof_enabled") == "0":
            raise ConfigError(f"{url} has AOF off, but fsync=true needs it. Set appendonly yes.")
        if info.get("role") == "slave":
            # This error is retried, because DNS and Sentinels lag behind during a failover.
            self._try_last(self.settings.addresses[0])
            raise Unavailable(f"{url} leads to a replica. Name the primary, or wait for failover.")


async def _read_info(connection: AbstractConnection) -> dict[str, str]:
    """Settings come from INFO, since hosted servers forbid CONFIG. Empty if INFO is forbidden."""
    await connection.send_command("INFO")
    with suppress(ResponseError):
        text = (await connection.read_response()).decode(errors="replace")
        return dict(re.findall(r"^(\w+):(.*?)\r?$", text, re.MULTILINE))
    return {}
