"""Kafka through confluent-kafka: a consumer group for each queue. See docs/kafka.md."""

from postroad.backends.kafka.broker import KafkaBroker
from postroad.backends.kafka.settings import Settings
from postroad.core.urls import BrokerURL
from postroad.ports.broker import Broker


def create(url: BrokerURL) -> Broker:
    return KafkaBroker(Settings(url))
