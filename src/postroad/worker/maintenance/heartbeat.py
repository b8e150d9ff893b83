"""Telling how a process is doing: the fleet through the store, and the supervisor by a pipe."""

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import IO

import msgspec

from postroad.client.connections import Connections
from postroad.core.specs import QueueSpec
from postroad.ports.broker import QueueStats
from postroad.ports.store import WORKERS, Store
from postroad.runtime.backoff import Backoff
from postroad.telemetry.heartbeats import Heartbeat, ProcessMetrics
from postroad.worker.maintenance.task import MaintenanceTask
from postroad.worker.process.launch import write_frame

_EVERY = 1.0
_IDLE_EVERY = 5.0
_SHOWN_FOR = 15.0
_PATIENCE = 0.5


class Reporter(MaintenanceTask):
    def __init__(self, store: Store, report: Callable[[], Heartbeat]) -> None:
        super().__init__("Reporting to the store")
        self._store = store
        self._report = report
        self._news = b""
        self._told_at = -math.inf

    async def step(self) -> float:
        report = self._report()
        news = msgspec.json.encode((report.trouble, report.queues))
        if news != self._news or time.monotonic() - self._told_at > _IDLE_EVERY:
            text = msgspec.json.encode(report).decode()
            await self._store.mark(WORKERS, _name(report), text, _SHOWN_FOR)
            self._news, self._told_at = news, time.monotonic()
        return _EVERY

    async def is_done(self) -> bool:
        return True

    async def withdraw(self) -> None:
        with suppress(Exception):  # Then it simply expires.
            name = _name(self._report())
            await asyncio.wait_for(self._store.mark(WORKERS, name, None), _PATIENCE)


class Uplink:
    """Only one of a supervisor's processes is given `queues` to measure, as that can be costly."""

    def __init__(
        self,
        pipe: IO[bytes],
        reports: Callable[[], list[Heartbeat]],
        queues: Sequence[tuple[Connections, list[QueueSpec]]],
    ) -> None:
        self._pipe = pipe
        self._reports = reports
        self._queues = queues
        self._stats: list[QueueStats] = []
        self._outbox: int | None = None
        self._turn = asyncio.Lock()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._keep_measuring())
            while True:
                await asyncio.shield(self.tell())
                await asyncio.sleep(_EVERY)

    async def tell(self) -> None:
        async with self._turn:
            frame = msgspec.msgpack.encode(
                ProcessMetrics(self._reports(), self._stats, self._outbox)
            )
            with suppress(OSError, RuntimeError):  # The supervisor is gone, or Python is exiting.
                await asyncio.to_thread(write_frame, self._pipe, frame)

    async def _keep_measuring(self) -> None:
        backoff = Backoff("Measuring the queues")
        while self._queues:
            started = time.monotonic()
            try:
                await self._measure()
            except Exception as error:
                self._stats, self._outbox = [], None
                await backoff.wait(error)
            else:
                backoff.reset()
                # Counting deep queues is slow, and may take a twentieth of the time at most.
                await asyncio.sleep(min(max(2, 20 * (time.monotonic() - started)), 60))

    async def _measure(self) -> None:
        stats, backlogs = [], {}
        for connections, queues in self._queues:
            stats += await connections.connection.broker.inspector.stats(queues)
            if connections.outbox is not None:
                backlog = await connections.outbox.backlog(connections.backend)
                backlogs[connections.addresses] = backlog.count
        self._stats, self._outbox = stats, sum(backlogs.values()) if backlogs else None


def _name(report: Heartbeat) -> str:
    return f"{report.app} {report.process}"
