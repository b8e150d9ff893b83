"""Running workers until they are idle, and skipping time when only that would give them work."""

import asyncio
import math
from collections.abc import Sequence

from postroad.client.connections import Connections
from postroad.client.registry import Registry
from postroad.core.handler import Handler
from postroad.runtime import io_thread
from postroad.testing._environment import KitEnvironment
from postroad.worker.embedded import stop
from postroad.worker.group import WorkerGroup
from postroad.worker.loading import select_handlers

_GRACE = 1.0
_LOOK_EVERY = 0.001


async def drain(
    rig: KitEnvironment, registries: Sequence[Registry], skip: float, timeout: float
) -> None:
    crew = _KitWorkerGroup(rig, registries)
    async with crew.lifespans():
        try:
            await io_thread.arun(crew.work(skip, timeout))
        finally:
            await asyncio.shield(io_thread.arun(stop(crew)))


class _KitWorkerGroup(WorkerGroup):
    def __init__(self, rig: KitEnvironment, registries: Sequence[Registry]) -> None:
        super().__init__(select_handlers(registries), _GRACE)
        self._rig = rig
        self._queues = [queue for registry in registries for queue in registry.handlers]

    def _start_chores(self, connections: Connections, handlers: list[Handler]) -> None:
        """None: a cron tick would make a test depend on the time of day."""

    async def work(self, may_skip: float, timeout: float) -> None:
        await self.start(isolation=lambda _: None, on_stuck=lambda: None)
        try:
            async with asyncio.timeout(timeout):
                while (wait := await self._until_idle()) < math.inf and wait <= may_skip:
                    may_skip -= wait
                    await self._skip(wait)
                if wait < math.inf:
                    await self._skip(may_skip)
        except TimeoutError:
            raise TimeoutError(
                f"The drain was not done within timeout={timeout:g} s: {await self._busy()} still"
                " had work. If a handler retries or sends itself for ever, bound the time to skip,"
                ' as in drain(skip="1h"). If it is only slow, raise the timeout.'
            ) from None

    async def _until_idle(self) -> float:
        """Say how long it would be until there is more to do."""
        broker = self._rig.broker
        while True:
            deliveries = broker.deliveries
            if await self._hold_nothing():
                await self._rig.relay()
                wait = min((await self._waits()).values(), default=math.inf)
                # A message taken during this look would have been in none of its parts.
                if wait > 0 and await self._hold_nothing() and broker.deliveries == deliveries:
                    return wait
            await asyncio.sleep(_LOOK_EVERY)

    async def _hold_nothing(self) -> bool:
        return all([await worker.is_drained(-math.inf) for worker in self._workers.values()])

    async def _waits(self) -> dict[str, float]:
        waits = await self._rig.broker.waits()
        for worker in self._workers.values():
            for queue, circuit in worker.circuits().items():
                if queue in waits:
                    waits[queue] = max(waits[queue], circuit.cooldown_left())
        return {queue: waits[queue] for queue in self._queues if queue in waits}

    async def _skip(self, seconds: float) -> None:
        for worker in self._workers.values():
            for circuit in worker.circuits().values():
                circuit.skip(seconds)
        await self._rig.broker.skip(seconds)

    async def _busy(self) -> str:
        held = [queue for r in self.reports() for queue, each in r.queues.items() if each.held]
        stored = await self._rig.broker.queues_with_messages()
        return ", ".join(sorted({*held, *stored} & {*self._queues})) or "the workers"
