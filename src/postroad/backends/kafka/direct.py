"""Writing one message to Kafka from the caller's own thread."""

from postroad.backends.kafka.producer import KafkaProducer
from postroad.backends.kafka.router import KafkaRouter, RoutedEnvelope
from postroad.core.envelope import Outgoing
from postroad.ports.broker import DirectSender
from postroad.runtime.callers import Caller


class KafkaDirectSender(DirectSender):
    """Shares `KafkaProducer`'s client, because a new client waits up to 1 s for a producer id."""

    def __init__(self, router: KafkaRouter, producer: KafkaProducer) -> None:
        self._router = router
        self._producer = producer

    async def open(self) -> None:
        """There is no connection of its own to open."""

    async def send(self, caller: Caller, message: Outgoing, deadline: float) -> bool:
        if message.due is not None:
            return False
        record = self._router.record_if_prepared(
            RoutedEnvelope(message.destination, message.envelope)
        )
        if record is None:  # The send buffer looks the topic up, or creates it.
            return False
        try:
            return await caller.run_blocking(self._producer.write_directly, record, deadline)
        except RuntimeError:  # An async caller needs a thread, and the system may refuse one.
            return False

    async def close(self) -> None:
        """There is no connection of its own to close."""
