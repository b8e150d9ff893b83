"""RabbitMQ 4 over AMQP 0-9-1: quorum queues and streams, with no plugin. See docs/rabbitmq.md."""

from postroad.backends.rabbitmq.address import RabbitMQAddress
from postroad.backends.rabbitmq.broker import RabbitMQBroker
from postroad.core.urls import BrokerURL
from postroad.ports.broker import Broker


def create(url: BrokerURL) -> Broker:
    return RabbitMQBroker(RabbitMQAddress(url))
