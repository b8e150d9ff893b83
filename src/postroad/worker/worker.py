"""The worker of one app: it puts a fetcher, the gates and an executor for each queue together."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from postroad.client.registry import Registry
from postroad.core.envelope import Delivery
from postroad.core.handler import Handler
from postroad.core.log import log
from postroad.core.outcomes import Dead, Outcome, Release, RetryLater
from postroad.core.retry import backoff
from postroad.core.text import counted, summarise
from postroad.runtime import io_thread
from postroad.runtime.batcher import Batcher
from postroad.runtime.loops import SupervisedLoop, spawn
from postroad.telemetry.heartbeats import STARTING, STOPPING, QueueHeartbeat
from postroad.telemetry.logs import log_message
from postroad.worker.blob_finalizer import BlobFinalizer
from postroad.worker.call import interruption_error
from postroad.worker.context import ExecutionContext, ProcessContext
from postroad.worker.executor import Executor, Finalizer, Gate
from postroad.worker.fetcher import Fetcher
from postroad.worker.gates.batching import BatchGate
from postroad.worker.gates.debounce import DebounceGate
from postroad.worker.gates.expiry import ExpiryGate
from postroad.worker.gates.once import OnceGate
from postroad.worker.gates.pause import PausePoller
from postroad.worker.gates.rate_limit import RateLimitGate
from postroad.worker.gates.suspects import SuspectGate
from postroad.worker.gates.tenant_limits import TenantLimitGate
from postroad.worker.job import BatchJob, Interruption, Job
from postroad.worker.local_queue import LocalQueue
from postroad.worker.metrics_recorder import MetricsRecorder
from postroad.worker.process.child_pool import ChildPool
from postroad.worker.process.limits import ProcessLimits
from postroad.worker.results.gate import TrackingGate
from postroad.worker.results.parts import WorkerResults
from postroad.worker.watchdog import Watchdog, WatchedQueue

SETTLE_TIMEOUT = 3.0
"""How long a stopping worker waits for the broker to store its last outcomes."""
_CANCEL_TIMEOUT = 1.0
"""How long cancelled handlers get to return."""
_EXIT_MARGIN = 1.0
"""How long a process that abandons a job may take to exit, once it has stopped settling."""


class Worker:
    """Consumes the queues of one app, on the I/O thread.

    Stop it in phases: `stop_taking`, `drain`, `abandon` if calls are still running, and `close`.
    """

    def __init__(
        self,
        registry: Registry,
        handlers: Sequence[Handler],
        process: ProcessContext,
        watchdog: Watchdog,
        children: ChildPool | None,
        limits: ProcessLimits | None,
    ) -> None:
        connections = registry.connections()
        broker, store = connections.connection.broker, connections.store
        self._watchdog = watchdog
        self._children = children
        self.queues = {h.spec.name: self._new_queue(h, process, limits) for h in handlers}
        queues = self.queues.values()
        self._history = registry.producer().history
        self._metrics = MetricsRecorder(self.queues, self._history)
        self._fetcher = fetcher = Fetcher(
            broker, self.queues, process.budget, self._accept, self._metrics.add
        )

        # The order of these lists is the order in which a job passes them.
        gates: list[Gate] = []
        finalizers: list[Finalizer] = []
        self._loops: list[SupervisedLoop | Batcher[Any]] = [fetcher.loop]
        self._results = WorkerResults(registry, self.queues, fetcher.lost) if store else None
        if self._results:
            gates.append(TrackingGate(broker.features.expiry))
            finalizers.append(self._results.finalizer)
            self._loops += self._results.loops
        gates.append(ExpiryGate())
        pushes = broker.features.partitioned
        self._batching = [BatchGate(queue, pushes) for queue in queues if queue.options.batch_size]
        for gate in self._batching:
            fetcher.observers.append(gate.note_request)
            finalizers.append(gate)
            self._loops.append(gate.loop)
        self._blob_finalizer = connections.blobs and BlobFinalizer(connections.blobs)
        if self._blob_finalizer:
            finalizers.append(self._blob_finalizer)
        self._tenant_gates = tenants = [
            TenantLimitGate(store, queue, broker.features)
            for queue in queues
            if store and (queue.options.tenant_concurrency or queue.options.tenant_rate)
        ]
        self._loops += [gate.loop for gate in tenants]
        rate_limits = []
        if store:
            once = OnceGate(store, fetcher.lost)
            rate_limits = [RateLimitGate(store, queue) for queue in queues if queue.options.rate]
            debounce = DebounceGate(store.records, self.queues, fetcher.lost)
            gates += [debounce, once, *tenants]
            finalizers += [once, debounce, *tenants]
            self._loops += [*debounce.loops, once.loop, *(gate.loop for gate in rate_limits)]
        suspects = SuspectGate(children, fetcher.jobs)
        gates += [*self._batching, *rate_limits, suspects]
        self._loops.append(suspects.loop)
        if self._results:
            gates.append(self._results.gate)

        context = ExecutionContext.of(registry, process)
        self._executors = {
            queue.name: Executor(queue, context, children, gates, finalizers, fetcher.settle)
            for queue in queues
        }
        remote = broker.features.remote, connections.store_connection.broker.features.remote
        watchdog.watch([WatchedQueue(queue, fetcher, *remote) for queue in queues])
        self._pauses = store and PausePoller(store, queues)
        self._is_started = False
        self._stopping: asyncio.Task[None] | None = None

    async def start(self) -> None:
        started_at = time.time()
        await self._fetcher.connect()
        if self._history:
            specs = (queue.handler.spec for queue in self.queues.values())
            self._history.add_subscriptions(specs, started_at)
        if self._pauses:
            await self._pauses.start()
        self._fetcher.start()
        self._is_started = True

    def heartbeats(self) -> dict[str, QueueHeartbeat]:
        return {name: self._metrics.heartbeat(queue) for name, queue in self.queues.items()}

    def trouble(self) -> str | None:
        """Why it is not consuming as it should, if so. Pauses and open breakers do not count."""
        if self._stopping is not None:
            return STOPPING
        troubles = [loop.backoff.trouble for loop in self._loops]
        troubles += [self._children.trouble] if self._children else []
        return next(filter(None, troubles), None if self._is_started else STARTING)

    async def is_drained(self, horizon: float) -> bool:
        """For a worker that stops once this is true. It no longer waits for batches to fill."""
        for gate in self._batching:
            gate.stop_waiting()
        return not self._is_following_up() and await self._fetcher.is_drained(horizon)

    def unfinished_jobs(self) -> list[Job]:
        batches = [batch for queue in self.queues.values() for batch in queue.batches]
        return [job for job in (*batches, *self._fetcher.jobs()) if job.outcome is None]

    def stop_taking(self) -> None:
        for queue in self.queues.values():
            queue.stop()
        self._stopping = spawn("Stopping", _logging_errors(self._fetcher.stop_fetching))

    async def drain(self, is_out_of_time: Callable[[], bool]) -> bool:
        """Let handlers finish while there is time, then cancel them. Returns whether all ended."""
        await _until(lambda: not self.unfinished_jobs() or is_out_of_time())
        now = time.monotonic()
        for job in self.unfinished_jobs():
            if job.is_running(now) and not job.is_stuck:
                log_message(logging.WARNING, job.delivery, "Still running at the end of the grace")
            job.interrupt(Interruption.STOP, now)
            if kill := job.kill:
                kill()
        for name, queue in self.queues.items():
            if queue.spec.ack_first:  # These cannot go back, so they fail and become dead letters.
                self._executors[name].make_ready(list(queue.gated))
        return await _until(lambda: not self.unfinished_jobs(), _CANCEL_TIMEOUT)

    def abandon(self) -> None:
        """Settle the jobs that still run. The process must exit right after `close`."""
        for gate in self._tenant_gates if self.unfinished_jobs() else ():
            gate.abandon()
        for queue in self.queues.values():
            for batch in queue.batches:
                _abandon_batch(queue, batch)
        for job in self.unfinished_jobs():
            # The finalizers are skipped, so that a `once` lock stays until the process has gone.
            job.outcome = self._outcome_of_abandoned(job)
            if self._results:  # The other finalizers are skipped, but the record must be updated.
                self._results.finalizer.finalize(job, self._fetcher.settle)
            else:
                self._fetcher.settle(job)

    async def close(self) -> None:
        # A handler that was not abandoned keeps its lease for as long as it runs.
        await _until(lambda: not self.unfinished_jobs())
        await _until(self._has_settled, SETTLE_TIMEOUT)
        if unsettled := len(list(self._fetcher.jobs())):
            text = "The broker did not answer in time, and will deliver %s again"
            log.warning(text, counted(unsettled, "message"))
        if self._stopping is not None:
            self._stopping.cancel()
        loops = [*self._loops, *([self._pauses.loop] if self._pauses else [])]
        await asyncio.gather(*(loop.stop() for loop in loops))
        if self._blob_finalizer:
            self._blob_finalizer.close()
        self._metrics.catch_up()
        with suppress(TimeoutError):
            await asyncio.wait_for(_logging_errors(self._fetcher.close), _EXIT_MARGIN / 2)

    def _new_queue(
        self, handler: Handler, process: ProcessContext, limits: ProcessLimits | None
    ) -> LocalQueue:
        options = handler.options
        if not handler.is_async and not options.isolate:
            # There is no use in prefetching for more calls than the process has threads.
            options = replace(options, concurrency=min(options.concurrency, process.max_threads))
        return LocalQueue(handler, options, limits, self.fetch_in)

    def fetch_in(self, seconds: float) -> None:
        """Ask the broker for more after this long. Call from any thread."""
        loop, wake = io_thread.loop(), self._fetcher.wake
        if seconds:  # Timers are coarser than the clock, so this one is set a little late.
            loop.call_soon_threadsafe(loop.call_later, seconds + 0.01, wake)
        else:
            loop.call_soon_threadsafe(wake)

    def _accept(self, queue: str, deliveries: list[Delivery], leased_at: float) -> None:
        try:
            self._watchdog.start_ticking()
        finally:
            self._executors[queue].accept(deliveries, leased_at)

    def _has_settled(self) -> bool:
        is_stopping = self._stopping is not None and not self._stopping.done()
        has_slots = any(gate.has_slots_to_free for gate in self._tenant_gates)
        return not (
            is_stopping or any(self._fetcher.jobs()) or self._is_following_up() or has_slots
        )

    def _is_following_up(self) -> bool:
        return self._results is not None and self._results.is_following_up

    def _outcome_of_abandoned(self, job: Job) -> Outcome:
        delivery, options = job.delivery, self.queues[job.delivery.queue].options
        if job.dead_letter is not None:
            return job.dead_letter
        if not job.can_be_released:
            return Dead(delivery, summarise(interruption_error(job, options)), "", attempts=1)
        if job.interruption is Interruption.TIMEOUT:
            # A dead letter would free the key while the call still runs. So even the last attempt
            # is retried, and the next worker finds that no attempt is left.
            is_last = delivery.attempt == options.attempts
            delay = 0 if is_last else backoff(delivery.attempt, options, jitter=0)
            return RetryLater(delivery, max(delay, _time_to_exit()))
        return Release(delivery, _time_to_exit())


def _time_to_exit() -> float:
    """How long an abandoned job stays hidden, so that its process is gone before it runs again.

    After one job is settled, the process may still wait for the outcomes of others to be stored.
    """
    return SETTLE_TIMEOUT + _EXIT_MARGIN


def _abandon_batch(queue: LocalQueue, batch: BatchJob) -> None:
    if batch.outcome is not None:
        return
    batch.outcome = Release(batch.delivery, _time_to_exit())
    if batch.interruption is Interruption.TIMEOUT:
        # The batch cannot be split while it runs, and would hang again if it were only given back.
        # Left unsettled, its events count a crash, so they become suspects and then run alone.
        for job in queue.drop(batch.members):
            job.outcome = Release(job.delivery)


async def _until(condition: Callable[[], bool], timeout: float = math.inf) -> bool:
    deadline = time.monotonic() + timeout
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(0.01)
    return condition()


async def _logging_errors(step: Callable[[], Awaitable[None]]) -> None:
    try:
        await step()
    except Exception as error:
        log.warning("Could not disconnect cleanly from the broker: %s", summarise(error))
