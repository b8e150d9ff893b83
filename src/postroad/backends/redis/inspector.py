"""Admin operations on Redis: stats, peek, dead letters, the event log, purge and remove."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from typing import Any

from postroad.backends.redis.connection import RedisConnection
from postroad.backends.redis.entries import decode_failure, read_counters, to_envelope, to_lane
from postroad.backends.redis.scripts import ScriptCall
from postroad.backends.redis.server import RedisServer
from postroad.backends.shared.records import decode_event, decode_queue
from postroad.core.envelope import Envelope, StoredLetter
from postroad.core.errors import PostroadError
from postroad.core.specs import Catalog, QueueSpec
from postroad.ports.broker import (
    Finding,
    Inspector,
    Lookup,
    MessageState,
    QueuedMessage,
    QueueStats,
    TenantBacklog,
)

_START = "0-0"
_PARTS = {
    # "parked" comes last, so that a key's first message, which is never parked, is listed first.
    "waiting": ("filed", "front", "back", "delayed", "parked"),
    "delayed": ("delayed",),
    "running": ("filed", "front", "back"),
}
"""The streams that hold the messages of each state."""


class RedisInspector(Inspector):
    def __init__(self, server: RedisServer, connection: RedisConnection) -> None:
        self._server = server
        self._connection = connection

    async def catalog(self) -> Catalog:
        queues, events, _ = await self._connection.run(ScriptCall("catalog"))
        return Catalog(
            {queue.name: queue for queue in map(decode_queue, queues)},
            {event.name: event for event in map(decode_event, events)},
        )

    async def stats(self, queues: Sequence[QueueSpec]) -> list[QueueStats]:
        replies = await self._connection.run_all(
            [ScriptCall("stats", queue=queue.name) for queue in queues]
        )
        return [
            QueueStats(queue.name, ready, unacked, delayed, dead, consumers, age and age / 1000)
            for queue, (ready, unacked, delayed, dead, consumers, age) in zip(
                queues, replies, strict=True
            )
        ]

    async def tenants(self, queue: QueueSpec, limit: int) -> list[TenantBacklog]:
        deepest: list[TenantBacklog] = []
        after = None
        while page := await self._connection.run(
            ScriptCall("tenants", queue=queue.name, after=after)
        ):
            found = [TenantBacklog(name.decode(), ready) for name, ready in page]
            # The pages come in the order of the names, which a stable sort keeps among equals.
            deepest = sorted([*deepest, *found], key=lambda tenant: -tenant.ready)[:limit]
            after = found[-1].name
        return deepest

    async def check_health(self) -> list[Finding]:
        # The health checks run whenever a connection is opened, so open a new one.
        fresh = RedisConnection(self._server)
        await fresh.run(ScriptCall("find_queue", queue=""))
        await fresh.close()
        return list(self._server.findings)

    async def peek(
        self, queue: QueueSpec, state: MessageState, lookup: Lookup | None = None
    ) -> AsyncGenerator[list[QueuedMessage], None]:
        which = {"queue": queue.name, "lookup": lookup}
        for part in _PARTS[state]:
            if part == "delayed":
                pages = self._delayed_pages(is_due=state == "waiting", **which)
            else:
                pages = self._pages("peek", part=part, is_held=state == "running", **which)
            async for entries in pages:
                yield [_to_queued(state, *entry) for entry in entries]

    async def dead_letters(
        self, queue: QueueSpec, lookup: Lookup | None = None
    ) -> AsyncGenerator[list[StoredLetter], None]:
        if lookup:
            # If the server refuses to write, the search reads the letters that the index lacks.
            with suppress(PostroadError):
                while await self._connection.run(ScriptCall("index_dead", queue=queue.name)):
                    yield []
        async for entries in self._pages("read_dead", queue=queue.name, lookup=lookup):
            yield [_to_letter(entry_id.decode(), *fields[1::2]) for entry_id, fields in entries]

    async def redrive(self, queue: QueueSpec, letters: Sequence[StoredLetter]) -> int:
        moves = [(letter.receipt, to_lane(letter.envelope.key)) for letter in letters]
        return int(
            await self._connection.run(ScriptCall("redrive", queue=queue.name, letters=moves))
        )

    async def discard(self, queue: QueueSpec, letters: Sequence[StoredLetter]) -> int:
        ids = [letter.receipt for letter in letters]
        return int(await self._connection.run(ScriptCall("discard", queue=queue.name, ids=ids)))

    async def read_log(
        self, queue: QueueSpec, since: float, until: float
    ) -> AsyncGenerator[list[Envelope], None]:
        events = [{"name": event.name} for event in queue.events]
        for topic in sorted({event.topic for event in queue.events}):
            async for entries in self._pages("read_log", topic=topic, events=events):
                envelopes = (to_envelope(meta, body) for meta, body in entries)
                if page := [each for each in envelopes if since <= each.published_at < until]:
                    yield page

    async def purge(self, queue: QueueSpec) -> AsyncGenerator[int, None]:
        # Parked messages go first, because deleting a key's first message releases its next one.
        for part in ("parked", "delayed", "front", "back"):
            last = None
            while True:
                step = ScriptCall("purge", queue=queue.name, part=part, last=last)
                end, deleted = await self._connection.run(step)
                if not deleted:
                    break
                last = end.decode()
                yield deleted
        after, last = _START, None
        while True:
            step = ScriptCall("purge_filed", queue=queue.name, after=after, last=last)
            end, reached, deleted = await self._connection.run(step)
            if reached is None:
                return
            after, last = reached.decode(), end.decode()
            yield deleted

    async def remove(self, queue: QueueSpec) -> None:
        # Purge first, so that most messages are deleted by short scripts.
        async for _ in self.purge(queue):
            pass
        await self._connection.run(ScriptCall("remove", queue=queue.name))

    async def _pages(self, script: str, **arguments: Any) -> AsyncGenerator[list[Any], None]:
        """Read a stream up to its present end, with one call of the script for each page."""
        after, last = _START, None
        while True:
            step = ScriptCall(script, after=after, last=last, **arguments)
            end, reached, entries = await self._connection.run(step)
            if reached is None:
                return
            after, last = reached.decode(), end.decode()
            yield entries

    async def _delayed_pages(self, **arguments: Any) -> AsyncGenerator[list[Any], None]:
        cursor = [0, 0]
        while cursor:
            step = ScriptCall("peek_delayed", start=cursor[0], skip=cursor[1], **arguments)
            cursor, entries = await self._connection.run(step)
            yield entries


def _to_queued(
    state: MessageState, meta: bytes, body: bytes, marks: bytes, due_ms: int = 0
) -> QueuedMessage:
    due = due_ms / 1000 if state == "delayed" else None
    return QueuedMessage(to_envelope(meta, body), state, read_counters(marks)[0], due)


def _to_letter(entry_id: str, meta: bytes, body: bytes, stored_failure: bytes) -> StoredLetter:
    failure = decode_failure(stored_failure)
    failed_at = int(entry_id.partition("-")[0]) / 1000
    return StoredLetter(
        to_envelope(meta, body),
        failure.error,
        failure.traceback,
        failure.attempts,
        failed_at,
        receipt=entry_id,
    )
