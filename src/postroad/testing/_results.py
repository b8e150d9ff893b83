"""Results in the kit: a clock that can skip, and waits that cannot hang."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from msgspec.structs import replace

from postroad.client.producer import Producer
from postroad.client.results.store import Change, ResultStore
from postroad.client.results.tracker import ResultTracker
from postroad.client.transaction import Transaction
from postroad.core.errors import ConfigError
from postroad.core.results import transitions
from postroad.core.results.record import Result
from postroad.ports.records import Conflicts, DueRecords, RecordPage, Records, RecordWrite
from postroad.runtime import io_thread
from postroad.runtime.callers import Caller

_WORKER_CHECK_INTERVAL = 0.1
"""How often a wait checks for a worker. A drain in another thread must start by then."""


class KitRecords(Records):
    """Records whose clock is ahead by the time that drains have skipped.

    They still expire in real time.
    """

    def __init__(self, records: Records) -> None:
        self._records = records
        self.skipped = 0.0
        self.writes = 0

    async def read(self, names: Sequence[str]) -> RecordPage:
        page = await self._records.read(names)
        return RecordPage(page.records, page.now + self.skipped)

    async def write(self, writes: Sequence[RecordWrite]) -> Conflicts:
        self.writes += 1
        return await self._records.write([self._in_real_time(write) for write in writes])

    async def due(self, app: str, limit: int) -> DueRecords:
        due = await self._records.due(app, limit)
        return DueRecords(
            due.names, due.next_at and due.next_at + self.skipped, due.now + self.skipped
        )

    async def names(self, queue: str, after: str, limit: int) -> list[str]:
        return await self._records.names(queue, after, limit)

    def watch(self, name: str, on_change: Callable[[], None]) -> Callable[[], None]:
        return self._records.watch(name, on_change)

    def _in_real_time(self, write: RecordWrite) -> RecordWrite:
        return write if write.due is None else replace(write, due=write.due - self.skipped)


@dataclass(eq=False)
class PendingChange:
    """A change to a record that was made in a user's transaction, and that waits for its commit."""

    change: Change
    store: ResultStore
    earlier: Sequence["PendingChange"] = ()
    """The record's other pending changes that this transaction can see. The outbox sets this."""

    async def apply(self) -> None:
        """As in production, the follow-up is left to the workers."""
        await self.store.update([self.change, (self.change[0], transitions.hand_over_follow_up)])

    def on_commit(self) -> None:
        io_thread.run(self.apply())


class PendingWrite(RecordWrite, kw_only=True):
    """Carries a `PendingChange` through the checks of `Transaction` to the kit's outbox."""

    pending: PendingChange


class KitTracker(ResultTracker):
    """Applies a transaction's changes to records after its commit, and refuses waits that hang.

    The changes cannot be part of the transaction, as the kit's records are in another database.
    """

    def __init__(
        self,
        producer: Producer,
        relay: Callable[[], Awaitable[None]],
        has_worker: Callable[[], bool],
    ) -> None:
        super().__init__(producer.connections, producer.buffer)
        self._relay = relay
        self._has_worker = has_worker

    async def change(
        self, caller: Caller, transaction: Transaction | None, change: Change
    ) -> Result | None:
        if transaction is None:
            await caller.on_io_thread(self._catch_up())
            return await super().change(caller, None, change)
        # Relaying here could wait for the very lock that the transaction holds.
        name, pending = change[0], PendingChange(change, self.store)
        write = PendingWrite(name, None, None, "", "", pending=pending)
        await transaction.write_records(caller, self._connections, [write])
        (record,) = await caller.on_io_thread(self.store.read([name]))
        for each in (*pending.earlier, pending):
            record = each.change[1](record, self.store.now())
        pending.earlier = ()
        return record

    async def read(self, names: Sequence[str]) -> list[Result | None]:
        await self._catch_up()
        return await super().read(names)

    async def until_ended(self, names: Sequence[str]) -> list[Result | None]:
        await self._catch_up()
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_WORKER_CHECK_INTERVAL):
                    return await super().until_ended(names)
            could_end = self._has_worker()
            records = await self.read(names)
            unfinished = next((each for each in records if each and not each.has_ended), None)
            if unfinished is None:
                return records
            if not could_end:
                raise ConfigError(
                    f"{unfinished.queue} {unfinished.id} has not ended, and in the test kit nothing"
                    f" runs while you wait for it. {_remedy(unfinished)}"
                )

    async def _catch_up(self) -> None:
        await asyncio.shield(self._relay())  # A caller's timeout must not stop it halfway.


def _remedy(record: Result) -> str:
    wait = record.workflow.wait if record.workflow and record.workflow.is_suspended else None
    if wait and wait.signal:
        return f"It waits for {wait.signal}. Send that with signal(), then call kit.drain()."
    return "Call kit.drain() first."
