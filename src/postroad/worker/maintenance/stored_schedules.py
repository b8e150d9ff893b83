"""Sending the ticks of the schedules that an app has saved in the store."""

import asyncio
import time
from collections.abc import Mapping
from functools import partial

from postroad.client import schedules
from postroad.client.producer import Producer
from postroad.client.records import PAGE
from postroad.client.schedules import SavedSchedule
from postroad.core.envelope import new_id
from postroad.core.handler import Handler, TaskHandler
from postroad.core.log import log
from postroad.core.text import counted, summarise
from postroad.runtime.callers import ASYNC
from postroad.worker.maintenance.task import MIN_INTERVAL, MaintenanceTask, time_to_next_poll

_POLL_INTERVAL = 2.0
_LOCKED_INTERVAL = 0.1


class StoredSchedules(MaintenanceTask):
    """Polls the store for an app's due schedules, and sends their ticks.

    Every worker of the app does this. If several find the same tick, only one sends it.
    """

    def __init__(self, app: str, producer: Producer, handlers: Mapping[str, Handler]) -> None:
        super().__init__("Sending the ticks of stored schedules")
        self._listing = schedules.listing_of(app)
        self._producer = producer
        self._handlers = handlers
        self._store = producer.schedules
        self._has_caught_up = False

    async def step(self) -> float:
        due = await self._store.records.due(self._listing, PAGE)
        if due.names:
            return MIN_INTERVAL if await self._send_ticks(due.names) else _LOCKED_INTERVAL
        self._has_caught_up = True
        return time_to_next_poll(due, _POLL_INTERVAL)

    async def is_done(self) -> bool:
        return self._has_caught_up

    async def _send_ticks(self, names: list[str]) -> bool:
        """Return whether any tick was taken. A locked or failing schedule delays no other."""
        sender = new_id()
        take = partial(schedules.take_tick, sender)
        found = await self._store.update(((name, take) for name in names), skip_locked=True)
        taken = {name: each for name, each in found.items() if each and each.sender == sender}
        # After a crash right here the ticks are sent again, and workers skip them by their ids.
        ends = await asyncio.gather(*map(self._send, taken.values()), return_exceptions=True)
        errors = {name: end for name, end in zip(taken, ends, strict=True) if end is not None}
        advances = [
            (name, partial(schedules.advance, each.next_tick))
            for name, each in taken.items()
            if name not in errors
        ]
        await self._store.update(advances, guesses=taken, skip_locked=True)
        if errors:
            name, error = next(iter(errors.items()))
            text = "Could not send %s, and will try again. The first is of the %s: %s"
            log.warning(text, counted(len(errors), "tick"), name, summarise(error))
        return bool(taken)

    async def _send(self, schedule: SavedSchedule) -> None:
        schedule.timing.check()
        message = schedule.message(time.time())
        # The task's options may have changed since the schedule was saved.
        if isinstance(handler := self._handlers.get(schedule.queue.name), TaskHandler):
            message.destination = handler.spec
            if handler.options.keep_result:
                expiry = self._producer.connections.features.expiry
                message.send = handler.send_of(message.envelope, expiry)
        await self._producer.send(ASYNC, message)
