"""In the process that runs suspects, the parent worker stands in for the broker."""

from collections.abc import Sequence
from typing import IO

import msgspec

from postroad.core.envelope import Delivery
from postroad.core.outcomes import Outcome
from postroad.core.specs import QueueSpec
from postroad.ports.broker import ConsumerListener, ConsumerSpec, Credit, Features
from postroad.worker.process.launch import write_frame


class Parent:
    """A `Supplier` and its own `Consumer`, so that suspects meet the very same worker."""

    features = Features(remote=False)

    def __init__(self, answers: IO[bytes]) -> None:
        self._answers = answers
        self._deliveries: list[Delivery] = []

    def receive(self, frame: bytes) -> None:
        self._deliveries.append(msgspec.msgpack.decode(frame, type=Delivery))
        self._listener.wake()

    def consumer(self, sources: Sequence[ConsumerSpec], listener: ConsumerListener) -> "Parent":
        self._listener = listener
        return self

    async def declare(self, queues: Sequence[QueueSpec]) -> None:
        write_frame(self._answers, b"ready")

    async def settle_and_fetch(
        self, outcomes: Sequence[Outcome], credits: Sequence[Credit]
    ) -> list[Delivery]:
        for outcome in outcomes:
            write_frame(self._answers, msgspec.msgpack.encode(outcome))
        deliveries, self._deliveries = self._deliveries, []
        return deliveries

    async def extend(self, deliveries: Sequence[Delivery]) -> None:
        """The parent renews the real lease."""

    async def is_drained(self, horizon: float) -> bool:
        return False

    async def stop(self) -> None:
        """Nothing is fetched ahead."""

    async def close(self) -> None:
        """The pipe closes with the process."""
