"""Leases, stale outcomes and notifications, driven through the ports."""

import asyncio
import time

import pytest

from postroad.backends import create_broker
from postroad.backends.redis import consumer
from postroad.backends.redis.connection import DEFAULT_TIMEOUT, RedisConnection
from postroad.core.envelope import Envelope, Outgoing
from postroad.core.errors import ConfigError, Unavailable
from postroad.core.outcomes import Ack, Dead, Release, RetryLater
from postroad.core.specs import QueueSpec
from postroad.core.urls import BrokerURL
from postroad.ports.broker import ConsumerSpec, Credit
from postroad.runtime import io_thread
from tests.support.waiting import until

pytestmark = pytest.mark.on("redis")

QUEUE = QueueSpec("a.q", ordered=True)


class Client:
    """One process's broker, with a consumer."""

    def __init__(self, url, lease):
        self.broker = create_broker(BrokerURL(url))
        self.consumer = self.broker.consumer([ConsumerSpec(QUEUE, lease, ack_first=False)], self)
        self.losses = []
        io_thread.run(self.broker.declare([QUEUE]))

    def wake(self):
        """Tests poll."""

    def lost(self, deliveries):
        self.losses += deliveries

    def send(self, *keys, body=b"", due=None):
        envelopes = [Envelope(str(n), "q", key, "t", None, 1.0, body) for n, key in enumerate(keys)]
        io_thread.run(self.broker.send([Outgoing(QUEUE, each, due) for each in envelopes]))

    def fetch(self, count=10, budget=2**20):
        return io_thread.run(
            self.consumer.settle_and_fetch([], [Credit(QUEUE.name, count, budget, count)])
        )

    def settle(self, *outcomes):
        io_thread.run(self.consumer.settle_and_fetch(outcomes, []))

    def counts(self):
        (stats,) = io_thread.run(self.broker.inspector.stats([QUEUE]))
        return stats.ready, stats.unacked, stats.delayed, stats.dead


@pytest.fixture
def connect(rig, monkeypatch):
    # A short lease would also shorten the timeout, and nothing here retries a slow call.
    monkeypatch.setattr(consumer, "_MIN_TIMEOUT", DEFAULT_TIMEOUT)
    clients = []

    def connect(lease=60, url=rig.url):
        clients.append(Client(url, lease))
        return clients[-1]

    yield connect
    for client in clients:
        io_thread.run(client.consumer.close())
        io_thread.run(client.broker.close())


def every_outcome(delivery):
    return [Ack(delivery), RetryLater(delivery, 0), Release(delivery), Dead(delivery, "E", "", 1)]


@pytest.mark.parametrize("key", [None, "", "k"])
def test_an_ended_claim_settles_nothing_even_if_its_consumer_has_the_message_again(connect, key):
    client = connect(lease=0.2)
    client.send(key)
    (stale,) = until(client.fetch)
    (fresh,) = until(client.fetch)
    client.settle(*every_outcome(stale))
    io_thread.run(client.consumer.extend([stale, fresh]))
    assert (fresh.crashes, client.losses, client.counts()) == (1, [stale], (0, 1, 0, 0))


def test_a_repeated_outcome_releases_only_one_more_message_of_its_key(connect):
    client = connect()
    client.send("k", "k", "k", "keeps the claim open")
    first, _ = until(client.fetch)
    client.settle(Ack(first))
    client.settle(*every_outcome(first))
    assert [delivery.envelope.id for delivery in client.fetch()] == ["1"]
    assert client.counts() == (1, 2, 0, 0)


def test_acks_that_fail_midway_release_only_one_more_message_of_each_key(connect, rig):
    client = connect()
    client.send("k", "damaged", "k", "k")
    acks = list(map(Ack, until(client.fetch)))
    rig.ask("SET", "postroad:{a.q}:lane:=damaged", "not a list")
    with pytest.raises(ConfigError, match="something else wrote"):
        client.settle(*acks)
    rig.ask("DEL", "postroad:{a.q}:lane:=damaged")
    client.settle(*acks)
    assert [delivery.envelope.id for delivery in client.fetch()] == ["2"]
    assert client.counts() == (1, 1, 0, 0)


def test_a_key_goes_on_past_a_parked_message_that_someone_deleted(connect, rig):
    client = connect()
    client.send("k", "k", "k")
    rig.ask("XTRIM", "postroad:{a.q}:parked", "MAXLEN", 1)
    client.settle(*map(Ack, until(client.fetch)))
    assert [delivery.envelope.id for delivery in client.fetch()] == ["2"]


