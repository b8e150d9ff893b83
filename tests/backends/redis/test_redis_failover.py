"""Planned failovers and failing replicas, with a URL that does not ask for replicas."""

import time
from contextlib import ExitStack, suppress
from itertools import count

import pytest
import redis

from postroad import App
from postroad.backends import create_broker
from postroad.core.urls import BrokerURL
from postroad.runtime import io_thread
from tests.support.rigs.redis import Node
from tests.support.waiting import until

pytestmark = pytest.mark.xdist_group("redis-failover")


class Deployment(ExitStack):
    """A primary with replicas, and two Sentinels that know them and each other."""

    def start(self, replicas):
        self.primary = self.enter_context(Node("repl-diskless-sync-delay 0"))
        follow = f"replicaof 127.0.0.1 {self.primary.port}"
        self.replicas = [self.enter_context(Node(follow)) for _ in range(replicas)]
        until(lambda: all(r.ask("INFO")["master_link_status"] == "up" for r in self.replicas))
        config = [
            f"sentinel monitor main 127.0.0.1 {self.primary.port} 2",
            "user narrow on >secret +sentinel|get-master-addr-by-name +client",
        ]
        self.sentinels = [self.enter_context(Node(*config, sentinel=True)) for _ in range(2)]
        for sentinel in self.sentinels:
            until(lambda s=sentinel: self._knows_all(s))

    def url(self, sentinels=2):
        hosts = ",".join(f"127.0.0.1:{each.port}" for each in self.sentinels[:sentinels])
        return f"redis+sentinel://{hosts}/main"

    def promoted(self):
        with suppress(redis.ConnectionError):  # Sentinel drops a replica's clients to promote it.
            return next((r for r in self.replicas if r.ask("INFO")["role"] == "master"), None)

    def _knows_all(self, sentinel):
        replicas = sentinel.ask("SENTINEL", "REPLICAS", "main")
        healthy = [each for each in replicas if {"slave", "ok"} <= set(each)]
        return len(healthy) == len(self.replicas) and sentinel.ask("SENTINEL", "SENTINELS", "main")


@pytest.fixture
def servers():
    with Deployment() as deployment:
        yield deployment


def sender(url, timeout=90):
    def task(n: int):
        pass

    return App("a", broker=url, send_timeout=timeout).task("t")(task).enqueue


def stored(node):
    return {fields["body"] for _, fields in node.ask("XRANGE", "postroad:{a.t}:back", "-", "+")}


def findings(url):
    broker = create_broker(BrokerURL(url))
    try:
        return io_thread.run(broker.inspector.check_health())
    finally:
        io_thread.run(broker.close())


@pytest.mark.parametrize(
    ("replicas", "named"), [(2, 2), (1, 1)], ids=["two-replicas", "by-an-unnamed-sentinel"]
)
def test_a_planned_failover_loses_no_confirmed_send(servers, replicas, named):
    servers.start(replicas)
    send, numbers = sender(servers.url(named)), count()
    send(next(numbers))
    servers.sentinels[-1].ask("SENTINEL", "FAILOVER", "main")
    until(lambda: send(next(numbers)) and servers.promoted())
    for _ in range(20):
        send(next(numbers))
    assert stored(until(servers.promoted)) == {f'{{"n":{n}}}' for n in range(next(numbers))}


def test_a_connection_that_sends_nothing_leaves_the_old_primary_too(servers):
    servers.start(replicas=1)
    # Sentinel cannot demote this primary, or cut its connections.
    servers.primary.ask("ACL", "SETUSER", "default", "-slaveof", "-replicaof", "-client|kill")
    broker = create_broker(BrokerURL(servers.url()))
    io_thread.run(broker.store.mark("test", "name", "before"))
    servers.sentinels[0].ask("SENTINEL", "FAILOVER", "main")
    promoted = until(servers.promoted)

    def reaches_the_new_primary():
        io_thread.run(broker.store.mark("test", "name", "after"))
        return promoted.ask("HGET", "postroad:{:store}:marks:test", "name") == "0 after"

    until(reaches_the_new_primary)
    assert servers.primary.ask("INFO")["role"] == "master"
    io_thread.run(broker.close())


def test_sends_outlast_a_replica_or_the_sentinels_but_not_both(servers):
    servers.start(replicas=1)
    narrow = f"{servers.url()}?sentinel_username=narrow&sentinel_password=secret"
    assert [findings(servers.url()), findings(f"{servers.primary.url}?replicas=0")] == [[], []]
    assert "+sentinel|replicas" in findings(narrow)[0].remedy
    assert "?replicas=1" in findings(servers.primary.url)[0].remedy

    send, impatient_send = sender(servers.url()), sender(servers.url(), timeout=1)
    send(0)
    for sentinel in servers.sentinels:
        sentinel.kill()
    send(1)
    servers.replicas[0].kill()
    with pytest.raises(TimeoutError, match="may still have been stored"):
        impatient_send(2)
    servers.sentinels[0].start()
    send(3)


def test_a_dead_replica_does_not_hold_up_every_send(servers):
    servers.start(replicas=1)
    send = sender(servers.url())
    send(0)
    servers.replicas[0].kill()
    send(1)
    started = time.monotonic()
    for n in range(2, 12):
        send(n)
    assert time.monotonic() - started < 15  # Waiting in full each time would take 25 s.
    assert len(stored(servers.primary)) == 12
