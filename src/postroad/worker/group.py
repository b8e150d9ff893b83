"""The workers of one process, one for each app. They start and stop together."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial

from postroad.client.registry import Registry
from postroad.core.concurrency import max_calls
from postroad.core.handler import Handler, TaskHandler
from postroad.core.log import log
from postroad.core.urls import ConnectionURLs
from postroad.runtime.loops import spawn
from postroad.runtime.threads import run_blocking
from postroad.telemetry.heartbeats import STARTING, Heartbeat
from postroad.telemetry.history import process_name
from postroad.worker.context import ProcessContext
from postroad.worker.job import Job
from postroad.worker.lifespans import lifespans
from postroad.worker.maintenance.blob_cleaner import BlobCleaner
from postroad.worker.maintenance.cron import CronScheduler
from postroad.worker.maintenance.due_results import DueResults
from postroad.worker.maintenance.heartbeat import HeartbeatWriter
from postroad.worker.maintenance.outbox_relay import OutboxRelay
from postroad.worker.maintenance.skip_rules import SkipRulesWriter
from postroad.worker.maintenance.stored_schedules import StoredSchedules
from postroad.worker.maintenance.task import MaintenanceTask
from postroad.worker.process.child_pool import ChildPool
from postroad.worker.process.limits import ProcessLimits
from postroad.worker.watchdog import Watchdog
from postroad.worker.worker import Worker

BURST_HORIZON = 30.0
"""`--burst` does not wait for a delayed message that is due later than this."""


class WorkerGroup:
    """Starts and stops the workers of a process, together with their maintenance tasks.

    `lifespans` runs on the handlers' event loop, and every other method on the I/O thread.
    """

    def __init__(
        self,
        handlers: dict[Registry, list[Handler]],
        grace: float,
        *,
        children: ChildPool | None = None,
        limits: ProcessLimits | None = None,
        max_threads: int | None = None,
        on_stuck: Callable[[], None] = lambda: None,
    ) -> None:
        """Without `children`, every call runs in this process."""
        self._handlers = handlers
        self._grace = grace
        self._children = children
        self._limits = limits
        self._max_threads = max_threads
        self._on_stuck = on_stuck
        self._started_at = time.time()
        self._workers: dict[Registry, Worker] = {}
        self._maintenance: list[MaintenanceTask] = []
        self._heartbeat_writers: list[HeartbeatWriter] = []
        self._relays: dict[ConnectionURLs, OutboxRelay] = {}
        self._maintained: set[ConnectionURLs] = set()
        self._connection_limits: dict[Registry, int | None] = {}
        self._deadline = math.inf
        self._log_level = logging.DEBUG

    @asynccontextmanager
    async def lifespans(self) -> AsyncIterator[None]:
        async with lifespans(self._handlers):
            handlers = [handler for each in self._handlers.values() for handler in each]
            self._process = ProcessContext(handlers, self._max_threads)
            self._watchdog = Watchdog(self._process.stalls, self._grace, self._on_stuck)
            yield

    async def start(self) -> None:
        for registry, handlers in self._handlers.items():
            connections = registry.connections()
            self._start_maintenance(registry, handlers)
            if handlers:
                await self._start_worker(registry, handlers)
            else:
                log.info("Relaying the outbox of %s", connections.store_connection.url)
            relay = self._relays.get(connections.urls)
            if relay and registry is self._apps_on(connections.urls)[-1]:
                relay.may_send = True
        for writer in self._heartbeat_writers:
            self._run(writer)

    def heartbeats(self) -> list[Heartbeat]:
        return [self._heartbeat(registry) for registry, own in self._handlers.items() if own]

    def fetch_in(self, seconds: float) -> None:
        for worker in self._workers.values():
            worker.fetch_in(seconds)

    def unfinished_jobs(self) -> list[Job]:
        return [job for worker in self._workers.values() for job in worker.unfinished_jobs()]

    async def until_drained(self) -> None:
        """Wait until there is no work left, for `--burst`."""
        # One app can give another work between two checks, so two in a row must find none.
        empty_checks = 0
        while empty_checks < 2:
            await asyncio.sleep(0.05)
            try:
                done = [await task.is_done() for task in self._maintenance]
                done += [await w.is_drained(BURST_HORIZON) for w in self._workers.values()]
            except Exception:  # The fetcher meets the same trouble, and logs it.
                done = [False]
            empty_checks = empty_checks + 1 if all(done) else 0

    def limit_grace(self, seconds: float) -> None:
        """Have `drain` cancel whatever still runs this many seconds from now."""
        self._deadline = min(self._deadline, time.monotonic() + seconds)

    async def drain(self) -> bool:
        """Stop taking messages, and let calls finish. Returns whether all of them have ended.

        Unless `limit_grace` has been called, this waits for every call that is not stuck.
        """
        for task in self._maintenance:
            task.cancel()
        for worker in self._workers.values():
            worker.stop_taking()
        log.log(self._log_level, "This process is no longer taking messages")
        is_out_of_time = partial(self._is_out_of_time, time.monotonic())
        return all(await asyncio.gather(*(w.drain(is_out_of_time) for w in self._workers.values())))

    def abandon(self) -> None:
        for worker in self._workers.values():
            worker.abandon()

    async def close(self) -> None:
        """Wait for every call that was not abandoned, settle, and disconnect from the broker."""
        await asyncio.gather(*(worker.close() for worker in self._workers.values()))
        self._watchdog.loop.cancel()
        self._process.close()

    async def sign_off(self) -> None:
        """Stop the child processes, write the last history, and delete the heartbeats."""
        histories = filter(None, (registry.producer().history for registry in self._handlers))
        await asyncio.gather(
            *([self._children.close()] if self._children else []),
            *(history.flush() for history in histories),
            *(writer.withdraw() for writer in self._heartbeat_writers),
        )

    def _is_out_of_time(self, drain_began: float) -> bool:
        """Whether `drain` should stop waiting for the calls that are left."""
        now, jobs = time.monotonic(), self.unfinished_jobs()
        stuck = [job for job in jobs if job.is_stuck]
        if now >= self._deadline or not stuck or self._deadline < math.inf:
            return now >= self._deadline
        # There is no deadline, so wait until all that is left is stuck, or waits behind a stuck
        # call.
        loop_is_blocked = any(map(self._process.stalls.is_blocking_the_loop, stuck))
        for job in jobs:
            if job.is_running(now):
                if not job.is_stuck and not (job.uses_loop and loop_is_blocked):
                    return False
            elif not job.can_be_released and now < drain_began + self._grace:
                return False
        return True

    def _heartbeat(self, registry: Registry) -> Heartbeat:
        worker = self._workers.get(registry)
        queues = worker.heartbeats() if worker else {}
        shared_loops = self._process.thread_starter, self._watchdog.loop
        troubles = [worker.trouble() if worker else STARTING]
        troubles += [loop.backoff.trouble for loop in shared_loops]
        return Heartbeat(
            registry.name,
            process_name(),
            self._started_at,
            time.time(),
            next(filter(None, troubles), None),
            queues,
            left_out=[queue for queue in registry.handlers if queue not in queues],
            max_calls=max_calls(self._handlers[registry], self._process.max_threads),
            connection_limit=self._connection_limits.get(registry),
            cpu_seconds=time.process_time(),
        )

    async def _find_connection_limit(self, registry: Registry) -> None:
        if registry.connection_limit is not None:
            self._connection_limits[registry] = await run_blocking(registry.connection_limit)

    async def _start_worker(self, registry: Registry, handlers: list[Handler]) -> None:
        connections = registry.connections()
        worker = self._workers[registry] = Worker(
            registry, handlers, self._process, self._watchdog, self._children, self._limits
        )
        if connections.store is not None:
            heartbeat = partial(self._heartbeat, registry)
            self._heartbeat_writers.append(HeartbeatWriter(connections.store, heartbeat))
            spawn("Asking for the connection limit", self._find_connection_limit(registry))
        await worker.start()
        connections.connection.start_pruning()
        log.info("Consuming from %s: %s", connections.connection.url, ", ".join(worker.queues))

    def _apps_on(self, urls: ConnectionURLs) -> list[Registry]:
        return [app for app in self._handlers if app.connections().urls == urls]

    def _start_maintenance(self, registry: Registry, handlers: list[Handler]) -> None:
        self._log_level = logging.INFO
        connections = registry.connections()
        if store := connections.store:
            connections.store_connection.start_pruning()
            if tasks := [handler for handler in handlers if isinstance(handler, TaskHandler)]:
                self._run(CronScheduler(registry.producer(), store, tasks))
                self._run(StoredSchedules(registry.name, registry.producer(), registry.handlers))
            if subscriptions := [handler for handler in handlers if handler.spec.events]:
                self._run(SkipRulesWriter(store, subscriptions))
            if any(handler.options.keep_result for handler in registry.handlers.values()):
                self._run(DueResults(registry.name, registry.producer().results, BURST_HORIZON))
        if connections.urls not in self._maintained:  # Apps with the same URLs share these.
            self._maintained.add(connections.urls)
            apps = self._apps_on(connections.urls)
            if store and connections.outbox:
                relay = OutboxRelay(connections, store, connections.outbox, apps)
                self._relays[connections.urls] = relay
                self._run(relay)
            if connections.blobs:
                self._run(BlobCleaner(connections, connections.blobs, [app.name for app in apps]))

    def _run(self, task: MaintenanceTask) -> None:
        self._maintenance.append(task)
        task.loop.wake()
