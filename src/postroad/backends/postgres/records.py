"""Records on PostgreSQL."""

from collections.abc import Callable, Sequence
from functools import partial

from msgspec import json

from postroad.backends.postgres.connection import PostgresConnection
from postroad.backends.shared.records import batches_by_size, to_json
from postroad.backends.shared.sql import PAGE_BYTES, load_statements
from postroad.backends.shared.watches import RemoteWatcher
from postroad.core.urls import BrokerURL
from postroad.ports.records import Conflicts, DueRecords, Record, RecordPage, Records, RecordWrite
from postroad.ports.store import Session

SQL = load_statements(__package__, "records.sql")

_CHANNEL = "postroad_records"

_decode_conflicts = json.Decoder(list[tuple[str, int | None, str | None]]).decode
_decode_due = json.Decoder(tuple[list[str], float | None, float]).decode


class PostgresRecords(Records):
    """Records use a connection of their own, so they hold up neither lock renewals nor sends."""

    def __init__(self, url: BrokerURL) -> None:
        self._connection = PostgresConnection(url)
        self._watcher = _PostgresWatcher(self._connection)

    async def read(self, names: Sequence[str]) -> RecordPage:
        rows = await self._connection.query(SQL["read"], to_json(names))
        records: list[Record | None] = [None] * len(names)
        for _, at, version, value in rows:
            if at is not None:
                records[at] = Record(version, value)
        return RecordPage(records, now=rows[0][0])

    async def write(self, writes: Sequence[RecordWrite]) -> Conflicts:
        conflicts: Conflicts = {}
        too_large = []
        for batch in batches_by_size(writes, PAGE_BYTES):
            notify = [write.name for write in batch if write.notify]
            request = to_json({"writes": _to_rows(batch), "notify": notify})
            procedure = "run_and_notify" if notify else "run"
            answer, _ = await self._connection.run("write_records", request, procedure)
            self._watcher.watches.notify(notify)
            for name, version, value in _decode_conflicts(answer):
                conflicts[name] = _to_record(version, value)
                if version is not None and value is None:
                    too_large.append(name)
        if too_large:
            conflicts.update(zip(too_large, (await self.read(too_large)).records, strict=True))
        return conflicts

    async def due(self, app: str, limit: int) -> DueRecords:
        answer = await self._connection.call("due_records", {"app": app, "limit": limit})
        return DueRecords(*_decode_due(answer))

    async def names(self, queue: str, after: str, limit: int) -> list[str]:
        return [name for (name,) in await self._connection.query(SQL["names"], queue, after, limit)]

    def watch(self, name: str, on_change: Callable[[], None]) -> Callable[[], None]:
        return self._watcher.watch(name, on_change)

    async def close(self) -> None:
        await self._watcher.stop()
        await self._connection.close()


async def write_in_session(session: Session, writes: Sequence[RecordWrite]) -> Conflicts:
    conflicts: Conflicts = {}
    for batch in batches_by_size(writes, PAGE_BYTES):
        ((answer,),) = await session.execute(SQL["write_in_session"], (to_json(_to_rows(batch)),))
        for name, version, value in _decode_conflicts(answer):
            conflicts[name] = _to_record(version, value)
    return conflicts


class _PostgresWatcher(RemoteWatcher):
    """Hears of changed records through LISTEN, or polls if the connection goes through a pooler."""

    def __init__(self, polling: PostgresConnection) -> None:
        super().__init__()
        self._polling = polling
        self._listening = PostgresConnection(polling.url)

    async def listen(self, seconds: float) -> bool:
        # A pooler would lend the session that listens to other clients.
        if await self._listening.is_pooled():
            return False
        on_start = partial(self.watches.notify, self.watches)
        await self._listening.listen(self._on_notify, seconds, _CHANNEL, on_start)
        return True

    async def disconnect(self) -> None:
        await self._listening.close()

    async def versions(self, names: list[str]) -> dict[str, int | None]:
        return {
            row[0]: row[1] for row in await self._polling.query(SQL["versions"], to_json(names))
        }

    def _on_notify(self, name: str) -> None:
        self.watches.notify([name])


def _to_rows(writes: Sequence[RecordWrite]) -> list[tuple[object, ...]]:
    """Writes as `postroad.to_record_writes` reads them."""
    rows: list[tuple[object, ...]] = []
    for w in writes:
        version, value = (w.record.version, w.record.value.decode()) if w.record else (None, None)
        due = w.due if w.keep is None else None
        rows.append((w.expected, version, w.keep, due, w.name, w.app, w.queue, value))
    return rows


def _to_record(version: int | None, value: str | None) -> Record | None:
    return None if version is None or value is None else Record(version, value.encode())
