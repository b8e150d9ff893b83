"""What only the management API tells: unacked messages, policies and alarms."""

import asyncio
import base64
import math
import os
import time
from http.client import HTTPException
from typing import TypeVar
from urllib.parse import quote, unquote, urlsplit
from urllib.request import Request, urlopen

import msgspec

from postroad.backends.rabbitmq.address import Address
from postroad.core.log import log

T = TypeVar("T")

VARIABLE = "POSTROAD_RABBITMQ_API"
_FRESH_FOR = 2.0
"""The API's own figures are some seconds old anyway."""
_TIMEOUT = 3.0


class _Figures(msgspec.Struct):
    name: str
    messages_unacknowledged: int = 0


class Policy(msgspec.Struct, rename="kebab"):
    name: str
    pattern: str
    definition: dict[str, object]
    apply_to: str = "all"


class Node(msgspec.Struct):
    name: str
    mem_alarm: bool = False
    disk_free_alarm: bool = False


class Management:
    def __init__(self, address: Address) -> None:
        self._address = address
        self._vhost = quote(address.vhost, safe="")
        self._unacked: dict[str, int] | None = None
        self._asked_at = -math.inf
        self._warned = False

    async def unacked(self) -> dict[str, int] | None:
        """By queue. This and the next two are None unless the API is given and answers."""
        if time.monotonic() - self._asked_at > _FRESH_FOR:
            path = f"queues/{self._vhost}?columns=name,messages_unacknowledged"
            queues = await self._ask(path, list[_Figures])
            found = {queue.name: queue.messages_unacknowledged for queue in queues or ()}
            self._unacked, self._asked_at = None if queues is None else found, time.monotonic()
        return self._unacked

    async def policies(self) -> list[Policy] | None:
        return await self._ask(f"policies/{self._vhost}", list[Policy])

    async def nodes(self) -> list[Node] | None:
        return await self._ask("nodes", list[Node])

    async def _ask(self, path: str, kind: type[T]) -> T | None:
        if url := os.environ.get(VARIABLE):
            try:
                answer = await asyncio.to_thread(self._fetch, url, path)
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
        # Unredirected, so that the password goes to this host alone.
        credentials = base64.b64encode(login.encode()).decode()
        request.add_unredirected_header("Authorization", f"Basic {credentials}")
        with urlopen(request, timeout=_TIMEOUT) as response:
            return bytes(response.read())

    def _warn(self, error: Exception) -> None:
        if not self._warned:
            self._warned = True
            # Errors about the URL itself quote it, password and all.
            why = error if isinstance(error, OSError) else "it does not lead to the management API"
            log.warning(
                "Unacked messages cannot be counted through %s: %s. Write it like"
                " http://user:password@host:15672, with the password percent-encoded.",
                *(VARIABLE, why),
            )
