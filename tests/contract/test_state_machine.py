"""Drives a backend's ports at random, against a model that is a plain list."""

import time
from collections import Counter
from dataclasses import dataclass
from itertools import count

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

from postroad.admin import dead_letters as dead
from postroad.client.connections import Connections
from postroad.core.envelope import Envelope, Outgoing
from postroad.core.outcomes import Ack, Dead, Release, RetryLater
from postroad.core.priorities import LEVELS, PRIORITY
from postroad.core.specs import QueueSpec
from postroad.core.tenants import TENANT
from postroad.core.urls import ConnectionURLs
from postroad.ports.broker import ConsumerSpec, Credit
from postroad.runtime import io_thread
from tests.support.waiting import until

pytestmark = pytest.mark.usefixtures("patient_consumers")

FAR = 3_600
TENANTS = ["", "acme", "ключ:{c}"]


def tenant_of(envelope):
    """A key belongs to one tenant, as the manual asks."""
    return TENANTS[len(envelope.key or envelope.body) % 3]


@dataclass
class Entry:
    envelope: Envelope
    attempt: int = 1
    far: bool = False
    crashed: bool = False


class Client:
    """A consumer, and what it holds."""

    def __init__(self, broker, queue, lease):
        async def open_consumer():
            source = ConsumerSpec(queue, lease, False, tenant_of if queue.tenant else None)
            return broker.consumer([source], self)

        self.consumer = io_thread.run(open_consumer())
        self.held = []

    def wake(self):
        """Nothing to do: the state machine polls."""

    def lost(self, deliveries):
        raise AssertionError(f"lost {deliveries}")


