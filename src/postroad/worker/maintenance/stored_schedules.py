"""Sending the ticks of the schedules that an app has saved in the store."""

import asyncio
import time
from functools import partial

from postroad.client import schedules
from postroad.client.producer import Producer
from postroad.client.records import PAGE
from postroad.core.envelope import new_id
from postroad.runtime.callers import ASYNC
from postroad.worker.maintenance.task import MaintenanceTask

_POLL_INTERVAL = 2.0
_MIN_INTERVAL = 0.01


class StoredSchedules(MaintenanceTask):
    """Every worker of the app does this. Of those that find a tick due, one gets to send it."""

    def __init__(self, app: str, producer: Producer) -> None:
        super().__init__("Sending the ticks of stored schedules")
        self._listing = schedules.listing_of(app)
        self._producer = producer
        self._store = producer.schedules
        self._has_caught_up = False

    async def step(self) -> float:
        due = await self._store.records.due(self._listing, PAGE)
        if due.names:
            await self._send(due.names)
            return _MIN_INTERVAL
        self._has_caught_up = True
        if due.next_at is None:
            return _POLL_INTERVAL
        return min(max(due.next_at - due.now, _MIN_INTERVAL), _POLL_INTERVAL)

    async def is_done(self) -> bool:
        return self._has_caught_up

    async def _send(self, names: list[str]) -> None:
        sender = new_id()
        found = await self._store.update((n, partial(schedules.take_tick, sender)) for n in names)
        taken = {name: each for name, each in found.items() if each and each.sender == sender}
        # After a crash right here the ticks are sent again, and workers skip them by their ids.
        sends = (self._producer.send(ASYNC, each.message(time.time())) for each in taken.values())
        ends = dict(zip(taken, await asyncio.gather(*sends, return_exceptions=True), strict=True))
        errors = {name: end for name, end in ends.items() if isinstance(end, BaseException)}
        await self._store.update(
            [
                (name, partial(schedules.advance, each.next_tick))
                for name, each in taken.items()
                if name not in errors
            ],
            guesses=taken,
        )
        for error in errors.values():
            raise error
