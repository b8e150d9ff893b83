"""A private RabbitMQ node, with a virtual host for each test."""

import warnings
from contextlib import closing, contextmanager
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import pika

from postroad.backends import create_broker
from postroad.backends.rabbitmq import layout
from postroad.core.urls import BrokerURL
from postroad.runtime import io_thread
from tests.support.proxy import Proxy
from tests.support.rabbitmq_node import PASSWORD, USER, Node, PortMapper
from tests.support.rig import Rig


class Server:
    def __init__(self):
        self._mapper = PortMapper()
        self._folder = TemporaryDirectory(prefix="postroad-rabbitmq-")
        self._numbers = count()
        self.node = Node(self._mapper, Path(self._folder.name))
        try:
            self.node.start()
        except BaseException:
            self.stop()
            raise

    @contextmanager
    def rig(self, folder):
        vhost = f"test{next(self._numbers)}"
        self.node.api("PUT", f"vhosts/{vhost}", {})
        try:
            with Proxy(self.node.port) as proxy:
                yield RabbitMQRig(self.node, vhost, proxy)
        finally:
            self.node.api("DELETE", f"vhosts/{vhost}")

    def stop(self):
        self.node.kill()
        self._mapper.stop()
        self._folder.cleanup()


class RabbitMQRig(Rig):
    unknown_stats = ("unacked", "delayed", "oldest_age")

    def __init__(self, node, vhost, proxy):
        self.node = node
        self.vhost = vhost
        self.proxy = proxy
        self.url = self.url_for(node.port)
        self.proxied_url = self.url_for(proxy.port)

    def url_for(self, *ports, scheme="amqp"):
        hosts = ",".join(f"127.0.0.1:{port}" for port in ports)
        return f"{scheme}://{USER}:{PASSWORD}@{hosts}/{self.vhost}"

    @contextmanager
    def plain_pika(self):
        """A channel of a client that knows nothing of Postroad."""
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            connection = pika.BlockingConnection(pika.URLParameters(self.url))
        with closing(connection):
            channel = connection.channel()
            channel.confirm_delivery()
            yield channel

    def prepare_delays(self):
        broker = create_broker(BrokerURL(self.url))
        io_thread.run(broker._topology.prepare([], tiers=1))
        io_thread.run(broker.close())

    def put_in_shortest_delay_tier(self, queue, bodies):
        """Postroad's own send would skip the tiers if a short delay ended before it published."""
        with self.plain_pika() as channel:
            for body in bodies:
                channel.basic_publish(layout.tier(0), layout.delay_key(1, queue), body)

    @contextmanager
    def refusing_writes(self):
        """Raise a memory alarm, which blocks every publisher."""
        self.node.control("set_vm_memory_high_watermark", "0")
        try:
            yield
        finally:
            self.node.control("set_vm_memory_high_watermark", "0.6")

    @contextmanager
    def crashed(self):
        self.node.kill()
        try:
            yield
        finally:
            self.node.start()