class Machine(RuleBasedStateMachine):
    """No rule has a precondition: what is drawn must not depend on when a broker pushes."""

    def __init__(self, connections, queue):
        super().__init__()
        self.connections, self.connection = connections, connections.connection
        self.broker, self.queue = self.connection.broker, queue
        io_thread.run(self.broker.declare([queue]))
        self.clients = [Client(self.broker, queue, lease=FAR) for _ in range(2)]
        self.entries, self.dead = [], []
        self.ids = count()

    def held(self):
        return [(client, delivery) for client in self.clients for delivery in client.held]

    def deliverable(self):
        out = {delivery.envelope.id for _, delivery in self.held()}
        seen_keys, found = set(), {}
        for entry in self.entries:
            key = entry.envelope.key if self.queue.ordered else None
            if not (entry.far or entry.envelope.id in out or key in seen_keys):
                found[entry.envelope.id] = entry
            seen_keys |= {key} - {None}
        return found

    def fetch(self, client, limit, skip=frozenset(), per_tenant=None):
        credit = Credit(self.queue.name, limit, 2**20, 100, skip, per_tenant)
        deliveries = io_thread.run(client.consumer.settle_and_fetch([], [credit]))
        # With priorities, a level that was empty keeps a credit of one message.
        assert len(deliveries) <= limit + (2 if self.queue.priority else 0)
        for tenant, taken in Counter(tenant_of(each.envelope) for each in deliveries).items():
            assert tenant not in skip
            assert per_tenant is None or taken <= per_tenant
        for delivery in deliveries:
            entry = self.deliverable()[delivery.envelope.id]
            assert (delivery.queue, delivery.envelope) == (self.queue.name, entry.envelope)
            if not (self.queue.ordered and self.broker.features.partitioned):
                assert delivery.attempt == entry.attempt
            assert delivery.crashes > 0 or not entry.crashed
            client.held.append(delivery)
        return deliveries

    def settle_one(self, client, outcome):
        client.held.remove(outcome.delivery)
        assert io_thread.run(client.consumer.settle_and_fetch([outcome], [])) == []
        entry = next(e for e in self.entries if e.envelope.id == outcome.delivery.envelope.id)
        if isinstance(outcome, RetryLater):
            entry.attempt += 0 if outcome.is_snooze else 1
            entry.crashed, entry.far = False, outcome.delay > 0
        elif not isinstance(outcome, Release):
            self.entries.remove(entry)
            self.dead += [entry.envelope] * isinstance(outcome, Dead)

    def letters(self):
        found = []
        io_thread.run(dead.visit(self.connection, self.queue, dead.Selection(), found.extend))
        return found

    @rule(
        keys=st.lists(st.sampled_from([None, "a", "b", "ключ:{c}"]), min_size=1, max_size=4),
        body=st.binary(max_size=9),
        far=st.booleans(),
    )
    def send(self, keys, body, far):
        far = far and not self.queue.ordered
        headers = {"traceparent": "t"} if body else None
        if self.queue.priority and body:
            headers[PRIORITY] = LEVELS[body[0] % 3]
        envelopes = [
            Envelope(f"m{next(self.ids)}", "work", key, "tid", key, 1e9 + 0.125, body, headers)
            for key in keys
        ]
        for envelope in envelopes[::2] if self.queue.tenant else ():  # Consumers file the others.
            envelope.add_headers({TENANT: tenant_of(envelope)})
        due = time.time() + FAR if far else None
        assert not io_thread.run(
            self.broker.send([Outgoing(self.queue, e, due) for e in envelopes])
        )
        self.entries += [Entry(envelope, far=far) for envelope in envelopes]

    @rule(first=st.integers(0, 1), limit=st.integers(1, 4))
    def receive(self, first, limit):
        due = bool(self.deliverable())
        clients = self.clients[first], self.clients[1 - first]
        if self.queue.ordered and self.broker.features.partitioned and self.held():
            due = False  # A partition changes hands only once its old owner has settled.
        until(lambda: any(self.fetch(client, limit) for client in clients) or not due)

    @rule(
        which=st.integers(0, 99),
        how=st.sampled_from(["ack", "retry", "later", "snooze", "long snooze", "release", "dead"]),
    )
    def settle(self, which, how):
        if not self.held():
            return
        client, delivery = self.held()[which % len(self.held())]
        waits_in_worker = self.queue.ordered and self.broker.features.partitioned
        outcomes = {
            "ack": Ack(delivery),
            "retry": RetryLater(delivery, 0),
            "later": RetryLater(delivery, 0 if waits_in_worker else FAR),
            "snooze": RetryLater(delivery, 0, is_snooze=True),
            "long snooze": RetryLater(delivery, 0 if waits_in_worker else FAR, is_snooze=True),
            "release": Release(delivery),
            "dead": Dead(delivery, "Error: é", "trace", delivery.attempt),
        }
        self.settle_one(client, outcomes[how])

    @rule()
    def crash(self):
        if not self.deliverable() or any(entry.crashed for entry in self.entries):
            return
        victim = Client(self.broker, self.queue, lease=0.5)
        for delivery in self.fetch(victim, 2):
            self.deliverable()[delivery.envelope.id].crashed = True
        io_thread.run(victim.consumer.close())

    @rule(which=st.integers(0, 99))
    def redrive(self, which):
        if not self.dead:
            return
        until(lambda: len(self.letters()) == len(self.dead))
        envelope = self.dead.pop(which % len(self.dead))
        selection = dead.Selection([envelope.id])
        assert io_thread.run(dead.redrive(self.connections, self.queue, selection, int)).moved == 1
        self.entries.append(Entry(envelope))

    def teardown(self):
        try:
            while self.held() or self.deliverable():
                for client, delivery in self.held():
                    self.settle_one(client, Ack(delivery))
                self.receive(0, 4)
            until(lambda: len(self.letters()) == len(self.dead))
            assert sorted(d.envelope.id for d in self.letters()) == sorted(e.id for e in self.dead)
            assert not any(self.fetch(client, 4) for client in self.clients)
        finally:
            for client in self.clients:
                io_thread.run(client.consumer.close())
            io_thread.run(self.broker.inspector.remove(self.queue))


class TenantMachine(Machine):
    @rule(skip=st.frozensets(st.sampled_from(TENANTS)), per_tenant=st.integers(1, 2))
    def receive_from_some(self, skip, per_tenant):
        due = any(tenant_of(entry.envelope) not in skip for entry in self.deliverable().values())
        until(lambda: self.fetch(self.clients[0], 4, skip, per_tenant) or not due)


@pytest.mark.parametrize("ordered", [False, True], ids=["plain", "ordered"])
@pytest.mark.smoke
def test_the_backend_behaves_like_the_model(rig, ordered):
    run_machine(Machine, rig, examples=12, ordered=ordered)


@pytest.mark.parametrize("ordered", [False, True], ids=["plain", "ordered"])
@pytest.mark.on("sqlite", "postgres", "redis")
def test_a_queue_with_tenants_behaves_like_the_model(rig, ordered):
    run_machine(TenantMachine, rig, examples=6, ordered=ordered, tenant="customer")


def test_a_queue_with_priorities_behaves_like_the_model(rig):
    run_machine(Machine, rig, examples=4, priority="low")


def run_machine(machine, rig, examples, **queue):
    connections, numbers = Connections(ConnectionURLs(rig.url, None, None)), count()
    run_state_machine_as_test(
        lambda: machine(connections, QueueSpec(f"a.q{next(numbers)}", partitions=2, **queue)),
        settings=settings(
            max_examples=examples, stateful_step_count=50, suppress_health_check=list(HealthCheck)
        ),
    )
