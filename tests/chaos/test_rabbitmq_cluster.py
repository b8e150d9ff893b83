"""Three RabbitMQ nodes on loopback, of which one is killed."""

from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from tests.support.rabbitmq_node import PASSWORD, USER, Node, PortMapper
from tests.support.site import Site
from tests.support.waiting import until

pytestmark = pytest.mark.chaos

TOTAL, KEYS = 1_500, 20
SEND = f"""
for n in range({TOTAL}):
    key, script = str(n % {KEYS}), ["sleep:0.01", "fail:1" if n % 50 == 0 else "fail:0"]
    scenario.work.enqueue(n, key=key, script=script)
    scenario.app.publish(Changed(n, key, script))
"""


@pytest.fixture
def nodes(tmp_path):
    names = ["one", "two", "three"]
    peers = "".join(
        f"cluster_formation.classic_config.nodes.{n} = {name}@localhost\n"
        for n, name in enumerate(names, 1)
    )
    with ExitStack() as stack:
        mapper = PortMapper()
        stack.callback(mapper.stop)
        nodes = [Node(mapper, tmp_path, name, peers) for name in names]
        for node in nodes:
            stack.callback(node.kill)
            node.launch()
        for node in nodes:
            node.wait_until_up()
        nodes[0].control("await_online_nodes", "3")
        yield nodes


def test_killing_the_leaders_node_under_load_loses_nothing_and_keeps_key_order(nodes, tmp_path):
    nodes[0].api("PUT", "vhosts/chaos", {})
    hosts = ",".join(f"127.0.0.1:{node.port}" for node in nodes)
    with Site(SimpleNamespace(url=f"amqp://{USER}:{PASSWORD}@{hosts}/chaos"), tmp_path) as site:
        groups = {"ordered": {}, "loose": {"ordered": False}}
        site.deploy(kind="async", key="key", groups=groups, lease=10, send_timeout=120)
        site.worker("--processes", "2")
        sender = site.script(SEND)
        until(lambda: len(site.done()) >= 600, timeout=120)
        assert nodes[0].api("GET", "queues/chaos/shop.work:0")["node"] == nodes[0].name
        assert sender.is_running()
        nodes[0].kill()

        until(lambda: not sender.is_running(), timeout=300)
        assert sender.wait() == 0
        for queue in ("shop.work", "shop.ordered", "shop.loose"):
            until(lambda queue=queue: len(set(site.done(queue=queue))) == TOTAL, timeout=240)
            assert site.dead(queue) == []
        for queue in ("shop.work", "shop.ordered"):
            done = site.done(queue=queue)
            for key in range(KEYS):  # A resent message may repeat, but none may come early.
                firsts = list(dict.fromkeys(n for n in done if n % KEYS == key))
                assert firsts == list(range(key, TOTAL, KEYS))
        assert site.json("replay", "shop.loose", "--since", "earliest")["count"] >= TOTAL
