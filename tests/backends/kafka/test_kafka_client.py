"""The lifetime of a librdkafka client, shown by a stand-in that prints when it is destroyed."""

import subprocess
import sys

FORKING_PROGRAM = """
import asyncio, gc, os, sys

from postroad.backends.kafka.client import KafkaClient
from postroad.backends.kafka.settings import KafkaSettings
from postroad.core.urls import BrokerURL


class Native:
    def __init__(self, config):
        self.creator = os.getpid()

    def __del__(self, getpid=os.getpid, write=os.write):
        write(1, b"destroyed by %s\\n" % (b"parent" if getpid() == self.creator else b"child"))


client = KafkaClient(KafkaSettings(BrokerURL("kafka://")), Native, {}, lambda _: None)
asyncio.run(client.call(lambda _: None))
# After this, the thread has dropped the first call, which would also keep the client alive.
asyncio.run(client._thread.run(int))
if os.fork() == 0:
    del client
    gc.collect()
    sys.exit()
assert os.wait()[1] == 0
client.close()
asyncio.run(client.wait_closed())
"""


def test_a_forked_child_never_destroys_an_inherited_client():
    command = [sys.executable, "-c", FORKING_PROGRAM]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout) == (0, "destroyed by parent\n"), done.stderr
