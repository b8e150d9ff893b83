"""The SQS implementation of the `Broker` port."""

from collections.abc import Sequence

from postroad.backends.sqs import layout
from postroad.backends.sqs.address import SQSAddress
from postroad.backends.sqs.aws import AWSClient
from postroad.backends.sqs.consumer import SQSConsumer
from postroad.backends.sqs.inspector import SQSInspector
from postroad.backends.sqs.layout import SQSNames
from postroad.backends.sqs.queues import SQSQueues
from postroad.backends.sqs.sender import SQSSender
from postroad.backends.sqs.topics import SNSTopics
from postroad.backends.sqs.topology import SQSTopology
from postroad.core.envelope import Outgoing
from postroad.core.specs import QueueSpec
from postroad.ports.broker import Broker, ConsumerListener, ConsumerSpec, Features


class SQSBroker(Broker):
    """Creates the parts of the backend, and passes each call on to one of them."""

    features = Features(
        remote=True,
        partial_sends=True,
        replay=False,
        peek=False,
        max_body_bytes=layout.MAX_BODY_BYTES,
        max_hold=layout.MAX_HOLD,
        expiry=layout.RETENTION,
        count_lag=layout.COUNT_LAG,
        stand_in="moto",
    )

    def __init__(self, address: SQSAddress) -> None:
        self._aws = aws = AWSClient(address)
        self._names = names = SQSNames(address.namespace)
        self._queues = queues = SQSQueues(aws)
        topics = SNSTopics(aws, names)
        self._topology = topology = SQSTopology(queues, topics, names)
        self._sender = SQSSender(queues, topics, topology, names)
        self.inspector = SQSInspector(queues, topics, topology, self._sender, names)

    async def declare(self, queues: Sequence[QueueSpec], *, by_sender: bool = False) -> None:
        await self._topology.declare(queues, by_sender=by_sender)

    async def send(self, messages: Sequence[Outgoing]) -> dict[int, Exception]:
        return await self._sender.send(messages)

    def consumer(self, sources: Sequence[ConsumerSpec], listener: ConsumerListener) -> SQSConsumer:
        return SQSConsumer(self._queues, self._names, sources, listener)

    async def prune(self) -> None:
        """SQS deletes expired messages itself, so only subscriptions need a periodic check."""
        await self._topology.recheck_changes()

    async def close(self) -> None:
        self._aws.close()
