"""Waiting until messages have ended, on the I/O thread."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from postroad.client.results.store import ResultStore
from postroad.core.errors import Unavailable
from postroad.core.results.record import Result, record_name
from postroad.core.rng import rng
from postroad.runtime.loops import SupervisedLoop

_POLL_INTERVAL = 1.0
"""The store's notification normally ends a wait. Polling covers a notification that is lost."""
_MIN_INTERVAL = 0.1


class Waiter:
    """Serves all the waits of one app in a process. Reads that overlap share one round trip."""

    def __init__(self, store: ResultStore) -> None:
        self._store = store
        self._requests: list[tuple[Sequence[str], asyncio.Future[list[Result | None]]]] = []
        self._reader = SupervisedLoop("Reading results", self._read_requested)

    async def until_ended(self, names: Sequence[str]) -> list[Result | None]:
        """The records, once each has ended or is unknown. An outage only makes this take longer."""
        records: dict[str, Result | None] = {}
        pending = list(dict.fromkeys(names))
        # Watching one record saves reading the rest. The last to be sent is likely to end last.
        watched = pending[-1]
        while len(pending) > 1:
            records.update(zip(pending, await self.read(pending), strict=True))
            unfinished = [
                each for name in pending if (each := records[name]) and not each.has_ended
            ]
            pending = [record_name(each.queue, each.id) for each in unfinished]
            if len(pending) > 1:
                # About half of the others end before a random one, so few rounds are needed.
                if watched not in pending:
                    watched = rng.choice(pending)
                # Read the others again before any of them can have both ended and expired.
                interval = max(min(each.keep for each in unfinished) / 2, _MIN_INTERVAL)
                with suppress(TimeoutError):
                    async with asyncio.timeout(interval):
                        await self._until_one_ended(watched)
        for name in pending:
            records[name] = await self._until_one_ended(name)
        return [records[name] for name in names]

    async def _until_one_ended(self, name: str) -> Result | None:
        changed = asyncio.Event()
        stop_watching = self._store.records.watch(name, changed.set)
        try:
            while True:
                changed.clear()
                (record,) = await self.read([name])
                if record is None or record.has_ended:
                    return record
                with suppress(TimeoutError):
                    async with asyncio.timeout(_POLL_INTERVAL):
                        await changed.wait()
        finally:
            stop_watching()

    async def read(self, names: Sequence[str]) -> list[Result | None]:
        """The records as they are now, or as soon as an outage of the store is over."""
        answer = asyncio.get_running_loop().create_future()
        self._requests.append((names, answer))
        self._reader.wake()
        records: list[Result | None] = await answer
        return records

    async def _read_requested(self) -> None:
        requests, self._requests = [each for each in self._requests if not each[1].done()], []
        try:
            found = iter(await self._store.read([name for names, _ in requests for name in names]))
        except Unavailable:
            self._requests += requests
            raise
        except Exception as error:
            for _, answer in requests:
                if not answer.done():
                    answer.set_exception(error)
            return
        for names, answer in requests:
            records = [next(found) for _ in names]
            if not answer.done():
                answer.set_result(records)
