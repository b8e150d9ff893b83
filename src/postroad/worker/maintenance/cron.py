"""Sending one message for each tick of a task's schedule, by the store's clock."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

import msgspec

from postroad.client.producer import Producer, new_envelope
from postroad.client.schedules import Timing
from postroad.core.envelope import Outgoing
from postroad.core.handler import TaskHandler
from postroad.core.schedule import Schedule, tick_id
from postroad.ports.store import LAST_TICKS, SCHEDULES, TICKS, TIMINGS, Marks, Store
from postroad.runtime.callers import ASYNC
from postroad.runtime.loops import SupervisedLoop
from postroad.worker.maintenance.task import MaintenanceTask

_MAX_SLEEP = 30.0
_LOCK_RETRY_DELAY = 0.1
_MAX_CONCURRENT_SENDS = 8
_MAX_CLOCK_STEP = 60.0
"""A stored time that is further in the future than this was written by a wrong clock."""
_NO_SCHEDULE = "none"


class _CronTask:
    """A task with a schedule. It has a loop of its own, so that its failures delay no other."""

    def __init__(
        self,
        handler: TaskHandler,
        schedule: Schedule,
        send: Callable[["_CronTask"], Awaitable[None]],
    ) -> None:
        self.handler = handler
        self.queue = handler.spec.name
        self.schedule = schedule
        self.fingerprint = schedule.fingerprint()
        self.loop = SupervisedLoop(f"Sending the cron tick of {self.queue}", partial(send, self))

    def next_tick(self, marks: Marks) -> float | None:
        """The time of the first unsent tick. None if the store has no usable time to count from."""
        stored = marks.values.get(self.queue)
        if stored is None or float(stored) > marks.now + _MAX_CLOCK_STEP:
            return None
        return self.schedule.next_after(float(stored))


class CronScheduler(MaintenanceTask):
    """Sends the cron ticks of an app's tasks.

    Every worker of a task runs this. For each tick, the worker that gets the lock sends it.
    """

    def __init__(self, producer: Producer, store: Store, handlers: Sequence[TaskHandler]) -> None:
        super().__init__("Sending cron ticks")
        self._producer = producer
        self._store = store
        self._tasks = [
            _CronTask(handler, schedule, self._send_if_due)
            for handler in handlers
            if (schedule := handler.options.schedule)
        ]
        self._unscheduled = [h.spec.name for h in handlers if not h.options.schedule]
        self._sending = asyncio.Semaphore(_MAX_CONCURRENT_SENDS)
        self._has_checked_schedules = False
        self._has_caught_up = not self._tasks

    async def step(self) -> float | None:
        if not self._has_checked_schedules:
            await self._restart_changed_schedules()
            await self._store_timings()
            self._has_checked_schedules = True
        if not self._tasks:
            return None
        marks, delays = await self._store.marks(TICKS), []
        for task in self._tasks:
            tick = task.next_tick(marks)
            if tick is not None and tick > marks.now:
                delays.append(tick - marks.now)
            elif task.loop.is_idle:  # It wakes this loop again when it has finished.
                task.loop.wake()
        self._has_caught_up |= len(delays) == len(self._tasks)
        return min([_MAX_SLEEP, *delays])

    async def is_done(self) -> bool:
        return self._has_caught_up

    def cancel(self) -> None:
        super().cancel()
        for task in self._tasks:
            task.loop.cancel()

    async def _restart_changed_schedules(self) -> None:
        """Make each changed schedule count from now, so that it sends no tick for the past.

        This is done only as a worker starts. Old and new workers overlap during a deploy, and would
        otherwise keep restarting each other's schedules.
        """
        stored = await self._store.marks(SCHEDULES)
        for task in self._tasks:
            previous = stored.values.get(task.queue)
            # With no fingerprint, the time is from a release that stored none, and is trusted.
            if previous not in (None, task.fingerprint):
                await self._store.mark(TICKS, task.queue, repr(stored.now))
            if previous != task.fingerprint:
                await self._store.mark(SCHEDULES, task.queue, task.fingerprint)
        for queue in self._unscheduled:
            if stored.values.get(queue, _NO_SCHEDULE) != _NO_SCHEDULE:
                await self._store.mark(TIMINGS, queue, None)
                await self._store.mark(SCHEDULES, queue, _NO_SCHEDULE)

    async def _store_timings(self) -> None:
        """Store each schedule as it is written, for tools that list schedules without the app."""
        for task in self._tasks:
            timing = msgspec.json.encode(Timing(*task.schedule.as_written()))
            await self._store.mark(TIMINGS, task.queue, timing.decode())

    async def _send_if_due(self, task: _CronTask) -> None:
        async with self._sending, self._leadership(self._store, f"cron of {task.queue}") as leads:
            if leads:
                marks = await self._store.marks(TICKS)
                tick = task.next_tick(marks)
                if tick is None or tick <= marks.now:
                    if tick is not None:
                        await self._send(task, tick)
                        await self._store.mark(LAST_TICKS, task.queue, repr(tick))
                    # We store "now" instead of the tick, so that missed ticks become one message.
                    await self._store.mark(TICKS, task.queue, repr(marks.now))
                    await self._store.mark(SCHEDULES, task.queue, task.fingerprint)
        if not leads:
            await asyncio.sleep(_LOCK_RETRY_DELAY)
        self.loop.wake()

    async def _send(self, task: _CronTask, tick: float) -> None:
        # After a crash right here the tick is sent again, and the worker skips it by its id.
        handler = task.handler
        envelope = new_envelope(handler.name, b"{}", handler.key_of({}), tick_id(task.queue, tick))
        envelope.add_headers(handler.tenant_header({}))
        message = Outgoing(handler.spec, envelope)
        if handler.options.keep_result:
            message.send = handler.send_of(envelope, self._producer.connections.features.expiry)
        await self._producer.send(ASYNC, message)
