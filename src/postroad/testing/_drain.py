"""Running workers until they are idle, and skipping time when only that would give them work."""

import asyncio
import math
from collections.abc import Sequence
from contextlib import AsyncExitStack

from postroad.client.registry import Registry
from postroad.core.breaker import CircuitBreaker
from postroad.core.handler import Handler
from postroad.runtime import io_thread
from postroad.testing._environment import KitEnvironment
from postroad.testing._inline import InlineCalls, OwnThread
from postroad.worker.bridge import is_inline
from postroad.worker.embedded import stop
from postroad.worker.group import WorkerGroup
from postroad.worker.loading import select_handlers
from postroad.worker.maintenance.due_results import DueResults

_GRACE = 1.0
_POLL_INTERVAL = 0.001
_ROUNDING = 0.001
"""Added to each skip. On a frozen clock, a rounding error would keep a message from being due."""


async def drain(
    environment: KitEnvironment,
    registries: Sequence[Registry],
    skip: float,
    timeout: float,
    inline_on: OwnThread | None,
) -> None:
    group = _KitWorkerGroup(environment, registries)
    async with AsyncExitStack() as stack:
        stack.callback(is_inline.reset, is_inline.set(inline_on is not None))
        await stack.enter_async_context(group.lifespans())
        if inline_on is not None:
            await stack.enter_async_context(group.call_inline(inline_on).serving(registries))
        try:
            await io_thread.arun(group.work(skip, timeout))
        finally:
            await asyncio.shield(io_thread.arun(stop(group, _GRACE)))


class _KitWorkerGroup(WorkerGroup):
    """The workers of a drain. They use no child processes, so mocks reach isolated handlers too."""

    def __init__(self, environment: KitEnvironment, registries: Sequence[Registry]) -> None:
        super().__init__(select_handlers(registries), _GRACE)
        self._environment = environment
        self._registries = registries
        self._inline: InlineCalls | None = None
        self._queues = [queue for registry in registries for queue in registry.handlers]
        for registry in registries:
            for queue, handler in registry.handlers.items():
                environment.broker.expires[queue] = handler.options.expires

    def call_inline(self, thread: OwnThread) -> InlineCalls:
        self._process.threads = self._inline = InlineCalls(thread, self._environment)
        return self._inline

    def _start_maintenance(self, registry: Registry, handlers: list[Handler]) -> None:
        """Start none, because a cron tick would make a test depend on the time of day."""

    async def work(self, may_skip: float, timeout: float) -> None:
        """Run until no message is left, skipping at most `may_skip` seconds of waiting in all."""
        if self._inline:  # What the test has sent goes before what handlers will send.
            await self._inline.commit()
        await self.start()
        try:
            async with asyncio.timeout(timeout):
                while (wait := await self._until_idle()) < math.inf:
                    if wait > may_skip + _ROUNDING:
                        await self._skip(max(may_skip, 0))
                        break
                    may_skip -= wait
                    await self._skip(wait)
        except TimeoutError:
            raise TimeoutError(
                f"The drain was not done within timeout={timeout:g} s: {await self._busy()} still"
                " had work. If a handler retries, sleeps or sends itself for ever, bound the"
                ' time to skip, as in drain(skip="1h"). If it is only slow, raise the timeout.'
            ) from None

    async def _until_idle(self) -> float:
        """Wait until no work is due, and return the seconds until some would be."""
        environment = self._environment
        while True:
            activity = environment.activity()
            if await self._workers_are_idle():
                await (self._inline.commit() if self._inline else environment.relay())
                wait = min([await self._fire_timers(), *(await self._waits()).values()])
                # A message that was fetched during these checks may have been missed by each.
                if (
                    wait > 0
                    and await self._workers_are_idle()
                    and environment.activity() == activity
                ):
                    return wait
            await asyncio.sleep(_POLL_INTERVAL)

    async def _workers_are_idle(self) -> bool:
        return all([await worker.is_drained(-math.inf) for worker in self._workers.values()])

    async def _fire_timers(self) -> float:
        """Act on the records that are due, and return the seconds until the next one is."""
        wait = math.inf
        for registry in self._registries:
            due = await self._environment.store.records.due(registry.name, 1)
            if due.names:
                await DueResults(registry.name, registry.producer().results, 0).step()
                wait = 0
            elif due.next_at is not None:
                wait = min(wait, due.next_at - due.now)
        return wait

    async def _waits(self) -> dict[str, float]:
        waits = await self._environment.broker.waits()
        for queue, breaker in self._breakers().items():
            if queue in waits:
                waits[queue] = max(waits[queue], breaker.cooldown_left())
        return {queue: waits[queue] for queue in self._queues if queue in waits}

    async def _skip(self, seconds: float) -> None:
        seconds += _ROUNDING
        for breaker in self._breakers().values():
            breaker.skip(seconds)
        await self._environment.skip(seconds)

    def _breakers(self) -> dict[str, CircuitBreaker]:
        queues = [queue for worker in self._workers.values() for queue in worker.queues.values()]
        return {queue.name: queue.breaker for queue in queues if queue.breaker}

    async def _busy(self) -> str:
        """The names of the queues that still have work, for an error's text."""
        held = [queue for r in self.heartbeats() for queue, each in r.queues.items() if each.held]
        stored = await self._environment.broker.queues_with_messages()
        return ", ".join(sorted({*held, *stored} & {*self._queues})) or "the workers"
