"""A store and a broker in memory, and the unreliable connection that each process has to them."""

import asyncio
import copy
import time
from dataclasses import dataclass
from types import SimpleNamespace

from postroad.core.envelope import Delivery, Envelope
from postroad.core.errors import Unavailable
from postroad.core.outcomes import Ack, Dead, RetryLater
from postroad.core.specs import EventSpec
from postroad.ports.records import DueRecords, RecordPage
from postroad.ports.store import LockResult

LEASE = 3.0


class FakeStore:
    """Calls `on_write` with the name, the old record and the new one, for each write."""

    def __init__(self, on_write):
        self._on_write = on_write
        self._rows = {}
        self._locks = {}
        self._done = set()

    def rows(self):
        """The latest write of each record that has not expired."""
        return {name: write for name, (write, _) in self._rows.items() if self.get(name)}

    def get(self, name):
        write, at = self._rows.get(name, (None, 0))
        is_kept = write and (write.keep is None or time.time() < at + write.keep)
        return write.record if is_kept else None

    def read(self, names):
        return RecordPage([self.get(name) for name in names], time.time())

    def write(self, writes):
        conflicts = {}
        for write in writes:
            current = self.get(write.name)
            if write.expected == (current and current.version):
                self._rows[write.name] = write, time.time()
                self._on_write(write.name, current, write.record)
            else:
                conflicts[write.name] = current
        return conflicts

    def due(self, app, limit):
        now = time.time()
        times = sorted((w.due, w.name) for w, _ in self._rows.values() if w.due and w.app == app)
        next_at = next((at for at, _ in times if at > now), None)
        return DueRecords([name for at, name in times if at <= now][:limit], next_at, now)

    def names(self, queue, after, limit):
        listed = (n for n, w in self.rows().items() if w.queue == queue and w.keep is None)
        return sorted(name for name in listed if name > after)[:limit]

    def lock(self, owner, leases):
        ours = set()
        for name, lease in leases.items():
            holder, until = self._locks.get(name, (owner, 0))
            if name not in self._done and (holder == owner or until < time.time()):
                self._locks[name] = owner, time.time() + lease
                ours.add(name)
        return [LockResult.of(name, ours, self._done) for name in leases]

    def unlock(self, owner, names):
        for name, keep in names.items():
            if keep:
                self._done.add(name)
            if self._locks.get(name, [None])[0] == owner:
                del self._locks[name]


@dataclass(eq=False)
class Stored:
    queue: str
    envelope: Envelope
    attempt: int = 1
    crashes: int = 0
    is_redriven: bool = False
    delivery: Delivery | None = None


class FakeBroker:
    """It keeps no order, and now and then stores a message twice or takes one back too early."""

    def __init__(self, random, faults, deliver):
        self._random = random
        self._faults = faults
        self._deliver = deliver
        self._counts_crashes = random.random() < 0.5
        self.messages = []
        self.dead_letters = []
        self.events = []

    def send(self, messages):
        for message in messages:
            if isinstance(message.destination, EventSpec):
                self.events.append(message.envelope)
                continue
            delay = max(0, (message.due or 0) - time.time())
            for _ in range(1 + self._faults.strikes(2)):
                self.add(message.destination.name, message.envelope, delay)
        return {}

    def add(self, queue, envelope, delay=0, is_redriven=False):
        self.messages.append(stored := Stored(queue, envelope, is_redriven=is_redriven))
        self._offer_after(delay, stored)

    def settle(self, outcome):
        stored = outcome.delivery.receipt
        if stored.delivery is not outcome.delivery:
            return
        stored.delivery = None
        if isinstance(outcome, Ack | Dead):
            self.messages.remove(stored)
            self.dead_letters += [stored] if isinstance(outcome, Dead) else []
            return
        if isinstance(outcome, RetryLater):
            stored.attempt, stored.crashes = stored.attempt + 1, 0
        self._offer_after(outcome.delay, stored)

    def take_back(self, delivery):
        """The lease has run out, or the worker's connection has closed."""
        stored = delivery.receipt
        if stored.delivery is delivery:
            stored.delivery = None
            stored.crashes += self._counts_crashes
            self._offer_after(0, stored)

    def _offer_after(self, delay, stored):
        delay += self._random.uniform(0, 5 if self._faults.strikes(4) else 0.05)
        asyncio.get_running_loop().call_later(delay, self._offer, stored)

    def _offer(self, stored):
        if stored in self.messages:
            envelope = copy.deepcopy(stored.envelope)
            stored.delivery = delivery = Delivery(
                stored.queue, envelope, stored.attempt, stored.crashes, False, stored
            )
            if self._faults.strikes(2):
                delay = self._random.uniform(0, 0.1)
                asyncio.get_running_loop().call_later(delay, self.take_back, delivery)
            self._deliver(delivery)


class Faults:
    """Decides when something goes wrong. They run out, so that every history has an end."""

    def __init__(self, random):
        self._random = random
        self._rate = random.choice([0.003, 0.01, 0.03])
        self.left = 40

    def strikes(self, weight=1):
        is_struck = self.left > 0 and self._random.random() < self._rate * weight
        self.left -= is_struck
        return is_struck


class Connection:
    """One process's requests. Before and after each, it may die, freeze or see an error."""

    def __init__(self, random, faults, store, broker, on_lease_lost):
        self._random = random
        self._faults = faults
        self._on_lease_lost = on_lease_lost
        self._frozen_until = 0
        self.can_die = True
        self.is_dead = False
        self.open_requests = 0
        self.send, self.settle = self.remote(broker.send), self.remote(broker.settle)
        methods = {
            name: self.remote(getattr(store, name)) for name in ("read", "write", "due", "names")
        }
        self.store = SimpleNamespace(
            records=SimpleNamespace(**methods),
            lock=self.remote(store.lock),
            unlock=self.remote(store.unlock),
            outbox=None,
        )

    def remote(self, function):
        async def request(*args):
            self.open_requests += 1
            try:
                await self._travel()
                answer = function(*args)
                await self._travel()
                return answer
            finally:
                self.open_requests -= 1

        return request

    async def _travel(self):
        faults, random = self._faults, self._random
        if self.can_die and not self.is_dead and faults.strikes():
            self.is_dead = True
            self._on_lease_lost()
        elif not self.is_dead and faults.strikes(0.5):
            self._frozen_until = time.time() + LEASE * random.uniform(1, 5)
            self._on_lease_lost()
        is_slow = not self.is_dead and faults.strikes()
        delay = random.uniform(0, LEASE * 4 if is_slow else 0.02)
        await asyncio.sleep(max(self._frozen_until - time.time(), 0) + delay)
        if self.is_dead:
            await asyncio.Future()
        if faults.strikes():
            raise Unavailable("The connection was lost.")
