"""The parts of the backend, put together."""

from collections.abc import Sequence

from postroad.backends.sqs import layout
from postroad.backends.sqs.address import Address
from postroad.backends.sqs.aws import Aws, side_by_side
from postroad.backends.sqs.consumer import SQSConsumer
from postroad.backends.sqs.courier import Courier
from postroad.backends.sqs.inspector import SQSInspector
from postroad.backends.sqs.layout import Layout
from postroad.backends.sqs.queues import Queues
from postroad.backends.sqs.topics import Topics
from postroad.backends.sqs.topology import Topology
from postroad.core.envelope import Outgoing
from postroad.core.specs import QueueSpec
from postroad.ports.broker import Broker, ConsumerListener, ConsumerSpec, Features


class SQSBroker(Broker):
    features = Features(
        remote=True,
        replay=False,
        max_body_bytes=layout.MAX_BODY_BYTES,
        max_hold=layout.MAX_HOLD,
        expiry=layout.RETENTION,
        stand_in="moto",
    )

    def __init__(self, address: Address) -> None:
        self._aws = aws = Aws(address)
        self._names = names = Layout(address.namespace)
        self._queues = queues = Queues(aws)
        topics = Topics(aws, names)
        self._topology = topology = Topology(queues, topics, names)
        self._courier = Courier(queues, topics, topology, names)
        self.inspector = SQSInspector(queues, topics, topology, self._courier, names)

    async def declare(self, queues: Sequence[QueueSpec]) -> None:
        await side_by_side(self._topology.declare, queues)

    async def send(self, messages: Sequence[Outgoing]) -> dict[int, Exception]:
        return await self._courier.send(messages)

    def consumer(self, sources: Sequence[ConsumerSpec], listener: ConsumerListener) -> SQSConsumer:
        return SQSConsumer(self._queues, self._names, sources, listener)

    async def prune(self) -> None:
        """SQS drops what has expired itself."""

    async def close(self) -> None:
        self._aws.close()
