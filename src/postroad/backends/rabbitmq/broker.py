"""The RabbitMQ broker, which wires the other modules of this package together."""

from collections.abc import Sequence

from postroad.backends.rabbitmq.address import RabbitMQAddress
from postroad.backends.rabbitmq.catalog import RabbitMQCatalog
from postroad.backends.rabbitmq.connection import AMQPConnector
from postroad.backends.rabbitmq.consumer import RabbitMQConsumer
from postroad.backends.rabbitmq.direct import RabbitMQDirectSender
from postroad.backends.rabbitmq.eventlog import RabbitMQEventLog
from postroad.backends.rabbitmq.health import check_server_version
from postroad.backends.rabbitmq.inspector import RabbitMQInspector
from postroad.backends.rabbitmq.publisher import ConfirmingPublisher
from postroad.backends.rabbitmq.reader import ConsumerSession
from postroad.backends.rabbitmq.router import RabbitMQRouter, route
from postroad.backends.rabbitmq.topology import RabbitMQTopology
from postroad.core.envelope import Outgoing
from postroad.core.log import log
from postroad.core.specs import QueueSpec
from postroad.ports.broker import Broker, ConsumerListener, ConsumerSpec, Features


class RabbitMQBroker(Broker):
    """Keeps one connection for declaring and one for publishing. Each consumer adds its own.

    RabbitMQ blocks only connections that publish, so declaring and consuming go on during a memory
    or disk alarm.
    """

    features = Features(
        remote=True,
        partitioned=True,
        partial_sends=True,
        reads_ahead=True,
        peek=False,
        max_hold=24 * 86_400,
    )

    def __init__(self, address: RabbitMQAddress) -> None:
        self._connector = connector = AMQPConnector(address, "topology", calls_at_once=8)
        self._publisher = publisher = ConfirmingPublisher(address)
        self._catalog = catalog = RabbitMQCatalog(connector, publisher)
        events = RabbitMQEventLog(connector, publisher)
        self._topology = RabbitMQTopology(connector, catalog, events)
        self._router = RabbitMQRouter(self._topology, publisher)
        self.direct_sender = RabbitMQDirectSender(address, self._topology)
        self.inspector = RabbitMQInspector(connector, catalog, events, self._topology, self._router)

    @property
    def backpressure(self) -> str | None:  # type: ignore[override]
        return self._publisher.backpressure

    async def declare(self, queues: Sequence[QueueSpec], *, by_sender: bool = False) -> None:
        await self._topology.declare(queues, by_sender=by_sender)
        if not by_sender:
            for found in await check_server_version(self._connector):
                log.warning("%s %s %s", found.evidence, found.finding, found.remedy)

    async def send(self, messages: Sequence[Outgoing]) -> dict[int, Exception]:
        return await self._router.send([route(m.envelope, m.destination, m.due) for m in messages])

    def consumer(
        self, sources: Sequence[ConsumerSpec], listener: ConsumerListener
    ) -> RabbitMQConsumer:
        session = ConsumerSession(self._connector.address, sources, listener, self._router)
        return RabbitMQConsumer(session, sources, self._connector, self._catalog, self._publisher)

    async def prune(self) -> None:
        """RabbitMQ trims its streams itself."""

    async def close(self) -> None:
        await self._publisher.close()
        await self._connector.close()
