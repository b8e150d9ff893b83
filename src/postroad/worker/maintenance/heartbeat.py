"""Writing what a process knows about itself to the store, for `doctor` and the dashboard."""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from postroad.ports.store import LAST_REPORTS, USUAL_TIMES, WORKERS, Store
from postroad.telemetry.heartbeats import Heartbeat, Totals, read_usual_times
from postroad.telemetry.recent_calls import HORIZON, MIN_USUAL_CALLS, CallTimes, UsualTime
from postroad.worker.maintenance.task import MaintenanceTask

_INTERVAL = 1.0
_IDLE_INTERVAL = 5.0
_TTL = 15.0
_WITHDRAW_TIMEOUT = 0.5

_LAST_REPORT_INTERVAL = 5.0
_LAST_REPORT_TTL = 3_600.0
_LEARNING_INTERVAL = 15.0
_USUAL_TIME_INTERVAL = 60.0
"""However many workers a queue has, its usual time is written about this often."""
_USUAL_TIME_TTL = 35 * 86_400.0


class HeartbeatWriter(MaintenanceTask):
    """Writes every second while the worker is busy, and less often while it is not.

    A heartbeat expires soon after its process ends. So this also writes two things that stay: the
    process's last report, and the usual time of each queue's calls.
    """

    def __init__(self, store: Store, heartbeat: Callable[[], Heartbeat]) -> None:
        super().__init__("Reporting to the store")
        self._store = store
        self._heartbeat = heartbeat
        self._written_figures = self._reported_figures = b""
        self._written_at = self._reported_at = self._learned_at = -math.inf
        self._seen: dict[str, CallTimes] = {}
        self._learned: dict[str, CallTimes] = {}
        """Each queue's calls as of the last look at the usual times, and as of its last sample."""
        self._clock_offset: float | None = None

    async def step(self) -> float:
        if self._clock_offset is None:
            await self._read_usual_times()
        heartbeat, now = self._take_heartbeat(), time.monotonic()
        figures = msgspec.json.encode((heartbeat.trouble, heartbeat.queues))
        # `doctor` takes a worker for dead if it holds messages and its heartbeat stands still.
        is_busy = any(queue.held for queue in heartbeat.queues.values())
        if is_busy or figures != self._written_figures or now - self._written_at > _IDLE_INTERVAL:
            await self._store.mark(WORKERS, _mark_name(heartbeat), _to_text(heartbeat), _TTL)
            self._written_figures, self._written_at = figures, now
        has_changed = figures != self._reported_figures
        if now - self._reported_at >= (
            _LAST_REPORT_INTERVAL if has_changed else _LAST_REPORT_TTL / 4
        ):
            await self._write_last_report(heartbeat)
            self._reported_figures, self._reported_at = figures, now
        await self._learn_usual_times(heartbeat, now)
        return _INTERVAL

    async def is_done(self) -> bool:
        return True

    async def withdraw(self) -> None:
        """Say that the process has stopped, and delete its heartbeat, which soon expires anyway."""
        with suppress(Exception):
            heartbeat = replace(self._take_heartbeat(), has_stopped=True)
            async with asyncio.timeout(_WITHDRAW_TIMEOUT):
                await asyncio.gather(
                    self._write_last_report(heartbeat),
                    self._store.mark(WORKERS, _mark_name(heartbeat), None),
                )

    def _take_heartbeat(self) -> Heartbeat:
        return replace(self._heartbeat(), clock_offset=self._clock_offset)

    async def _write_last_report(self, heartbeat: Heartbeat) -> None:
        """Keep the heartbeat, without its bulky totals, for as long as it can explain anything."""
        queues = {
            name: replace(queue, totals=Totals(), slowest=[])
            for name, queue in heartbeat.queues.items()
            if not heartbeat.has_stopped or (queue.calls and queue.calls.periods)
        }
        waits = [
            retry.due_at - heartbeat.at
            for queue in queues.values()
            for retry in (queue.calls.retries if queue.calls else ())
        ]
        keep = max([HORIZON if heartbeat.has_stopped else _LAST_REPORT_TTL, *waits])
        text = _to_text(replace(heartbeat, queues=queues, left_out=[])) if queues else None
        await self._store.mark(LAST_REPORTS, heartbeat.identity, text, keep)

    async def _learn_usual_times(self, heartbeat: Heartbeat, now: float) -> None:
        timings = {
            name: queue.calls.timing
            for name, queue in heartbeat.queues.items()
            if queue.calls and queue.calls.timing != self._seen.get(name, CallTimes())
        }
        # A queue's first calls are learned at once, in case an incident follows them.
        is_warming_up = any(
            self._seen.get(name, CallTimes()).calls < MIN_USUAL_CALLS <= timing.calls
            for name, timing in timings.items()
        )
        if not timings or (now - self._learned_at < _LEARNING_INTERVAL and not is_warming_up):
            return
        self._learned_at = now
        usual_times, store_now = await self._read_usual_times()
        self._seen |= timings
        for name, timing in timings.items():
            usual = usual_times.get(name, UsualTime())
            sample = timing + self._learned.get(name, CallTimes()) * -1
            is_known = usual.timing.calls >= MIN_USUAL_CALLS
            if is_known and sample.calls < MIN_USUAL_CALLS:
                continue  # So few calls may be slow by chance, so they wait for more.
            if not is_known or store_now - usual.updated_at >= _USUAL_TIME_INTERVAL:
                # Two workers may overwrite each other here, which loses only one sample.
                text = _to_text(usual.after(sample, store_now))
                await self._store.mark(USUAL_TIMES, name, text, _USUAL_TIME_TTL)
            self._learned[name] = timing

    async def _read_usual_times(self) -> tuple[dict[str, UsualTime], float]:
        usual_times, store_now = await read_usual_times(self._store)
        self._clock_offset = store_now - time.time()
        return usual_times, store_now


def _mark_name(heartbeat: Heartbeat) -> str:
    return f"{heartbeat.app} {heartbeat.process}"


def _to_text(value: msgspec.Struct) -> str:
    return msgspec.json.encode(value).decode()
