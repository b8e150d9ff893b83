"""A worker without an option still reads the sub-queues that senders with it have made."""

import time

import pytest

from postroad.client.connections import Connections
from postroad.core.envelope import Envelope, Outgoing
from postroad.core.specs import QueueSpec
from postroad.core.tenants import TENANT
from postroad.core.urls import ConnectionURLs
from postroad.ports.broker import ConsumerSpec, Credit
from postroad.runtime import io_thread
from tests.support.waiting import until


class Listener:
    def wake(self):
        """The test polls."""


@pytest.mark.on("rabbitmq")
def test_a_worker_finds_the_only_bucket_that_a_sender_has_made(rig):
    sender, worker = (Connections(ConnectionURLs(rig.url, None, None)) for _ in range(2))
    headers = {TENANT: "acme"}
    envelope = Envelope("1", "q", None, "tid", None, time.time(), b"{}", headers)
    with_tenant = QueueSpec("a.q", ordered=False, tenant="customer")
    assert not io_thread.run(sender.connection.broker.send([Outgoing(with_tenant, envelope)]))

    async def open_consumer():
        broker, plain = worker.connection.broker, QueueSpec("a.q", ordered=False)
        await broker.declare([plain])
        return broker.consumer([ConsumerSpec(plain, 3_600, False)], Listener())

    consumer, credits = io_thread.run(open_consumer()), [Credit("a.q", 1, 2**20, 1)]
    try:
        [delivery] = until(lambda: io_thread.run(consumer.settle_and_fetch([], credits)))
    finally:
        io_thread.run(consumer.close())
    assert (delivery.queue, delivery.envelope.id) == ("a.q", "1")
