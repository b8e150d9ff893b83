"""One worker's hold on its queues, each of which has a `Reader`."""

import asyncio
import time
from collections.abc import Awaitable, Mapping, Sequence
from typing import TypeVar

from postroad.backends.sqs.failures import Gone
from postroad.backends.sqs.layout import Layout
from postroad.backends.sqs.queues import Queues
from postroad.backends.sqs.reader import Reader
from postroad.core.envelope import Delivery
from postroad.core.errors import QueueMissing
from postroad.core.outcomes import Outcome
from postroad.ports.broker import Consumer, ConsumerListener, ConsumerSpec, Credit

T = TypeVar("T")

_COUNT_EVERY = 0.25
"""Each count is billed, so a queue that was found busy is believed to be for this long."""


class SQSConsumer(Consumer):
    def __init__(
        self,
        queues: Queues,
        names: Layout,
        sources: Sequence[ConsumerSpec],
        listener: ConsumerListener,
    ) -> None:
        self._readers = {s.spec.name: Reader(queues, names, s, listener) for s in sources}
        self._deferred: BaseException | None = None
        self._busy_until = 0.0

    async def settle_and_fetch(
        self, outcomes: Sequence[Outcome], credits: Sequence[Credit]
    ) -> list[Delivery]:
        settling: dict[str, list[Outcome]] = {}
        for outcome in outcomes:
            settling.setdefault(outcome.delivery.queue, []).append(outcome)
        await _all({queue: self._readers[queue].settle(own) for queue, own in settling.items()})
        if error := self._deferred:
            self._deferred = None
            raise error
        taken, error = await _each({d.queue: self._readers[d.queue].take(d) for d in credits})
        deliveries = [delivery for each in taken for delivery in each]
        if error and not deliveries:
            raise error
        self._deferred = error  # One queue's trouble must not cost the others what they have taken.
        return deliveries

    async def extend(self, deliveries: Sequence[Delivery]) -> None:
        held: dict[str, list[Delivery]] = {}
        for delivery in deliveries:
            held.setdefault(delivery.queue, []).append(delivery)
        await _all({queue: self._readers[queue].extend(own) for queue, own in held.items()})

    async def is_drained(self, horizon: float) -> bool:
        if time.monotonic() < self._busy_until:
            return False
        for reader in self._readers.values():
            if not await reader.is_drained(horizon):
                self._busy_until = time.monotonic() + _COUNT_EVERY
                return False
        return True

    async def stop(self) -> None:
        for reader in self._readers.values():
            reader.stop()
        for reader in self._readers.values():
            await reader.come_to_rest()

    async def close(self) -> None:
        await self.stop()


async def _each(steps: Mapping[str, Awaitable[T]]) -> tuple[list[T], BaseException | None]:
    """Run each queue's step to its end. Return the results, and an error if there was any."""
    results: list[T] = []
    error: BaseException | None = None
    answers = await asyncio.gather(*steps.values(), return_exceptions=True)
    for queue, answer in zip(steps, answers, strict=True):
        if isinstance(answer, Gone):
            error = QueueMissing(queue)
        elif isinstance(answer, BaseException):
            error = error or answer
        else:
            results.append(answer)
    return results, error


async def _all(steps: Mapping[str, Awaitable[None]]) -> None:
    _, error = await _each(steps)
    if error:
        raise error
