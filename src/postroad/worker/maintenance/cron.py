"""Sends one message for each tick of a task's schedule, by the store's clock."""

import time
from collections.abc import Sequence

from postroad.core.envelope import Envelope, Outgoing, new_id
from postroad.core.handler import TaskHandler
from postroad.core.schedule import tick_id
from postroad.ports.broker import Broker
from postroad.ports.store import TICKS, Marks, Store
from postroad.worker.maintenance.task import MaintenanceTask

_LONGEST_NAP = 30.0
_WHILE_ANOTHER_SENDS = 0.1


class Cron(MaintenanceTask):
    def __init__(self, broker: Broker, store: Store, tasks: Sequence[TaskHandler]) -> None:
        super().__init__("Sending cron ticks")
        self._broker = broker
        self._store = store
        self._tasks = tasks
        self._caught_up = False

    async def step(self) -> float:
        marks = await self._store.marks(TICKS)
        ticks = {task: _next_tick(task, marks) for task in self._tasks}
        due = [task for task, tick in ticks.items() if tick is None or tick <= marks.now]
        self._caught_up |= not due
        if not due:
            return min(_LONGEST_NAP, *(tick - marks.now for tick in ticks.values() if tick))
        sent = [await self._tick(task) for task in due]
        return 0 if all(sent) else _WHILE_ANOTHER_SENDS

    async def is_done(self) -> bool:
        return self._caught_up

    async def _tick(self, task: TaskHandler) -> bool:
        queue = task.spec.name
        async with self._elected(self._store, f"cron of {queue}") as elected:
            if elected:
                marks = await self._store.marks(TICKS)
                tick = _next_tick(task, marks)
                if tick is not None and tick > marks.now:
                    return True
                if tick is not None:
                    await self._send(task, tick)
                # Up to now, and not just to that tick: downtime is made up for once.
                await self._store.mark(TICKS, queue, repr(marks.now))
        return elected

    async def _send(self, task: TaskHandler, tick: float) -> None:
        # After a crash right here it is sent again, and the worker skips it by its id.
        message_id = tick_id(task.spec.name, tick)
        envelope = Envelope(
            message_id, task.name, task.default_key, new_id(), None, time.time(), b"{}"
        )
        for error in (await self._broker.send([Outgoing(task.spec, envelope)])).values():
            raise error


def _next_tick(task: TaskHandler, marks: Marks) -> float | None:
    """None for a schedule that is new, and so has missed nothing."""
    assert task.options.schedule is not None
    sent_until = marks.values.get(task.spec.name)
    return None if sent_until is None else task.options.schedule.next_after(float(sent_until))
