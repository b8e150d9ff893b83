"""A client for the management API. Only that API shows unacked counts, policies and alarms."""

import base64
import math
import os
import time
from http.client import HTTPException
from typing import TypeVar
from urllib.parse import quote, unquote, urlsplit
from urllib.request import Request, urlopen

import msgspec

from postroad.backends.rabbitmq.address import RabbitMQAddress
from postroad.core.log import log
from postroad.runtime.threads import run_blocking

T = TypeVar("T")

API_VARIABLE = "POSTROAD_RABBITMQ_API"
_CACHE_TIME = 2.0
"""Caching costs little, since the API's own figures are a few seconds old."""
_TIMEOUT = 3.0


class _QueueCounts(msgspec.Struct):
    name: str
    messages_unacknowledged: int = 0


class RabbitMQPolicy(msgspec.Struct, rename="kebab"):
    name: str
    pattern: str
    definition: dict[str, object]
    apply_to: str = "all"
    priority: float = 0
    is_operator: bool = False


class RabbitMQQueue(msgspec.Struct):
    name: str
    type: str = "quorum"
    arguments: dict[str, object] = {}
    policy: str | None = None
    operator_policy: str | None = None
    messages_dlx: int = 0
    """How many expired messages the queue has not been able to pass on yet."""


class RabbitMQNode(msgspec.Struct):
    name: str
    mem_alarm: bool = False
    disk_free_alarm: bool = False
    uptime: float = math.inf
    """In milliseconds."""


class ManagementAPI:
    """Each method returns None if the API is not configured or does not answer."""

    def __init__(self, address: RabbitMQAddress) -> None:
        self._address = address
        self._vhost = quote(address.vhost, safe="")
        self._unacked: dict[str, int] | None = None
        self._fetched_at = -math.inf
        self._warned = False

    async def unacked(self) -> dict[str, int] | None:
        """The number of unacked messages in each queue."""
        if time.monotonic() - self._fetched_at > _CACHE_TIME:
            path = f"queues/{self._vhost}?columns=name,messages_unacknowledged"
            queues = await self._get(path, list[_QueueCounts])
            found = {queue.name: queue.messages_unacknowledged for queue in queues or ()}
            self._unacked, self._fetched_at = None if queues is None else found, time.monotonic()
        return self._unacked

    async def policies(self) -> list[RabbitMQPolicy] | None:
        return await self._get(f"policies/{self._vhost}", list[RabbitMQPolicy])

    async def operator_policies(self) -> list[RabbitMQPolicy] | None:
        policies = await self._get(f"operator-policies/{self._vhost}", list[RabbitMQPolicy])
        return policies and [msgspec.structs.replace(each, is_operator=True) for each in policies]

    async def queues(self) -> list[RabbitMQQueue] | None:
        columns = ",".join(RabbitMQQueue.__struct_fields__)
        return await self._get(f"queues/{self._vhost}?columns={columns}", list[RabbitMQQueue])

    async def nodes(self) -> list[RabbitMQNode] | None:
        return await self._get("nodes", list[RabbitMQNode])

    async def _get(self, path: str, kind: type[T]) -> T | None:
        if url := os.environ.get(API_VARIABLE):
            try:
                answer = await run_blocking(self._fetch, url, path)
                return msgspec.json.decode(answer, type=kind)
            except (OSError, HTTPException, ValueError) as error:
                self._warn(error)
        return None

    def _fetch(self, url: str, path: str) -> bytes:
        parts = urlsplit(url)
        if (
            parts.scheme not in ("http", "https")
            or "@" in parts.path + parts.query + parts.fragment
        ):
            raise ValueError
        login = f"{self._address.user}:{self._address.password}"
        if parts.username:
            login = unquote(f"{parts.username}:{parts.password or ''}")
        host, prefix = parts.netloc.rpartition("@")[2], parts.path.rstrip("/").removesuffix("/api")
        request = Request(f"{parts.scheme}://{host}{prefix}/api/{path}")
        # The header is left off redirects, so that the password goes only to this host.
        credentials = base64.b64encode(login.encode()).decode()
        request.add_unredirected_header("Authorization", f"Basic {credentials}")
        with urlopen(request, timeout=_TIMEOUT) as response:
            return bytes(response.read())

    def _warn(self, error: Exception) -> None:
        if not self._warned:
            self._warned = True
            # An error about the URL would quote it with its password, so it is not shown.
            reason = (
                error if isinstance(error, OSError) else "it does not lead to the management API"
            )
            log.warning(
                "Policies and unacked messages cannot be read through %s: %s. Write it like"
                " http://user:password@host:15672, with the password percent-encoded.",
                *(API_VARIABLE, reason),
            )
