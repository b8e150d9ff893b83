"""The Kafka backend, built on confluent-kafka. docs/kafka.md describes its topics and groups.

Each queue is a consumer group. Kafka stores only one offset for a partition, but Postroad acks
single messages, so each commit also carries a checkpoint that lists the unfinished records. Read
`checkpoint.py` first, and then `queue_consumer.py`. Sending starts in `router.py`.
"""

import confluent_kafka

from postroad.backends.kafka.broker import KafkaBroker
from postroad.backends.kafka.settings import KafkaSettings
from postroad.core.errors import ConfigError
from postroad.core.urls import BrokerURL
from postroad.ports.broker import Broker

_OLDEST_CLIENT = (2, 13)
"""The first confluent-kafka that exports `murmur2`, the hash that gives a key its partition."""


def create(url: BrokerURL) -> Broker:
    version = str(confluent_kafka.__version__)
    if tuple(map(int, version.split(".")[:2])) < _OLDEST_CLIENT:
        raise ConfigError(
            f"kafka:// needs confluent-kafka 2.13 or later, and {version} is installed. Upgrade it."
        )
    return KafkaBroker(KafkaSettings(url))
