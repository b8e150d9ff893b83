"""Watches the clock for all that a worker holds, so that no call needs a timer of its own."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Collection

from postroad.core.outcomes import Release
from postroad.telemetry.logs import note
from postroad.worker.fetcher import Fetcher
from postroad.worker.job import Interruption, Job
from postroad.worker.local_queue import LocalQueue

_TICK = 0.05
_SLOW = 1.0
"""When every call has run for this long, the handler is no longer the quick one we measured."""


class Watchdog:
    def __init__(
        self,
        feed: Fetcher,
        intakes: Collection[LocalQueue],
        *,
        remote_broker: bool,
        remote_store: bool,
        grace: float,
        on_stuck: Callable[[], None],
    ) -> None:
        self._feed = feed
        self._intakes = intakes
        self._remote_broker = remote_broker
        self._remote_store = remote_store
        self._grace = grace
        self._on_stuck = on_stuck

    async def run(self) -> None:
        while True:
            await self._feed.holding.wait()
            await asyncio.sleep(_TICK)
            busy = [intake for intake in self._intakes if intake.held]
            now = time.monotonic()
            for intake in busy:
                self._watch_leases(intake, now)
                self._watch_locks(intake, now)
                self._give_back_unwanted(intake)
                running = [j for j in intake.held.values() if j.started_at <= now and not j.outcome]
                self._watch_timeouts(intake, running, now)
                self._watch_hoarding(intake, running, now)
            if not any(self._feed.jobs()):
                self._feed.holding.clear()

    def _watch_leases(self, intake: LocalQueue, now: float) -> None:
        left = min(job.lease_ends for job in intake.held.values()) - now
        if left < intake.options.lease * 2 / 3:
            self._feed.renew(intake)
        if left < 0 and self._remote_broker:
            self._feed.lost([job.delivery for job in intake.held.values() if job.lease_ends < now])

    def _watch_locks(self, intake: LocalQueue, now: float) -> None:
        if self._remote_store and intake.handler.may_deduplicate:
            self._feed.lost([job.delivery for job in intake.held.values() if job.lock_ends < now])

    def _give_back_unwanted(self, intake: LocalQueue) -> None:
        if intake.source.ack_first:  # What was acked on receipt cannot go back.
            return
        shut = intake.is_shut
        for job in [job for job in intake.gated if shut or job.interruption]:
            self._feed.finish(job, Release(job.delivery))
        while shut and (waiting := intake.next_job()):
            self._feed.finish(waiting, Release(waiting.delivery))

    def _watch_timeouts(self, intake: LocalQueue, running: list[Job], now: float) -> None:
        for job in running:
            if now - job.started_at > (intake.options.timeout or math.inf):
                job.interrupt(Interruption.TIMEOUT, now)
            if job.interruption and now - job.interrupted_at > self._grace and intake.taking:
                why = job.interruption.value
                note(logging.ERROR, job.delivery, f"The handler will not return, though {why}")
                job.interrupted_at = math.inf
                self._on_stuck()

    def _watch_hoarding(self, intake: LocalQueue, running: list[Job], now: float) -> None:
        if running and intake.waiting and not intake.source.ack_first:
            shortest = now - max(job.started_at for job in running)
            if shortest > _SLOW:
                for job in intake.take_surplus(shortest):
                    self._feed.finish(job, Release(job.delivery))
