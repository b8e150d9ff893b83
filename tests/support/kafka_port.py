"""Sending and consuming through Kafka's broker port, for tests that need each step to be theirs."""

from contextlib import contextmanager

from postroad.core.envelope import Envelope, Outgoing
from postroad.core.errors import ConfigError, Unavailable
from postroad.core.specs import QueueSpec
from postroad.ports.broker import ConsumerSpec, Credit
from postroad.runtime import io_thread

QUEUE = QueueSpec("shop.q", key="key", ordered=True, partitions=4)


def broker_of(site):
    return site.app._registry.connection().broker.backend


def declare(site):
    """Declare the site's queues, as a worker would."""
    specs = [handler.spec for handler in site.app._registry.handlers.values()]
    io_thread.run(broker_of(site).declare(specs))


def findings(site):
    return {each.check: each for each in io_thread.run(broker_of(site).inspector.check_health())}


def send(site, keys, destination=QUEUE):
    """Send one message for each key. Its body is its index."""
    envelopes = [
        Envelope(f"m{n}", destination.name, key, "tid", None, 1e9, b"%d" % n)
        for n, key in enumerate(keys)
    ]
    return io_thread.run(broker_of(site).send([Outgoing(destination, each) for each in envelopes]))


class PortConsumer:
    """Drives a consumer as a worker would, and keeps its deliveries."""

    def __init__(self, broker, queue, ack_first):
        async def open_consumer():
            await broker.declare([queue])
            return broker.consumer([ConsumerSpec(queue, 30, ack_first)], self)

        self.consumer, self.queue, self.got = io_thread.run(open_consumer()), queue, []

    def wake(self):
        """The tests poll, so they need no waking."""

    def lost(self, deliveries):
        raise AssertionError(f"lost {deliveries}")

    def fetch(self):
        credit = Credit(self.queue.name, 100, 2**20, 100)
        self.got += io_thread.run(self.consumer.settle_and_fetch([], [credit]))
        return [delivery.envelope.id for delivery in self.got]

    def settle(self, *outcomes):
        io_thread.run(self.consumer.settle_and_fetch(outcomes, []))

    def error(self):
        try:
            self.fetch()
        except (ConfigError, Unavailable) as error:
            return error

    def close(self):
        io_thread.run(self.consumer.close())


@contextmanager
def consumers(site):
    """A function that starts a `PortConsumer`, which is closed when the block ends."""
    started = []

    def join(queue=QUEUE, ack_first=False):
        started.append(PortConsumer(broker_of(site), queue, ack_first))
        return started[-1]

    try:
        yield join
    finally:
        for each in started:
            each.close()
