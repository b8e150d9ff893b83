"""ElasticMQ, an imitation of SQS that shares no code with moto. It has no SNS and no S3.

As a pytest plugin, this module leaves out the tests that use events.
"""

import inspect
import re
import subprocess
from tempfile import TemporaryFile

from tests.support import maven
from tests.support.ports import free_port, is_listening
from tests.support.sqs_environment import REGION
from tests.support.waiting import until

_USES_EVENTS = re.compile(r'groups=|\.publish\(|"(publish|transaction|demo)\b')
"""How a test subscribes, publishes, or makes a handler or the demo do so."""


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if not _USES_EVENTS.search(inspect.getsource(item.function))]


class ElasticMQ:
    def __init__(self):
        jars = maven.fetch("elasticmq", "org.elasticmq:elasticmq-server_2.13:1.7.1")
        self.port = free_port()
        settings = {
            "rest-sqs.bind-hostname": "127.0.0.1",
            "rest-sqs.bind-port": self.port,
            "rest-stats.enabled": "false",
            "node-address.host": "127.0.0.1",
            "node-address.port": self.port,
            "aws.region": REGION,
        }
        flags = [*maven.QUICK_JVM, "-Xmx512m", *(f"-D{k}={v}" for k, v in settings.items())]
        with TemporaryFile("w+") as output:
            self._process = subprocess.Popen(
                [maven.java(), *flags, "-cp", jars / "*", "org.elasticmq.server.Main"],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
            try:
                until(lambda: is_listening(self.port) or self._process.poll() is not None)
                assert self._process.poll() is None, (output.seek(0), output.read())
            except BaseException:
                self.stop()
                raise

    def stop(self):
        self._process.kill()
        self._process.wait()
