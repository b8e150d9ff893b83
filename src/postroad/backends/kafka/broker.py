"""The parts of the backend, put together."""

from collections.abc import Sequence

from postroad.backends.kafka.catalog import StoredCatalog
from postroad.backends.kafka.cluster import Cluster
from postroad.backends.kafka.consumer import KafkaConsumer
from postroad.backends.kafka.courier import Consignment, Courier
from postroad.backends.kafka.inspector import KafkaInspector
from postroad.backends.kafka.layout import QUEUE_RETENTION
from postroad.backends.kafka.producer import Producer
from postroad.backends.kafka.settings import Settings
from postroad.backends.kafka.topology import Topology
from postroad.core.envelope import Outgoing
from postroad.core.specs import QueueSpec
from postroad.ports.broker import Broker, ConsumerListener, ConsumerSpec, Features


class KafkaBroker(Broker):
    features = Features(
        remote=True,
        partitioned=True,
        # Kafka takes 1 MiB, which must also hold a dead letter's headers and traceback.
        max_body_bytes=900 * 2**10,
        expiry=QUEUE_RETENTION,
        stand_in="librdkafka's mock cluster",
    )

    def __init__(self, settings: Settings) -> None:
        self._cluster = cluster = Cluster(settings)
        self._producer = producer = Producer(settings)
        self._catalog = catalog = StoredCatalog(cluster, producer)
        self._topology = Topology(cluster, catalog)
        self._courier = Courier(cluster, self._topology, producer)
        self.inspector = KafkaInspector(cluster, catalog, self._topology, self._courier)

    async def declare(self, queues: Sequence[QueueSpec]) -> None:
        await self._topology.declare(queues)

    async def send(self, messages: Sequence[Outgoing]) -> dict[int, Exception]:
        return await self._courier.send(
            [Consignment(each.destination, each.envelope, each.due) for each in messages]
        )

    def consumer(
        self, sources: Sequence[ConsumerSpec], listener: ConsumerListener
    ) -> KafkaConsumer:
        return KafkaConsumer(self._cluster, self._catalog, self._courier, sources, listener)

    async def prune(self) -> None:
        """Kafka trims its topics itself."""

    async def close(self) -> None:
        self._producer.close()
        self._catalog.close()
        self._cluster.close()
