"""Writing a process's heartbeat to the store, where `doctor` and the dashboard read it."""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import suppress

import msgspec

from postroad.ports.store import WORKERS, Store
from postroad.telemetry.heartbeats import Heartbeat
from postroad.worker.maintenance.task import MaintenanceTask

_INTERVAL = 1.0
_IDLE_INTERVAL = 5.0
_TTL = 15.0
_WITHDRAW_TIMEOUT = 0.5


class HeartbeatWriter(MaintenanceTask):
    """Writes every second while the figures change, and less often while they do not."""

    def __init__(self, store: Store, heartbeat: Callable[[], Heartbeat]) -> None:
        super().__init__("Reporting to the store")
        self._store = store
        self._heartbeat = heartbeat
        self._written_figures = b""
        self._written_at = -math.inf

    async def step(self) -> float:
        heartbeat = self._heartbeat()
        figures = msgspec.json.encode((heartbeat.trouble, heartbeat.queues))
        is_overdue = time.monotonic() - self._written_at > _IDLE_INTERVAL
        if figures != self._written_figures or is_overdue:
            text = msgspec.json.encode(heartbeat).decode()
            await self._store.mark(WORKERS, _mark_name(heartbeat), text, _TTL)
            self._written_figures, self._written_at = figures, time.monotonic()
        return _INTERVAL

    async def is_done(self) -> bool:
        return True

    async def withdraw(self) -> None:
        """Delete the heartbeat. If that fails, it soon expires anyway."""
        with suppress(Exception):
            name = _mark_name(self._heartbeat())
            await asyncio.wait_for(self._store.mark(WORKERS, name, None), _WITHDRAW_TIMEOUT)


def _mark_name(heartbeat: Heartbeat) -> str:
    return f"{heartbeat.app} {heartbeat.process}"
