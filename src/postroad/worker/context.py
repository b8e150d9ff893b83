"""The state that handlers run with: some is shared by a whole process, and some is one app's."""

import asyncio
import decimal
from collections.abc import Callable, Iterable, Sequence
from contextvars import Context, copy_context
from dataclasses import dataclass
from functools import partial

from postroad.client.batch import open_batches
from postroad.client.blobs import Blobs
from postroad.client.producer import Producer
from postroad.client.registry import Registry
from postroad.client.transaction import open_transaction
from postroad.core.concurrency import default_max_threads
from postroad.core.handler import Handler
from postroad.core.hooks import Hook
from postroad.core.message import chosen_tid, handled_message
from postroad.runtime.loops import SupervisedLoop
from postroad.runtime.threads import ThreadPool
from postroad.telemetry import tracing
from postroad.worker.stalls import StallMonitor

_MAX_PREFETCH_BYTES = 256 * 2**20


class ProcessContext:
    """What all the handlers of a process share. Create it on their event loop, after lifespans."""

    def __init__(self, handlers: Sequence[Handler], max_threads: int | None = None) -> None:
        self.loop = asyncio.get_running_loop()
        self.stalls = StallMonitor(self.loop)
        self.budget = PrefetchBudget(handlers)
        self.max_threads = max_threads or default_max_threads(handlers)
        self.thread_starter = SupervisedLoop("Starting a thread", self._start_missing_threads)
        retry_later = self.thread_starter.wake_threadsafe
        self.threads = ThreadPool("postroad-handler", self.max_threads, retry_later)
        self.child_threads = ThreadPool("postroad-child", on_shortage=retry_later)
        """Each call in a child process has one of these threads, which only waits for the child."""

        # Calls see the context variables that lifespans have set. They must not inherit the
        # message, TID, batch or transaction of the code that started the worker.
        self._variables = variables = copy_context()
        variables.run(handled_message.set, None)
        variables.run(chosen_tid.set, None)
        variables.run(open_batches.set, ())
        variables.run(open_transaction.set, None)
        self._decimal = next((v for v in variables.values() if type(v) is decimal.Context), None)

    def new_variables(self) -> Context:
        """The context variables for one call, so that nothing leaks from it to the next."""
        variables = self._variables.copy()
        if self._decimal is not None:
            # The decimal context is changed in place, so copying its variable is not enough.
            variables.run(decimal.setcontext, self._decimal.copy())
        return variables

    def close(self) -> None:
        self.thread_starter.cancel()
        self.threads.close()
        self.child_threads.close()

    async def _start_missing_threads(self) -> None:
        self.threads.start_missing_threads()
        self.child_threads.start_missing_threads()


@dataclass(frozen=True)
class ExecutionContext:
    """What one app's handlers run with: its middleware and blobs, and the process's state."""

    process: ProcessContext
    middleware: Sequence[Hook]
    blobs: Blobs | None
    producer: Callable[[], Producer]

    @classmethod
    def of(cls, registry: Registry, process: ProcessContext) -> "ExecutionContext":
        connections, middleware = registry.connections(), registry.middleware
        if tracing.is_set_up():
            middleware = [partial(tracing.processing, connections.backend), *middleware]
        return cls(process, middleware, connections.blobs, registry.producer)


class PrefetchBudget:
    """Bounds the bytes that all the workers of a process hold together."""

    def __init__(self, handlers: Iterable[Handler]) -> None:
        # The bound is at least the prefetch_bytes of any single handler.
        self._max_bytes = max([_MAX_PREFETCH_BYTES, *(h.options.prefetch_bytes for h in handlers)])
        self._held: dict[object, int] = {}

    def spare_bytes(self, holder: object, held: int) -> int:
        """Record that `holder` holds `held` bytes, and return how many the process has left."""
        self._held[holder] = held
        return self._max_bytes - sum(self._held.values())
