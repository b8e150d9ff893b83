"""The workers of one process, one per app, started and stopped together."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from contextvars import Context, copy_context
from functools import partial

from postroad.client.batch import open_batches
from postroad.client.connections import Connections
from postroad.client.registry import Registry
from postroad.client.transaction import open_transaction
from postroad.core.handler import Handler, TaskHandler
from postroad.core.log import log
from postroad.core.message import chosen_tid, handled_message
from postroad.core.urls import ConnectionURLs
from postroad.ports.broker import ConsumerFactory
from postroad.telemetry import tracing
from postroad.telemetry.heartbeats import Heartbeat
from postroad.telemetry.history import process_name
from postroad.worker.capacity import Capacity
from postroad.worker.executor import ExecutionContext, enter_all
from postroad.worker.maintenance.blob_cleaner import BlobCleaner
from postroad.worker.maintenance.cron import Cron
from postroad.worker.maintenance.heartbeat import Reporter
from postroad.worker.maintenance.outbox_relay import OutboxRelay
from postroad.worker.maintenance.task import MaintenanceTask
from postroad.worker.process.launch import Launch
from postroad.worker.worker import Worker

BURST_HORIZON = 30.0
"""A delay that ends later than this is far, and does not keep a burst going."""


class WorkerGroup:
    """`lifespans` runs on the handlers' event loop, and the rest on the I/O thread."""

    def __init__(self, handlers: dict[Registry, list[Handler]], grace: float) -> None:
        self._handlers = handlers
        self._grace = grace
        self._capacity = Capacity(handler for each in handlers.values() for handler in each)
        self._started_at = time.time()
        self._workers: dict[Registry, Worker] = {}
        self._reporters: list[Reporter] = []
        self._chores: dict[MaintenanceTask, asyncio.Task[None]] = {}
        self._served: set[ConnectionURLs] = set()
        self._deadline = math.inf
        self._log_level = logging.DEBUG

    @asynccontextmanager
    async def lifespans(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            for registry in self._handlers:
                await enter_all(stack, registry.lifespans)
            self._loop, self._context = asyncio.get_running_loop(), _handler_context()
            yield

    async def start(
        self,
        *,
        isolation: Callable[[Registry], Launch | None],
        on_stuck: Callable[[], None],
        supplier: ConsumerFactory | None = None,
    ) -> None:
        """With a `supplier` this process only runs suspects, and leaves the rest to its parent."""
        for registry, handlers in self._handlers.items():
            connections = registry.connections()
            if supplier is None:
                self._start_chores(connections, handlers)
            if not handlers:
                log.info("Relaying the outbox of %s", connections.store_connection.url)
                continue
            worker = self._workers[registry] = Worker(
                supplier or connections.connection.broker,
                None if supplier else connections.store,
                None if supplier else registry.producer().history,
                handlers,
                self._stage(registry),
                remote_store=connections.store_connection.broker.features.remote,
                grace=self._grace,
                on_stuck=on_stuck,
                isolation=isolation(registry),
            )
            if supplier is None and connections.store is not None:
                self._reporters.append(Reporter(connections.store, partial(self._report, registry)))
            await worker.start()
            if supplier is None:
                connections.connection.start_pruning()
                queues = ", ".join(handler.spec.name for handler in handlers)
                log.info("Consuming from %s: %s", connections.connection.url, queues)
        self._chores |= {each: asyncio.create_task(each.run()) for each in self._reporters}

    def reports(self) -> list[Heartbeat]:
        return [self._report(registry) for registry, handlers in self._handlers.items() if handlers]

    def _report(self, registry: Registry) -> Heartbeat:
        worker = self._workers.get(registry)
        queues = worker.report() if worker else {}
        trouble = worker.trouble() if worker else "It is starting."
        left_out = [queue for queue in registry.handlers if queue not in queues]
        times = self._started_at, time.time()
        return Heartbeat(registry.name, process_name(), *times, trouble, queues, left_out)

    def _stage(self, registry: Registry) -> ExecutionContext:
        connections = registry.connections()
        middleware = registry.middleware
        if tracing.is_set_up():
            middleware = [partial(tracing.processing, connections.backend), *middleware]
        return ExecutionContext(
            self._loop, self._context, self._capacity, middleware, connections.blobs
        )

    def _start_chores(self, connections: Connections, handlers: list[Handler]) -> None:
        self._log_level = logging.INFO
        store, chores = connections.store, list[MaintenanceTask]()
        if store is not None:
            connections.store_connection.start_pruning()
            if timed := [h for h in handlers if isinstance(h, TaskHandler) and h.options.schedule]:
                chores.append(Cron(connections.connection.broker, store, timed))
        if connections.addresses not in self._served:  # Apps with the same places share these.
            self._served.add(connections.addresses)
            if store and connections.outbox:
                chores.append(OutboxRelay(connections, store, connections.outbox))
            if connections.blobs:
                chores.append(BlobCleaner(connections, connections.blobs))
        self._chores |= {chore: asyncio.create_task(chore.run()) for chore in chores}

    async def until_drained(self) -> None:
        # Twice in a row, since one app can give another work between two looks.
        quiet = 0
        while quiet < 2:
            await asyncio.sleep(0.05)
            try:
                done = [await chore.is_done() for chore in self._chores]
                drained = all(
                    done + [await w.is_drained(BURST_HORIZON) for w in self._workers.values()]
                )
            except Exception:  # The feed meets the same trouble, and logs it.
                drained = False
            quiet = quiet + 1 if drained else 0

    def limit_grace(self, seconds: float) -> None:
        self._deadline = min(self._deadline, time.monotonic() + seconds)

    async def drain(self) -> bool:
        """Stop taking and let handlers finish within the grace. Say whether all have ended."""
        self.limit_grace(self._grace)
        for task in self._chores.values():
            task.cancel()
        for worker in self._workers.values():
            worker.stop_taking()
        log.log(self._log_level, "This process is no longer taking messages")
        return all(
            await asyncio.gather(*(w.drain(lambda: self._deadline) for w in self._workers.values()))
        )

    def abandon(self) -> None:
        for worker in self._workers.values():
            worker.abandon()

    async def close(self) -> None:
        """Wait for every handler that was not abandoned, settle, and leave the broker."""
        await asyncio.gather(*(worker.close() for worker in self._workers.values()))
        self._capacity.threads.dismiss()

    async def sign_off(self) -> None:
        """Write the last of the history, and leave the list of workers."""
        histories = filter(None, (registry.producer().history for registry in self._handlers))
        await asyncio.gather(
            *(history.flush() for history in histories),
            *(reporter.withdraw() for reporter in self._reporters),
        )


def _handler_context() -> Context:
    """What the lifespans have set, without any flow, batch or transaction that the host was in."""
    context = copy_context()
    context.run(handled_message.set, None)
    context.run(chosen_tid.set, None)
    context.run(open_batches.set, ())
    context.run(open_transaction.set, None)
    return context
