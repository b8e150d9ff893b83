"""A worker for one app: a feed, a runner per handler, a watchdog, and a place for suspects."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from postroad.core.breaker import CircuitBreaker
from postroad.core.handler import Handler
from postroad.core.log import log
from postroad.core.outcomes import Dead, Outcome, Release, RetryLater
from postroad.core.retry import backoff
from postroad.core.text import counted, summarise
from postroad.ports.broker import ConsumerFactory
from postroad.ports.store import Store
from postroad.runtime import io_thread
from postroad.telemetry.heartbeats import QueueHeartbeat
from postroad.telemetry.history import HistoryRecorder
from postroad.telemetry.logs import note
from postroad.worker.admission import Admission
from postroad.worker.executor import ExecutionContext, cut_short, runner_for
from postroad.worker.fetcher import Fetcher
from postroad.worker.gates.pause import PausePoller
from postroad.worker.job import Interruption, Job
from postroad.worker.local_queue import LocalQueue
from postroad.worker.metrics_recorder import MetricsRecorder
from postroad.worker.process.isolation import Isolator
from postroad.worker.process.launch import Launch
from postroad.worker.watchdog import Watchdog

_UNWIND = 1.0
"""How long cancelled handlers get to return."""
_EXIT_MARGIN = 1.0
"""How long a job abandoned while it runs stays hidden, for its process to be gone."""
_SETTLE_PATIENCE = 3.0


class Worker:
    """Lives on the I/O thread. Stop it in phases: `stop_taking`, `drain`, `abandon`, `close`."""

    def __init__(
        self,
        supplier: ConsumerFactory,
        store: Store | None,
        history: HistoryRecorder | None,
        handlers: Sequence[Handler],
        stage: ExecutionContext,
        *,
        remote_store: bool,
        grace: float,
        on_stuck: Callable[[], None],
        isolation: Launch | None,
    ) -> None:
        self._intakes = {h.spec.name: LocalQueue(h, self._wake_in) for h in handlers}
        intakes = self._intakes.values()
        self._meter = meter = MetricsRecorder(self._intakes, history)
        self._feed = feed = Fetcher(supplier, self._intakes, stage.capacity, self._admit, meter.add)
        self._runners = {intake: runner_for(intake, stage, feed.finish) for intake in intakes}
        self._isolator = Isolator(isolation, feed.finish, self._run_here)
        self._admission = Admission(
            feed, intakes, store, start=self._start, isolate=self._isolator.add
        )
        self._watchdog = Watchdog(
            feed,
            intakes,
            remote_broker=supplier.features.remote,
            remote_store=remote_store,
            grace=grace,
            on_stuck=on_stuck,
        )
        self._switchboard = store and PausePoller(store, intakes, feed.wake)
        self._tasks: list[asyncio.Task[None]] = []
        self._giving_back: asyncio.Task[None] | None = None

    async def start(self) -> None:
        await self._feed.connect()
        if self._switchboard:
            await self._switchboard.first_look()
        parts = self._feed, self._watchdog, self._switchboard, *self._admission.gates
        self._tasks = [asyncio.create_task(part.run()) for part in parts if part]

    def report(self) -> dict[str, QueueHeartbeat]:
        return {queue: self._meter.report(intake) for queue, intake in self._intakes.items()}

    def circuits(self) -> dict[str, CircuitBreaker]:
        return {queue: each.circuit for queue, each in self._intakes.items() if each.circuit}

    def trouble(self) -> str | None:
        """Why it is not consuming all that it should. A pause or a breaker is no trouble."""
        if self._giving_back is not None:
            return "It is stopping."
        backoffs = self._feed.backoff, *(gate.backoff for gate in self._admission.gates)
        if trouble := next(filter(None, (backoff.trouble for backoff in backoffs)), None):
            return trouble
        if any(task.done() for task in self._tasks):
            return "A part of it has crashed."
        return None if self._tasks else "It is starting."

    async def is_drained(self, horizon: float) -> bool:
        return await self._feed.is_drained(horizon)

    def stop_taking(self) -> None:
        for intake in self._intakes.values():
            # What was acked on receipt cannot go back, so it gets the grace to run in.
            intake.stop(keep_starting=intake.source.ack_first)
        for job in self._isolator.stop():
            self._feed.finish(job, Release(job.delivery))
        self._giving_back = asyncio.create_task(_logged(self._feed.stop_fetching))
        self._tasks.append(self._giving_back)

    async def drain(self, deadline: Callable[[], float]) -> bool:
        """Let handlers finish until the deadline, then cancel them. Say whether all have ended."""
        await _until(lambda: not self._unfinished() or time.monotonic() >= deadline())
        for job in self._unfinished():
            if job.started_at <= time.monotonic():
                note(logging.WARNING, job.delivery, "Still running at the end of the grace")
            job.interrupt(Interruption.STOP, time.monotonic())
        for intake in self._intakes.values():
            if intake.source.ack_first:  # For the runner to dead-letter, as they cannot go back.
                self._start(intake, list(intake.gated))
        return await _until(lambda: not self._unfinished(), _UNWIND)

    def abandon(self) -> None:
        """Settle what still runs. The process must exit right after `close`."""
        for job in self._unfinished():
            job.detour = None  # Its `once` lock stays until it lapses.
            self._feed.finish(job, self._last_word(job))

    async def close(self) -> None:
        # A handler that was not abandoned keeps its lease for as long as it runs.
        await _until(lambda: not self._unfinished())
        await _until(self._has_settled, _SETTLE_PATIENCE)
        if any(self._feed.jobs()):
            unsettled = counted(len(list(self._feed.jobs())), "message")
            log.warning("The broker did not answer in time, and will deliver %s again", unsettled)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._meter.catch_up()
        with suppress(TimeoutError):
            await asyncio.wait_for(_logged(self._feed.close), _EXIT_MARGIN / 2)

    def _has_settled(self) -> bool:
        giving_back = self._giving_back is not None and not self._giving_back.done()
        return not giving_back and not any(self._feed.jobs())

    def _unfinished(self) -> list[Job]:
        return [job for job in self._feed.jobs() if job.outcome is None]

    def _admit(self, intake: LocalQueue, jobs: list[Job]) -> None:
        self._admission.admit(intake, jobs)

    def _start(self, intake: LocalQueue, jobs: list[Job]) -> None:
        intake.waiting += jobs
        self._runners[intake].kick()

    def _run_here(self, job: Job) -> None:
        self._start(self._intakes[job.delivery.queue], [job])

    def _wake_in(self, seconds: float) -> None:
        """Call from any thread. A little late, since timers are coarser than the clock."""
        loop = io_thread.loop()
        loop.call_soon_threadsafe(loop.call_later, seconds + 0.01, self._feed.wake)

    def _last_word(self, job: Job) -> Outcome:
        delivery, options = job.delivery, self._intakes[job.delivery.queue].options
        if job.verdict is not None:
            return job.verdict
        if delivery.receipt is None:
            return Dead(delivery, summarise(cut_short(job, options)), "", attempts=1)
        if job.interruption is Interruption.TIMEOUT:
            # Never Dead, which would free its key while it runs. The next holder gives it up.
            last = delivery.attempt == options.attempts
            wait = 0 if last else backoff(delivery.attempt, options, jitter=0)
            return RetryLater(delivery, max(wait, _EXIT_MARGIN))
        return Release(delivery, _EXIT_MARGIN)


async def _until(condition: Callable[[], bool], patience: float = float("inf")) -> bool:
    deadline = time.monotonic() + patience
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(0.01)
    return condition()


async def _logged(step: Callable[[], Awaitable[None]]) -> None:
    try:
        await step()
    except Exception as error:
        log.warning("Could not take leave of the broker: %s", summarise(error))
