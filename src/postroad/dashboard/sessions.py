"""Login sessions.

A session is a signed cookie, so every process of a dashboard accepts it, and logging in works while
the broker is down. The sessions that have logged out are listed in the store, if there is one.
"""

import asyncio
import hmac
import secrets
import time
from contextlib import suppress
from functools import cached_property

from postroad.admin.existing import require_existing_store
from postroad.client.connections import Connections
from postroad.core.errors import PostroadError
from postroad.core.urls import ConnectionURLs
from postroad.ports.store import LOGOUTS
from postroad.runtime import io_thread
from postroad.runtime.loops import spawn

_LIFETIME = 12 * 3_600
_STORE_TIMEOUT = 1.0
"""A request waits this long for the store, and then goes by the logouts that are known here."""


class Sessions:
    """Opens, checks and closes sessions. Each is the text "<random id>.<end>.<signature>"."""

    def __init__(self, token: str, urls: ConnectionURLs) -> None:
        self._key = f"{token} {urls.broker or ''}".encode()
        self._urls = urls
        self._closed: set[str] = set()
        self._reading: asyncio.Task[None] | None = None

    def sign(self, text: str) -> str:
        return hmac.new(self._key, text.encode(), "sha256").hexdigest()

    def open(self) -> str:
        unsigned = f"{secrets.token_hex(16)}.{time.time() + _LIFETIME:.0f}"
        return f"{unsigned}.{self.sign(unsigned)}"

    async def is_open(self, session: str) -> bool:
        if session_id := self._id_of(session):
            await io_thread.arun(self._learn_of_logouts())
        return bool(session_id) and session_id not in self._closed

    async def close(self, session: str) -> None:
        if session_id := self._id_of(session):
            self._closed.add(session_id)
            await io_thread.arun(self._announce_logout(session_id))

    def _id_of(self, session: str) -> str | None:
        """None if the session is forged or has run out."""
        unsigned, _, signature = session.rpartition(".")
        if not hmac.compare_digest(signature.encode(), self.sign(unsigned).encode()):
            return None
        session_id, _, end = unsigned.partition(".")
        return session_id if end.isdecimal() and time.time() < int(end) else None

    @cached_property
    def _connections(self) -> Connections:
        return Connections(self._urls)

    async def _learn_of_logouts(self) -> None:
        async def read() -> None:
            with suppress(PostroadError):
                if store := self._connections.store:
                    await require_existing_store(self._connections)
                    self._closed.update((await store.marks(LOGOUTS)).values)

        if self._reading is None or self._reading.done():
            self._reading = spawn("Reading the dashboard's logouts", read())
        await asyncio.wait([self._reading], timeout=_STORE_TIMEOUT)

    async def _announce_logout(self, session_id: str) -> None:
        async def write() -> None:
            if store := self._connections.store:
                await store.mark(LOGOUTS, session_id, "", _LIFETIME)

        await asyncio.wait([spawn("Storing a logout", write())], timeout=_STORE_TIMEOUT)
