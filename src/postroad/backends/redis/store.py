"""The store on Redis: locks, dedup records, rate limits, marks and history."""

from postroad.backends.redis.connection import RedisConnection
from postroad.backends.redis.records import RedisRecords
from postroad.backends.redis.scripts import ScriptCall, milliseconds
from postroad.backends.redis.server import RedisServer
from postroad.ports.store import LockResult, Marks, Reservation, Store


class RedisStore(Store):
    outbox = None

    def __init__(self, server: RedisServer) -> None:
        self._connection = RedisConnection(server)
        # History has its own connection, so that it does not hold up lock renewals.
        self._history = RedisConnection(server)
        self.records = self._records = RedisRecords(server)

    async def lock(self, owner: str, leases: dict[str, float]) -> list[LockResult]:
        wanted = [(name, milliseconds(lease)) for name, lease in leases.items()]
        return list(
            map(
                LockResult,
                await self._connection.run(ScriptCall("lock", owner=owner, leases=wanted)),
            )
        )

    async def unlock(self, owner: str, names: dict[str, float | None]) -> None:
        ended = [(name, milliseconds(keep or 0)) for name, keep in names.items()]
        await self._connection.run(
            ScriptCall("unlock", owner=owner, names=ended), durably=any(names.values())
        )

    async def reserve(self, name: str, count: int, interval: float, horizon: float) -> Reservation:
        call = ScriptCall("reserve", name=name, count=count, interval=interval, horizon=horizon)
        granted, wait = await self._connection.run(call)
        return Reservation(granted, float(wait))

    async def marks(self, kind: str) -> Marks:
        now, pairs = await self._connection.run(ScriptCall("marks", kind=kind))
        return Marks({name.decode(): value.decode() for name, value in pairs}, now / 1000)

    async def mark(
        self, kind: str, name: str, value: str | None, keep: float | None = None
    ) -> None:
        keep_ms = None if keep is None else milliseconds(keep)
        await self._connection.run(
            ScriptCall("mark", kind=kind, name=name, value=value, keep=keep_ms)
        )

    async def add_history(self, page: str, labels: list[str], keep: float) -> None:
        call = ScriptCall("add_history", page.encode(), labels=labels, keep=milliseconds(keep))
        await self._history.run(call)

    async def find_history(self, label: str, limit: int) -> list[str]:
        pages = await self._history.run(ScriptCall("find_history", label=label, limit=limit))
        return [page.decode() for page in pages]

    async def prune(self) -> None:
        for script in ("expire", "expire_records"):
            while await self._connection.run(ScriptCall(script)):
                pass

    async def close(self) -> None:
        await self._connection.close()
        await self._history.close()
        await self._records.close()
