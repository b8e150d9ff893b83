"""Outbox entries in a transaction that the test never commits. An inline drain takes those too."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

from postroad.client.sessions import UserSession
from postroad.ports.store import Session

_VISIBLE = {
    "SQLite": "SELECT CAST(content AS TEXT) FROM postroad_outbox WHERE backend = ?",
    "PostgreSQL": "SELECT content FROM postroad.outbox WHERE backend = ?",
}


class UncommittedEntries:
    """Reads entries through the connections that wrote them, so that a rollback still counts."""

    def __init__(self, prefix: str, deliver: Callable[[bytes], Awaitable[None]]) -> None:
        self._prefix = prefix
        self._deliver = deliver
        self._writers: dict[bytes, UserSession] = {}
        self._delivered: set[bytes] = set()

    def add(self, session: Session, content: bytes) -> None:
        assert isinstance(session, UserSession)
        self._writers[content] = session

    def take_committed(self, content: bytes) -> bool:
        """Note that the relay has found this entry. Returns False if it was delivered already."""
        self._writers.pop(content, None)
        return content not in self._delivered

    async def deliver_visible(self, *, of_async: bool) -> None:
        """Deliver the entries that blocking connections still see, or that async ones do."""
        for content, session in list(self._writers.items()):
            if session.is_async is of_async:
                is_visible = content in await self._visible_to(session)
                await session.on_io_thread(self._deliver_once(content, is_visible))

    async def _visible_to(self, session: UserSession) -> list[bytes]:
        with suppress(Exception):  # The connection is closed, or its transaction has failed.
            rows = await session.execute_if_open(_VISIBLE[session.dialect], (self._prefix,))
            return [text.encode() for (text,) in rows]
        return []

    async def _deliver_once(self, content: bytes, is_visible: bool) -> None:
        if self._writers.pop(content, None) and is_visible:
            self._delivered.add(content)
            await self._deliver(content)
