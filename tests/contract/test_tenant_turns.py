"""The brokers that take turns among tenants themselves, driven through their ports."""

import time
from itertools import count

import pytest

from postroad.client.connections import Connections
from postroad.core.envelope import Envelope, Outgoing
from postroad.core.outcomes import Ack, Dead, Release, RetryLater
from postroad.core.specs import EventSpec, QueueSpec
from postroad.core.tenants import TENANT
from postroad.core.urls import ConnectionURLs
from postroad.ports.broker import ConsumerSpec, Credit, TenantBacklog
from postroad.runtime import io_thread
from tests.support.waiting import until

pytestmark = pytest.mark.on("sqlite", "postgres", "redis")

EVENT = EventSpec("changed", "changed")


class Queue:
    """A queue in which a message's body is its tenant, and a consumer of it."""

    def __init__(self, rig, **spec):
        self.connections = Connections(ConnectionURLs(rig.url, None, None))
        self.broker = self.connections.connection.broker
        self.spec = QueueSpec("a.q", tenant="customer", **spec)
        self.consumers, self.ids = [], count()
        io_thread.run(self.broker.declare([self.spec]))
        self.consumer = self.new_consumer()

    def new_consumer(self, lease=3_600, tenant_of=lambda envelope: envelope.body.decode()):
        async def open_consumer():
            return self.broker.consumer([ConsumerSpec(self.spec, lease, False, tenant_of)], self)

        self.consumers.append(io_thread.run(open_consumer()))
        return self.consumers[-1]

    def wake(self):
        """The tests poll."""

    def send(self, tenants, *, stated=True, to=None, key=None, due=None):
        messages = []
        for tenant in tenants:
            headers = {TENANT: tenant} if stated else None
            name, body = str(next(self.ids)), tenant.encode()
            envelope = Envelope(name, "changed", key, "tid", None, time.time(), body, headers)
            messages.append(Outgoing(to or self.spec, envelope, due))
        assert not io_thread.run(self.broker.send(messages))

    def fetch(self, limit, consumer=None, skip="", per_tenant=None, size=2**20):
        credit = Credit("a.q", limit, size, limit, frozenset(skip), per_tenant)
        consumer = consumer or self.consumer
        return until(lambda: io_thread.run(consumer.settle_and_fetch([], [credit])))

    def settle(self, outcomes):
        io_thread.run(self.consumer.settle_and_fetch(outcomes, []))

    def backlogs(self, limit=10):
        found = io_thread.run(self.broker.inspector.tenants(self.spec, limit))
        return {each.name: each.ready for each in found}

    def wait_filed(self, **backlogs):
        """A consumer files messages even while it has no room for any."""
        until(lambda: self.settle([]) or self.backlogs() == backlogs)

    def stats(self):
        return io_thread.run(self.broker.inspector.stats([self.spec]))[0]


@pytest.fixture
def open_queue(rig, patient_consumers):
    queues = []
    yield lambda **spec: queues.append(Queue(rig, **spec)) or queues[-1]
    for consumer in [consumer for queue in queues for consumer in queue.consumers]:
        io_thread.run(consumer.close())


def tenants_of(deliveries):
    return "".join(delivery.envelope.body.decode() for delivery in deliveries)


def test_tenants_take_turns_within_a_claim_and_across_claims_and_consumers(open_queue):
    queue = open_queue()
    queue.send("a" * 20 + "b" * 5 + "c" * 4)
    first = queue.fetch(5)
    assert tenants_of(first) == "abcab"
    assert [each.envelope.id for each in first] == ["0", "20", "25", "1", "21"]
    other = queue.new_consumer()
    assert [tenants_of(queue.fetch(1, each)) for each in (other, None, other)] == ["c", "a", "b"]
    assert tenants_of(queue.fetch(9, size=2)) == "ca"
    assert tenants_of(queue.fetch(9, skip="b", per_tenant=1)) == "ca"
    assert queue.backlogs() == {"a": 15, "b": 2}


@pytest.mark.parametrize("way", ["event", "old sender", "delay"])
def test_a_consumer_files_what_the_sender_could_not(open_queue, way):
    queue = open_queue(events=(EVENT,) if way == "event" else ())
    how = {"event": {"to": EVENT}, "old sender": {"stated": False}, "delay": {"due": time.time()}}
    queue.send("a" * 1_500 + "b", **how[way])
    queue.send("c", due=time.time() + 3_600)
    queue.wait_filed(a=1_500, b=1)
    assert tenants_of(queue.fetch(2)) == "ab"


def test_a_message_that_comes_back_waits_for_its_tenants_turn(open_queue):
    queue = open_queue()
    queue.send("aaabbbb")
    retried, released, dead = queue.fetch(3, skip="b")
    queue.send("a")
    queue.fetch(1, queue.new_consumer(lease=0.5), skip="b")  # Its holder never answers.
    queue.settle([RetryLater(retried, 0.01), Release(released), Dead(dead, "error", "", 1)])

    async def redrive():
        async for letters in queue.broker.inspector.dead_letters(queue.spec):
            await queue.broker.inspector.redrive(queue.spec, letters)

    io_thread.run(redrive())
    queue.wait_filed(a=4, b=4)
    assert tenants_of(queue.fetch(8)) == "babababa"


def test_a_long_run_of_one_key_holds_up_neither_its_tenant_nor_others(open_queue):
    queue = open_queue(ordered=True)
    queue.send("a" * 1_500, key="long")
    queue.send("a", key="short")
    queue.send("b", key="other")
    held = []
    until(lambda: held.extend(queue.fetch(2, per_tenant=1)) or len(held) == 3)
    assert {each.envelope.id for each in held} == {"0", "1500", "1501"}
    queue.settle(list(map(Ack, held)))
    assert [each.envelope.id for each in queue.fetch(9)] == ["1"]


def test_a_worker_without_the_option_takes_filed_messages(open_queue):
    queue = open_queue()
    queue.send("ab")
    plain = queue.new_consumer(tenant_of=None)
    assert not io_thread.run(plain.is_drained(0))
    assert tenants_of(queue.fetch(9, plain)) == "ab"


def test_operators_see_and_purge_filed_messages(open_queue):
    queue, started_at = open_queue(), time.time()
    inspector = queue.broker.inspector
    queue.send(["b", "b", "a", "a", "a", "", "", "", ""])
    [held] = queue.fetch(1, skip=["", "b"])
    stats = queue.stats()
    assert (stats.ready, stats.unacked, stats.delayed) == (8, 1, 0)
    assert 0 <= stats.oldest_age <= time.time() - started_at + 1
    deepest = io_thread.run(inspector.tenants(queue.spec, 2))
    assert deepest == [TenantBacklog("", 4), TenantBacklog("a", 2)]

    async def peek(state):
        return [
            each.envelope.id async for page in inspector.peek(queue.spec, state) for each in page
        ]

    assert io_thread.run(peek("running")) == ["2"]
    assert sorted(io_thread.run(peek("waiting"))) == list("01345678")

    async def purge():
        return sum([deleted async for deleted in inspector.purge(queue.spec)])

    assert io_thread.run(purge()) == 8
    assert queue.backlogs() == {}
    queue.settle([Release(held)])
    assert tenants_of(queue.fetch(9)) == "a"
