"""Records on Redis. lua/lib/records.lua describes how they are stored."""

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from struct import Struct

from redis.asyncio.connection import AbstractConnection
from redis.exceptions import NoPermissionError

from postroad.backends.redis.connection import DEFAULT_TIMEOUT, RedisConnection
from postroad.backends.redis.errors import CLIENT_ERRORS
from postroad.backends.redis.scripts import ScriptCall, milliseconds
from postroad.backends.redis.server import RedisServer
from postroad.backends.shared.records import batches_by_size
from postroad.backends.shared.watches import RemoteWatcher
from postroad.core.errors import QueueFull
from postroad.ports.records import Conflicts, DueRecords, Record, RecordPage, Records, RecordWrite

_MAX_BATCH_BYTES = 4 * 2**20
"""The server does nothing else while a script runs, so one call writes little more than this."""

_NONE = -1
_ENTRY = Struct("<dddHB")
"""A write's expected version, `keep`, `due`, group (see `_to_call`) and `notify`."""
_VERSION = Struct("<d")
_HEADER = Struct("<dd")
"""The expiry time and the version, with which a stored record starts."""


class RedisRecords(Records):
    """Records use a connection of their own, so they hold up neither lock renewals nor sends."""

    def __init__(self, server: RedisServer) -> None:
        self._connection = RedisConnection(server)
        self._watcher = _RedisWatcher(server, self)

    async def read(self, names: Sequence[str]) -> RecordPage:
        records: list[Record | None] = []
        while True:
            call = ScriptCall("read_records", *map(str.encode, names[len(records) :]))
            clock, page = await self._connection.run(call)
            now = _to_seconds(clock)
            records += [stored and _to_record(stored, now) for stored in page]
            if len(records) == len(names):
                return RecordPage(records, now)

    async def write(self, writes: Sequence[RecordWrite]) -> Conflicts:
        only_adds = all(write.expected is None and write.record for write in writes)
        conflicts: Conflicts = {}
        for batch in batches_by_size(writes, _MAX_BATCH_BYTES):
            try:
                conflicts |= await self._write(
                    "add_records" if only_adds else "change_records", batch
                )
            except QueueFull:
                # A worker may have to add a record before it can finish a message.
                conflicts |= await self._write("add_records_when_full", batch)
        return conflicts

    async def due(self, app: str, limit: int) -> DueRecords:
        call = ScriptCall("due_records", app=app, limit=limit)
        clock, names, next_at = await self._connection.run(call)
        return DueRecords(
            list(map(bytes.decode, names)), next_at and float(next_at), _to_seconds(clock)
        )

    async def names(self, queue: str, after: str, limit: int) -> list[str]:
        call = ScriptCall("list_records", queue=queue, after=after, limit=limit)
        return list(map(bytes.decode, await self._connection.run(call)))

    def watch(self, name: str, on_change: Callable[[], None]) -> Callable[[], None]:
        return self._watcher.watch(name, on_change)

    async def close(self) -> None:
        await self._watcher.stop()
        await self._connection.close()

    async def _write(self, script: str, writes: Sequence[RecordWrite]) -> Conflicts:
        reply = await self._connection.run(_to_call(script, writes), durably=True)
        return {
            name.decode(): stored and _to_record(stored)
            for name, stored in zip(reply[::2], reply[1::2], strict=True)
        }


class _RedisWatcher(RemoteWatcher):
    """Subscribes to one channel that names all changed records, so a new watch costs no command."""

    def __init__(self, server: RedisServer, records: RedisRecords) -> None:
        super().__init__()
        self._server = server
        self._records = records
        self._channel = f"postroad:{{:store}}:records:changes:{server.settings.database}"
        self._connection: AbstractConnection | None = None

    async def listen(self, seconds: float) -> bool:
        try:
            connection = await self._subscribe()
            self.watches.notify(self.watches)
            ends_at = time.monotonic() + seconds
            while (left := ends_at - time.monotonic()) > 0:
                self._on_message(await connection.read_response(timeout=left))
        except NoPermissionError:
            return False
        except CLIENT_ERRORS as error:
            await self.disconnect()
            raise self._server.translate_error(error) from None
        return True

    async def disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            await connection.disconnect(nowait=True)

    async def versions(self, names: list[str]) -> dict[str, int | None]:
        records = (await self._records.read(names)).records
        return {
            name: record.version if record else None
            for name, record in zip(names, records, strict=True)
        }

    async def _subscribe(self) -> AbstractConnection:
        """Subscribing again changes nothing, but the answer shows that the connection is alive."""
        if self._connection is None or self._server.is_replaced(self._connection):
            await self.disconnect()
            self._connection = await self._server.connect(DEFAULT_TIMEOUT)
        async with asyncio.timeout(DEFAULT_TIMEOUT):
            await self._connection.send_command("SUBSCRIBE", self._channel)
            self._on_message(await self._connection.read_response())
        return self._connection

    def _on_message(self, message: list[bytes] | None) -> None:
        if message and message[0] == b"message":
            self.watches.notify(message[2].decode().split("\0"))


def _to_call(script: str, writes: Sequence[RecordWrite]) -> ScriptCall:
    """Encode writes for write_records.lua. A group is the writes with the same app and queue."""
    groups: dict[tuple[str, str], int] = {}
    keeps = {
        keep: _NONE if keep is None else milliseconds(keep) for keep in {w.keep for w in writes}
    }
    entries = [
        _ENTRY.pack(
            _NONE if w.expected is None else w.expected,
            keeps[w.keep],
            math.inf if w.due is None else w.due,
            groups.setdefault((w.app, w.queue), len(groups) + 1),
            w.notify,
        )
        for w in writes
    ]
    names = [w.name.encode() for w in writes]
    records = [
        _VERSION.pack(w.record.version) + w.record.value if w.record else b"" for w in writes
    ]
    return ScriptCall(script, b"".join(entries), *names, *records, groups=list(groups))


def _to_record(stored: bytes, now: float = 0) -> Record | None:
    expires_at, version = _HEADER.unpack_from(stored)
    return None if 0 < expires_at <= now * 1000 else Record(int(version), stored[_HEADER.size :])


def _to_seconds(clock: list[bytes]) -> float:
    seconds, microseconds = map(int, clock)
    return seconds + microseconds / 1e6
