"""The parts of the backend, put together."""

from collections.abc import Sequence

from postroad.backends.rabbitmq.address import Address
from postroad.backends.rabbitmq.catalog import StoredCatalog
from postroad.backends.rabbitmq.consumer import RabbitMQConsumer
from postroad.backends.rabbitmq.courier import Courier, consign
from postroad.backends.rabbitmq.eventlog import EventLog
from postroad.backends.rabbitmq.inspector import RabbitMQInspector
from postroad.backends.rabbitmq.link import Line
from postroad.backends.rabbitmq.publisher import Publisher
from postroad.backends.rabbitmq.reader import Session
from postroad.backends.rabbitmq.relay import Relay
from postroad.backends.rabbitmq.topology import Topology
from postroad.core.envelope import Outgoing
from postroad.core.specs import QueueSpec
from postroad.ports.broker import Broker, ConsumerListener, ConsumerSpec, Features


class RabbitMQBroker(Broker):
    """Only the publisher's connection ever publishes, so only that one can be blocked."""

    features = Features(remote=True, partitioned=True, max_hold=24 * 86_400)

    def __init__(self, address: Address) -> None:
        self._line = line = Line(address, "topology")
        self._publisher = publisher = Publisher(address)
        self._catalog = catalog = StoredCatalog(line, publisher)
        log = EventLog(line, publisher)
        self._topology = Topology(line, catalog, log)
        self._courier = Courier(self._topology, publisher)
        self.inspector = RabbitMQInspector(line, catalog, log, self._topology, self._courier)

    @property
    def backpressure(self) -> str | None:  # type: ignore[override]
        return self._publisher.backpressure

    async def declare(self, queues: Sequence[QueueSpec]) -> None:
        await self._topology.declare(queues)

    async def send(self, messages: Sequence[Outgoing]) -> dict[int, Exception]:
        return await self._courier.send(
            [consign(m.envelope, m.destination, m.due) for m in messages]
        )

    def consumer(
        self, sources: Sequence[ConsumerSpec], listener: ConsumerListener
    ) -> RabbitMQConsumer:
        session = Session(self._line.address, sources, listener, Relay(self._courier))
        return RabbitMQConsumer(session, sources, self._line, self._catalog, self._publisher)

    async def prune(self) -> None:
        """RabbitMQ trims its streams itself."""

    async def close(self) -> None:
        await self._publisher.close()
        await self._line.close()