def test_a_claim_whose_reply_was_lost_goes_back_at_once_and_is_no_crash(connect, monkeypatch):
    client, run_all = connect(lease=3_600), RedisConnection.run_all

    async def lose_reply(connection, calls, **options):
        replies = await run_all(connection, calls, **options)
        if any("claims" in call.named for call in calls):
            raise Unavailable("cut")
        return replies

    client.send("k")
    with monkeypatch.context() as patch:
        patch.setattr(RedisConnection, "run_all", lose_reply)
        with pytest.raises(Unavailable):
            client.fetch()
    assert client.counts() == (0, 1, 0, 0)
    assert [delivery.crashes for delivery in until(client.fetch)] == [0]


def test_a_holder_may_renew_a_lease_that_ended_while_the_server_was_down(connect, rig, monkeypatch):
    monkeypatch.setattr(consumer, "_RECLAIM_GRACE", 0)
    holder, rival = connect(lease=0.5), connect(lease=60)
    holder.send("k")
    held = until(holder.fetch)
    rival.fetch(count=0)
    long_ago = rival.broker._server.first_seen_at = time.monotonic() - 60
    monkeypatch.setattr(consumer, "_RECLAIM_GRACE", 60)
    with rig.crashed():
        time.sleep(1)  # The fault itself: longer than the lease.
    assert rival.fetch() == []
    assert rival.broker._server.first_seen_at > long_ago
    io_thread.run(holder.consumer.extend(held))
    assert holder.losses == []


def test_a_lease_is_renewed_while_a_send_is_stuck(connect, rig):
    client = connect(url=rig.proxied_url)
    client.send("k")
    rig.proxy.black_hole()
    stuck = io_thread.submit(asyncio.to_thread(client.send, "other"))
    held = until(client.fetch)
    io_thread.run(client.consumer.extend(held))
    assert not stuck.done()
    with pytest.raises(Unavailable, match="did not answer in time"):
        stuck.result()


def test_a_send_is_noticed_without_polling_even_after_a_cut(connect, rig, monkeypatch):
    monkeypatch.setattr(consumer, "_POLL_INTERVAL", 3_600)
    client, sender = connect(url=rig.proxied_url), connect()
    assert client.fetch() == []
    for _ in range(2):
        until(lambda: rig.ask("PUBSUB", "CHANNELS", f"*:bell:{rig.database}"))
        client.fetch()
        sender.send(None)
        assert len(until(client.fetch)) == 1
        rig.ask("CLIENT", "KILL", "TYPE", "pubsub")


def test_a_claim_does_the_same_work_behind_delayed_and_parked_messages(connect, rig):
    def reads_for_one_claim():
        rig.ask("CONFIG", "RESETSTAT")
        client.send(None)
        client.settle(*map(Ack, until(client.fetch)))
        stats = rig.ask("INFO", "commandstats")
        return [stats.get(f"cmdstat_{name}", {}).get("calls") for name in ("xreadgroup", "xrange")]

    client = connect()
    client.send("stuck")
    client.settle(RetryLater(*until(client.fetch), 3_600))
    without = reads_for_one_claim()
    client.send(*["stuck"] * 2_000)
    client.send(*[None] * 2_000, due=time.time() + 3_600)
    assert reads_for_one_claim() == without
    assert client.counts() == (2_000, 0, 2_001, 0)


def test_a_claim_stops_at_its_byte_budget(connect):
    client = connect()
    client.send(None, None)
    client.send(*[None] * 5, body=b"x" * 100_000)
    taken = until(lambda: client.fetch(budget=150_000))
    assert [len(delivery.envelope.body) for delivery in taken] == [0, 0, 100_000, 100_000]


def test_a_busy_key_and_new_messages_both_get_their_turns(connect):
    client = connect()
    client.send(*["hot"] * 10, *[None] * 10)
    keys = []
    for _ in range(10):
        (delivery,) = until(lambda: client.fetch(count=1))
        keys.append(delivery.envelope.key)
        client.settle(Ack(delivery))
    assert min(keys.count("hot"), keys.count(None)) >= 4


def test_a_purge_spares_what_is_held_and_keeps_its_key_busy(connect):
    async def purge():
        return sum([count async for count in client.broker.inspector.purge(QUEUE)])

    client = connect()
    client.send("held", "retried")
    held, retried = until(client.fetch)
    client.settle(RetryLater(retried, 3_600))
    client.send("held", "retried", "new", "new")
    assert io_thread.run(purge()) == 5
    client.send("held", "retried", "new")
    assert {delivery.envelope.key for delivery in until(client.fetch)} == {"retried", "new"}
    client.settle(Ack(held))
    assert [delivery.envelope.key for delivery in client.fetch()] == ["held"]
