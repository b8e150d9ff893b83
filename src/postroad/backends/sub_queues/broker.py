"""The wrapper around every backend. Queues without sub-queues pass through it unchanged."""

from collections.abc import Sequence

from postroad.backends.sub_queues.consumer import SubQueueConsumer
from postroad.backends.sub_queues.inspector import SubQueueInspector
from postroad.backends.sub_queues.layout import SubQueueDirectory, route
from postroad.core.envelope import Outgoing
from postroad.core.specs import QueueSpec
from postroad.ports.broker import Broker, Consumer, ConsumerListener, ConsumerSpec


class SubQueueBroker(Broker):
    """Sends each message to its sub-queue, and consumes and inspects the sub-queues as one."""

    def __init__(self, backend: Broker) -> None:
        self.backend = backend
        self.features = backend.features
        self.store = backend.store
        self._directory = SubQueueDirectory(backend.features)
        self.inspector = SubQueueInspector(backend.inspector, self._directory)

    @property
    def backpressure(self) -> str | None:  # type: ignore[override]
        return self.backend.backpressure

    async def declare(self, queues: Sequence[QueueSpec], *, by_sender: bool = False) -> None:
        """A worker also looks for the sub-queues of a removed option, and goes on reading them."""
        specs = self._specs(queues)
        await self.backend.declare(specs, by_sender=by_sender)
        possible = [spec for queue in queues for spec in self._directory.possible_leftovers(queue)]
        if possible and not by_sender:
            self._directory.note(await self.backend.inspector.existing(possible))
            if leftovers := [spec for spec in self._specs(queues) if spec not in specs]:
                await self.backend.declare(leftovers)

    async def send(self, messages: Sequence[Outgoing]) -> dict[int, Exception]:
        return await self.backend.send([route(message, self.features) for message in messages])

    def consumer(self, sources: Sequence[ConsumerSpec], listener: ConsumerListener) -> Consumer:
        """Declare the queues first, since that finds their sub-queues."""
        specs = {source: self._directory.specs(source.spec) for source in sources}
        if all(len(own) == 1 for own in specs.values()):
            return self.backend.consumer(sources, listener)
        return SubQueueConsumer(self.backend, specs, listener)

    async def prune(self) -> None:
        await self.backend.prune()

    async def close(self) -> None:
        await self.backend.close()

    def _specs(self, queues: Sequence[QueueSpec]) -> list[QueueSpec]:
        return [spec for queue in queues for spec in self._directory.specs(queue)]
