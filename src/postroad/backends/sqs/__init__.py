"""Amazon SQS for queues and SNS for events. See docs/sqs.md."""

from postroad.backends.sqs.address import SQSAddress
from postroad.backends.sqs.aws import require_boto
from postroad.backends.sqs.broker import SQSBroker
from postroad.core.urls import BrokerURL
from postroad.ports.broker import Broker


def create(url: BrokerURL) -> Broker:
    require_boto("sqs://")
    return SQSBroker(SQSAddress(url))
