"""The broker port for Kafka, which connects the parts of this backend."""

from collections.abc import Sequence

from postroad.backends.kafka.catalog import KafkaCatalog
from postroad.backends.kafka.checkpoint import MAX_PENDING
from postroad.backends.kafka.cluster import Cluster
from postroad.backends.kafka.consumer import KafkaConsumer
from postroad.backends.kafka.direct import KafkaDirectSender
from postroad.backends.kafka.inspector import KafkaInspector
from postroad.backends.kafka.layout import QUEUE_RETENTION
from postroad.backends.kafka.producer import KafkaProducer
from postroad.backends.kafka.router import KafkaRouter, RoutedEnvelope
from postroad.backends.kafka.settings import KafkaSettings
from postroad.backends.kafka.topology import KafkaTopology
from postroad.core.envelope import Outgoing
from postroad.core.specs import QueueSpec
from postroad.ports.broker import Broker, ConsumerListener, ConsumerSpec, Features


class KafkaBroker(Broker):
    features = Features(
        remote=True,
        partial_sends=True,
        partitioned=True,
        copies_events=False,
        reads_ahead=True,
        # Kafka's default limit of 1 MiB must also hold a dead letter's headers and traceback.
        max_body_bytes=900 * 2**10,
        expiry=QUEUE_RETENTION,
        max_unsettled=MAX_PENDING,
    )

    def __init__(self, settings: KafkaSettings) -> None:
        self._cluster = cluster = Cluster(settings)
        self._producer = producer = KafkaProducer(settings)
        self._catalog = catalog = KafkaCatalog(cluster, producer)
        self._topology = KafkaTopology(cluster, catalog)
        self._router = KafkaRouter(cluster, self._topology, producer)
        self.direct_sender = KafkaDirectSender(self._router, producer)
        self.inspector = KafkaInspector(cluster, catalog, self._topology, self._router)

    async def declare(self, queues: Sequence[QueueSpec], *, by_sender: bool = False) -> None:
        await self._topology.declare(queues, by_sender=by_sender)

    async def send(self, messages: Sequence[Outgoing]) -> dict[int, Exception]:
        return await self._router.send(
            [RoutedEnvelope(each.destination, each.envelope, each.due) for each in messages]
        )

    def consumer(self, specs: Sequence[ConsumerSpec], listener: ConsumerListener) -> KafkaConsumer:
        return KafkaConsumer(self._cluster, self._catalog, self._router, specs, listener)

    async def prune(self) -> None:
        """Kafka trims its topics itself."""

    async def close(self) -> None:
        self._producer.close()
        self._catalog.close()
        self._cluster.close()
