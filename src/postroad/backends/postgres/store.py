"""The store on PostgreSQL: locks, dedup records, rate limits, marks and history."""

from msgspec import json

from postroad.backends.postgres.connection import PostgresConnection
from postroad.backends.postgres.outbox import SQL, Declare, PostgresOutbox
from postroad.ports.records import Records
from postroad.ports.store import LockResult, Marks, Reservation, Store


class PostgresStore(Store):
    """History has the `slow` connection, so that it holds up neither lock renewals nor sends."""

    def __init__(
        self,
        locking: PostgresConnection,
        sending: PostgresConnection,
        slow: PostgresConnection,
        records: Records,
        declare: Declare,
    ) -> None:
        self._locking = locking
        self._connection = sending
        self._slow = slow
        self.records = records
        self.outbox = PostgresOutbox(sending, declare)

    async def lock(self, owner: str, leases: dict[str, float]) -> list[LockResult]:
        answer = await self._locking.call("take_locks", {"owner": owner, "leases": leases})
        ours, done = map(set, json.decode(answer))
        return [LockResult.of(name, ours, done) for name in leases]

    async def unlock(self, owner: str, names: dict[str, float | None]) -> None:
        await self._locking.call("free_locks", {"owner": owner, "names": names})

    async def reserve(self, name: str, count: int, interval: float, horizon: float) -> Reservation:
        request = {"name": name, "count": count, "interval": interval, "horizon": horizon}
        return Reservation(*json.decode(await self._locking.call("reserve", request)))

    async def marks(self, kind: str) -> Marks:
        ((now, values),) = await self._connection.query(SQL["marks"], kind)
        return Marks(json.decode(values), now)

    async def mark(
        self, kind: str, name: str, value: str | None, keep: float | None = None
    ) -> None:
        request = {"kind": kind, "name": name, "value": value, "keep": keep}
        await self._connection.call("mark", request)

    async def add_history(self, page: str, labels: list[str], keep: float) -> None:
        await self._slow.call("add_history", {"content": page, "labels": labels, "keep": keep})

    async def find_history(self, label: str, limit: int) -> list[str]:
        return [page for (page,) in await self._slow.query(SQL["find_history"], label, limit)]

    async def prune(self) -> None:
        for operation in ("tidy_store", "tidy_history", "prune_records"):
            while json.decode(await self._connection.call(operation)):
                pass
