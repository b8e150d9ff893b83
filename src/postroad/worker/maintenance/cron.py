"""Sending one message for each tick of a task's schedule, by the store's clock."""

from collections.abc import Sequence

from postroad.client.producer import Producer, new_envelope
from postroad.core.envelope import Outgoing
from postroad.core.handler import TaskHandler
from postroad.core.schedule import tick_id
from postroad.ports.store import TICKS, Marks, Store
from postroad.runtime.callers import ASYNC
from postroad.worker.maintenance.task import MaintenanceTask

_MAX_SLEEP = 30.0
_WHILE_ANOTHER_WORKER_SENDS = 0.1


class CronScheduler(MaintenanceTask):
    """Every worker of a task runs this. For each tick, the one that gets the lock sends it."""

    def __init__(self, producer: Producer, store: Store, tasks: Sequence[TaskHandler]) -> None:
        super().__init__("Sending cron ticks")
        self._producer = producer
        self._store = store
        self._tasks = tasks
        self._has_caught_up = False

    async def step(self) -> float:
        marks = await self._store.marks(TICKS)
        ticks = {task: _next_tick(task, marks) for task in self._tasks}
        due = [task for task, tick in ticks.items() if tick is None or tick <= marks.now]
        self._has_caught_up |= not due
        if not due:
            return min(_MAX_SLEEP, *(tick - marks.now for tick in ticks.values() if tick))
        sent = [await self._send_if_due(task) for task in due]
        return 0 if all(sent) else _WHILE_ANOTHER_WORKER_SENDS

    async def is_done(self) -> bool:
        return self._has_caught_up

    async def _send_if_due(self, task: TaskHandler) -> bool:
        """Returns False if another worker has the lock."""
        queue = task.spec.name
        async with self._leadership(self._store, f"cron of {queue}") as is_leader:
            if is_leader:
                marks = await self._store.marks(TICKS)
                tick = _next_tick(task, marks)
                if tick is not None and tick > marks.now:
                    return True
                if tick is not None:
                    await self._send(task, tick)
                # The mark says "now" instead of the tick, so that missed ticks become one message.
                await self._store.mark(TICKS, queue, repr(marks.now))
        return is_leader

    async def _send(self, task: TaskHandler, tick: float) -> None:
        # After a crash right here the tick is sent again, and the worker skips it by its id.
        envelope = new_envelope(task.name, b"{}", task.default_key, tick_id(task.spec.name, tick))
        await self._producer.send(ASYNC, Outgoing(task.spec, envelope))


def _next_tick(task: TaskHandler, marks: Marks) -> float | None:
    """None for a schedule that is new, and so has missed nothing."""
    assert task.options.schedule is not None
    sent_until = marks.values.get(task.spec.name)
    return None if sent_until is None else task.options.schedule.next_after(float(sent_until))
