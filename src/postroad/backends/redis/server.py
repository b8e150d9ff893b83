"""Finding the primary, connecting to it, and checking that it is fit for queues."""

import asyncio
import re
import time
from contextlib import suppress
from typing import Any

from redis.asyncio import Connection, SSLConnection
from redis.exceptions import ResponseError

from postroad.backends.redis.checkup import findings_in
from postroad.backends.redis.failures import FAILURES, no_cluster, translate
from postroad.backends.redis.settings import Address, Settings
from postroad.core.errors import ConfigError, PostroadError, Unavailable
from postroad.core.log import log
from postroad.core.urls import BrokerURL
from postroad.ports.broker import Finding


class Server:
    """Shared by all of a process's connections to one URL."""

    def __init__(self, url: BrokerURL) -> None:
        self.url = url
        self.settings = Settings(url)
        self.met_at = 0.0
        """When this process first reached the server since its last restart or failover."""
        self.findings: list[Finding] = []
        """As of the latest connection."""
        self._run_id: str | None = None
        self._warned: set[str] = set()

    async def connect(self, patience: float) -> Connection:
        """A connection to the primary, with `patience` seconds for each server on the way."""
        settings = self.settings
        address = await self._ask_sentinels(patience) if settings.service else settings.addresses[0]
        connection = self._connection(address, **settings.login)
        try:
            async with asyncio.timeout(patience):
                self._vet(await _read_info(connection))
                if settings.database:  # Only now, or a Cluster would seem to lack the database.
                    await connection.send_command("SELECT", settings.database)
                    await connection.read_response()
        except BaseException:
            await connection.disconnect(nowait=True)
            raise
        return connection

    def explain(self, error: Exception) -> PostroadError:
        return translate(error, self.url, self.settings.redact(str(error)))

    def _connection(self, address: Address, **options: Any) -> Connection:
        host, port = address
        tls = self.settings.tls
        # Callers time whole round trips themselves.
        options |= {"socket_timeout": None, "socket_connect_timeout": None, **(tls or {})}
        return (SSLConnection if tls else Connection)(host=host, port=port, protocol=2, **options)

    async def _ask_sentinels(self, patience: float) -> Address:
        sentinels, failures = self.settings.addresses, []
        for sentinel in list(sentinels):
            try:
                return await self._ask(sentinel, patience)
            except (*FAILURES, ConfigError) as error:
                failures.append(error if isinstance(error, ConfigError) else self.explain(error))
                self._demote(sentinel)
        # One that could not be reached may yet know better than one that refused.
        raise next((f for f in failures if isinstance(f, Unavailable)), failures[0])

    async def _ask(self, sentinel: Address, patience: float) -> Address:
        service = self.settings.service
        connection = self._connection(sentinel, **self.settings.sentinel_login)
        try:
            async with asyncio.timeout(patience):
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

    def _demote(self, sentinel: Address) -> None:
        self.settings.addresses.sort(key=sentinel.__eq__)

    def _vet(self, info: dict[str, str]) -> None:
        self._refuse_unfit(info)
        self.findings = list(findings_in(self.url, info))
        for finding in self.findings:
            if finding.finding not in self._warned:
                self._warned.add(finding.finding)
                log.warning("%s %s", finding.evidence, finding.remedy)
        run_id = info.get("run_id")
        if run_id is None or run_id != self._run_id:
            self._run_id, self.met_at = run_id, time.monotonic()

    def _refuse_unfit(self, info: dict[str, str]) -> None:
        url = self.url
        mode = info.get("server_mode") or info.get("redis_mode")
        if mode == "cluster":
            raise no_cluster(url)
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
            # Not a ConfigError: in a failover, names and Sentinels lag behind.
            self._demote(self.settings.addresses[0])
            raise Unavailable(f"{url} leads to a replica. Name the primary, or wait for failover.")


async def _read_info(connection: Connection) -> dict[str, str]:
    """INFO, since hosted servers forbid CONFIG. Empty if that is forbidden too."""
    await connection.send_command("INFO")
    with suppress(ResponseError):
        text = (await connection.read_response()).decode(errors="replace")
        return dict(re.findall(r"^(\w+):(.*?)\r?$", text, re.MULTILINE))
    return {}
