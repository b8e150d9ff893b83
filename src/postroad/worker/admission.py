"""What a fetched job passes before it starts: `once`, then `rate`, then the check for suspects."""

import logging
from collections.abc import Callable, Iterable

from postroad.core.errors import WorkerKilled
from postroad.core.outcomes import Release
from postroad.core.retry import BACKSTOP, SUSPECT_AFTER, after_failure, is_exhausted
from postroad.core.text import summarise
from postroad.ports.store import Store
from postroad.telemetry.logs import note
from postroad.worker.fetcher import Fetcher
from postroad.worker.gates.once import OnceGate
from postroad.worker.gates.rate_limit import RateGate
from postroad.worker.job import Job
from postroad.worker.local_queue import LocalQueue

Onward = Callable[[LocalQueue, list[Job]], None]


class Admission:
    """Without a store there are no gates, as in the process to which suspects come through them."""

    def __init__(
        self,
        feed: Fetcher,
        intakes: Iterable[LocalQueue],
        store: Store | None,
        *,
        start: Onward,
        isolate: Callable[[Job], None],
    ) -> None:
        self._feed = feed
        self._start = start
        self._isolate = isolate
        self._once = OnceGate(store, feed, self._after_once) if store else None
        self._rates = {
            intake: RateGate(store, intake, self._after_rate)
            for intake in intakes
            if store and intake.options.rate
        }
        self.gates: list[OnceGate | RateGate] = [*filter(None, [self._once]), *self._rates.values()]

    def admit(self, intake: LocalQueue, jobs: list[Job]) -> None:
        if not intake.starting:
            for job in jobs:
                self._feed.finish(job, Release(job.delivery))
            return
        if intake.handler.may_deduplicate:
            for job in jobs:
                job.message._once = intake.handler.once(job.delivery.envelope)
            if self._once and (named := [job for job in jobs if job.message._once]):
                intake.gated.update(named)
                self._once.admit(intake, named)
                jobs = [job for job in jobs if not job.message._once]
        self._after_once(intake, jobs)

    def _after_once(self, intake: LocalQueue, jobs: list[Job]) -> None:
        if gate := self._rates.get(intake):
            intake.gated.update(jobs)
            gate.admit(jobs)
        else:
            self._place(intake, jobs)

    def _after_rate(self, intake: LocalQueue, jobs: list[Job]) -> None:
        self._place(intake, jobs)
        self._feed.wake()  # A limited queue fetches only as its gate empties.

    def _place(self, intake: LocalQueue, jobs: list[Job]) -> None:
        if intake.gated:
            intake.gated.difference_update(jobs)
        cleared = []
        for job in jobs:
            delivery = job.delivery
            if delivery.crashes >= SUSPECT_AFTER:
                self._place_suspect(intake, job)
                continue
            if delivery.attempt > 1 and is_exhausted(delivery, intake.options):
                job.error = TimeoutError(
                    "no attempt is left: the last one never returned, or attempts was lowered"
                )
            cleared.append(job)
        self._start(intake, cleared)

    def _place_suspect(self, intake: LocalQueue, job: Job) -> None:
        crashes = job.delivery.crashes
        error = WorkerKilled(f"{crashes} workers died while they held this message")
        if crashes < BACKSTOP:
            self._isolate(job)
        elif crashes < BACKSTOP + SUSPECT_AFTER:
            job.error = error
            self._start(intake, [job])
        else:  # Even decoding it, or `recover`, kills the worker.
            note(logging.ERROR, job.delivery, f"Dead-lettered: {summarise(error)}")
            self._feed.finish(job, after_failure(job.delivery, intake.options, error))
