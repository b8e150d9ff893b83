"""Deliveries arrive whole and in order, whether Postroad or pika reads their frames."""

import pika
import pytest
from pika.adapters.utils.io_services_utils import _AsyncTransportBase

from postroad.backends.rabbitmq.address import RabbitMQAddress
from postroad.backends.rabbitmq.connection import AMQPConnector
from postroad.core.urls import BrokerURL
from postroad.runtime import io_thread
from tests.support.waiting import until

pytestmark = pytest.mark.on("rabbitmq")

SIZES = [10, 0, 1, 20_000, *range(0, 300, 7), 8_184, 8_185, 3]
"""With frames of 8,192 bytes, these bodies take none, one or several."""


@pytest.mark.parametrize("read_size", [1, 5, 333, 65_536])
def test_deliveries_are_the_same_wherever_the_socket_splits_them(rig, monkeypatch, read_size):
    sent = [(str(n), {"n": n}, bytes([n]) * size) for n, size in enumerate(SIZES)]
    received = {"one": [], "other": []}
    with rig.plain_pika() as channel:
        for queue in received:
            channel.queue_declare(queue, durable=True)
            for message_id, headers, body in sent:
                properties = pika.BasicProperties(message_id=message_id, headers=headers)
                channel.basic_publish("", queue, body, properties)
    monkeypatch.setattr(_AsyncTransportBase, "_MAX_RECV_BYTES", read_size)
    connector = AMQPConnector(RabbitMQAddress(BrokerURL(f"{rig.url}?frame_max=8192")), "test")

    async def consume():
        for queue, messages in received.items():
            channel = await (await connector.connect()).channel()
            await channel.consume(queue, len(sent), messages.append)

    try:
        io_thread.run(consume())
        until(lambda: all(len(messages) == len(sent) for messages in received.values()))
    finally:
        io_thread.run(connector.close())
    for queue, messages in received.items():
        assert [(p.message_id, p.headers, body) for _, p, body in messages] == sent
        assert {message.method.routing_key for message in messages} == {queue}
