"""Waiting until messages have ended, on the I/O thread."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from postroad.client.records import pages
from postroad.client.results.store import ResultStore
from postroad.core.errors import Unavailable
from postroad.core.results.record import Result
from postroad.runtime.loops import SupervisedLoop

_POLL_INTERVAL = 1.0
"""The store's notification normally ends a wait. This covers one that is lost."""


class Waiter:
    """Serves all the waits of one app in a process. Reads that overlap share one round trip."""

    def __init__(self, store: ResultStore) -> None:
        self._store = store
        self._requests: list[tuple[Sequence[str], asyncio.Future[list[Result | None]]]] = []
        self._reader = SupervisedLoop("Reading results", self._read_requested)

    async def until_ended(self, names: Sequence[str]) -> list[Result | None]:
        """The records, once each has ended or is unknown. An outage only makes this take longer."""
        records = []
        for page in pages(names):
            ended: dict[str, Result | None] = {}
            pending = list(dict.fromkeys(page))
            while pending:
                # The last to be sent is likely to end last, so watching it saves reading the rest.
                last = pending.pop()
                ended[last] = await self._until_one_ended(last)
                found = zip(pending, await self.read(pending), strict=True) if pending else ()
                ended |= {name: each for name, each in found if each is None or each.has_ended}
                pending = [name for name in pending if name not in ended]
            records += [ended[name] for name in page]
        return records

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
