"""Three Kafka nodes on loopback, which are killed and restarted under load."""

import re
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import pytest
from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient

from postroad.backends.kafka.cluster import Cluster
from postroad.backends.kafka.settings import KafkaSettings
from postroad.core.errors import Unavailable
from postroad.core.urls import BrokerURL
from postroad.runtime import io_thread
from tests.support import kafka_node
from tests.support.site import Site
from tests.support.waiting import until

pytestmark = pytest.mark.chaos

KEYS = 20
QUEUES = "shop.work", "shop.ordered", "shop.loose"
SEND = f"""
sent = 0
while not (scenario.folder / "gate-enough").exists():
    with app.batch():
        for n in range(sent, sent + {2 * KEYS}):
            key, script = str(n % {KEYS}), ["sleep:0.01", "fail:1" if n % 197 == 0 else "fail:0"]
            scenario.work.enqueue(n, key=key, script=script)
            app.publish(Changed(n, key, script))
    print("sent", sent := n + 1)
    time.sleep(0.2)  # This limits the load to what the workers can keep up with.
"""


@pytest.fixture
def nodes(tmp_path):
    nodes = kafka_node.cluster(tmp_path, 3, {"min.insync.replicas": 2})
    with ExitStack() as stack:
        for node in nodes:
            stack.callback(node.kill)
            node.launch()
        for node in nodes:
            node.wait_until_up()
        yield nodes


@pytest.fixture(params=["classic", "consumer"])
def load(request, nodes, tmp_path):
    """The parameter is the group protocol."""
    hosts = ",".join(node.address for node in nodes)
    url = f"kafka://{hosts}?group.protocol={request.param}"
    with Site(SimpleNamespace(url=url), tmp_path) as site:
        yield Load(site, AdminClient({"bootstrap.servers": hosts, "log_level": 0}))


class Load:
    """One sender and two workers, on a keyed task and an event with two subscriptions."""

    def __init__(self, site, admin):
        self.site, self._admin = site, admin
        groups = {"ordered": {}, "loose": {"ordered": False}}
        site.deploy(
            kind="async", key="key", groups=groups, partitions=4, lease=20, send_timeout=120
        )
        self._workers = [site.worker() for _ in range(2)]
        self._sender = site.script(SEND)
        self.wait_for_progress()

    def wait_for_progress(self):
        """Wait until every queue has handled, for every key, a message that is not sent yet."""
        since = self._sent() + 5 * KEYS
        for queue in QUEUES:
            until(lambda q=queue: self._keys_done(q, since) == KEYS, timeout=180)

    def leader(self, topic):
        return self._admin.list_topics(topic, timeout=30).topics[topic].partitions[0].leader

    def wait_until_in_sync(self):
        def is_in_sync():
            try:
                topics = self._admin.list_topics(timeout=5).topics.values()
            except KafkaException:
                return False
            return all(len(each.isrs) == 3 for t in topics for each in t.partitions.values())

        until(is_in_sync, timeout=180)

    def finish_and_check(self):
        site = self.site
        site.open("enough")
        assert self._sender.wait() == 0
        total = self._sent()
        for queue in QUEUES:
            until(lambda q=queue: set(site.done(queue=q)) == set(range(total)), timeout=240)
            assert site.dead(queue) == []
        for queue in ("shop.work", "shop.ordered"):
            done = site.done(queue=queue)
            for key in range(KEYS):  # A resent message may repeat, but none may come early.
                firsts = list(dict.fromkeys(n for n in done if n % KEYS == key))
                assert firsts == list(range(key, total, KEYS))
        for worker in self._workers:
            assert len(worker.consumers) == 1, "a worker process died and was replaced"
            assert worker.stop() == 0
        print(f"{3 * total:,} messages, {len(site.done()) - 3 * total} handled twice")

    def _sent(self):
        return max(map(int, re.findall(r"^sent (\d+)$", self._sender.log, re.M)), default=0)

    def _keys_done(self, queue, since):
        assert self._sender.is_running(), self._sender.log
        return len({n % KEYS for n in self.site.done(queue=queue) if n >= since})


def test_killing_leaders_under_load_loses_nothing_and_keeps_key_order(nodes, load):
    # The leader of the offsets topic is the coordinator of every group.
    for topic in ("shop.work..queue", "__consumer_offsets"):
        leader = nodes[load.leader(topic) - 1]
        leader.kill()
        load.wait_for_progress()
        assert load.leader(topic) != leader.id
        leader.start()
        load.wait_until_in_sync()
    load.finish_and_check()


def test_admin_requests_go_on_without_the_node_that_they_were_sent_to(nodes):
    cluster = Cluster(KafkaSettings(BrokerURL(f"kafka://{','.join(n.address for n in nodes)}")))
    metadata = io_thread.run(cluster._admin.call(lambda admin: admin.list_topics(timeout=5)))
    nodes[metadata.controller_id - 1].kill()

    def is_answered():
        with suppress(Unavailable):
            return io_thread.run(cluster.topic_id("missing")) is None

    until(is_answered, timeout=70)
    cluster.close()


def test_a_rolling_restart_under_load_loses_nothing_and_keeps_key_order(nodes, load):
    for node in nodes:
        node.stop()
        load.wait_for_progress()
        node.start()
        load.wait_until_in_sync()
    load.finish_and_check()
