"""A Kafka node for measuring. The tests' node and URLs are tuned for quick starts instead."""

import secrets
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

from confluent_kafka.admin import AdminClient

from tests.support.kafka_node import Node


class KafkaServer:
    def __init__(self):
        self._folder = TemporaryDirectory(prefix="postroad-kafka-")
        self._node = Node(Path(self._folder.name), jvm=())
        try:
            self._node.start()
        except BaseException:
            self.stop()
            raise

    @contextmanager
    def rig(self, _folder):
        namespace = secrets.token_hex(4)
        yield SimpleNamespace(url=f"kafka://{self._node.address}/{namespace}")
        admin = AdminClient({"bootstrap.servers": self._node.address, "log_level": 0})
        topics = admin.list_topics(timeout=60).topics
        if ours := [name for name in topics if name.startswith(namespace)]:
            for deletion in admin.delete_topics(ours).values():
                deletion.result()

    def stop(self):
        self._node.kill()
        self._folder.cleanup()
