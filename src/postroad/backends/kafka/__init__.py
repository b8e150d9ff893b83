"""The Kafka backend, built on confluent-kafka. docs/kafka.md describes its topics and groups.

Each queue is a consumer group. Kafka stores only one offset for a partition, but Postroad acks
single messages, so each commit also carries a checkpoint that lists the unfinished records. Read
`checkpoint.py` first, and then `queue_consumer.py`. Sending starts in `router.py`.
"""

from postroad.backends.kafka.broker import KafkaBroker
from postroad.backends.kafka.settings import KafkaSettings
from postroad.core.urls import BrokerURL
from postroad.ports.broker import Broker


def create(url: BrokerURL) -> Broker:
    return KafkaBroker(KafkaSettings(url))
