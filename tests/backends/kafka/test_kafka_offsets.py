"""Offset tracking, driven at random against a cluster in memory."""

import asyncio
import math
import random
from itertools import count
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from postroad.backends.kafka import desk, holder, ledger, partition
from postroad.backends.kafka.catalog import QueueState
from postroad.backends.kafka.codec import Arrival
from postroad.backends.kafka.courier import choose_tier
from postroad.backends.kafka.holdings import Holdings
from postroad.backends.kafka.layout import Layout, Slot
from postroad.backends.kafka.ledger import MOST_METADATA, WINDOW, Lease, Ledger, Mark
from postroad.backends.kafka.ranges import Ranges
from postroad.backends.kafka.settings import Settings
from postroad.core.envelope import Envelope
from postroad.core.errors import ConfigError
from postroad.core.outcomes import Ack, Dead, Release, RetryLater
from postroad.core.specs import QueueSpec
from postroad.core.urls import BrokerURL
from postroad.ports.broker import ConsumerSpec, Credit

pytestmark = pytest.mark.xdist_group("kafka")

QUEUE, LEASE = "a.q", 30
SLOT = Slot("a.q..queue", 0)


class World:
    """One partition, the truth about its records, and as much of a cluster as workers ask for."""

    def __init__(self, ordered):
        self.spec = QueueSpec(QUEUE, ordered=ordered)
        self.settings, self.layout = Settings(BrokerURL("kafka://")), Layout("")
        self.now = 1_000.0
        self.keys, self.commits = [], {}
        self.groups = self
        self.finished = set()
        self.may_repeat = set()
        """Those whose end a worker took with it when it died."""

    async def slots(self, *topics, fresh):
        return [Slot(topic, 0) for topic in topics]

    async def beginnings(self, slots):
        return dict.fromkeys(slots, 0)

    async def ends(self, slots):
        return {slot: len(self.keys) if slot == SLOT else 0 for slot in slots}

    async def committed(self, group, slots):
        return {slot: each for slot, each in self.commits.get(group, {}).items() if slot in slots}

    async def commit(self, group, commits):
        self.commits.setdefault(group, {}).update(commits)

    async def refresh(self):
        """The catalog never changes."""

    def state(self, _):
        return QueueState(self.spec, starts=[0])

    def stored(self):
        return ledger.decode(*self.commits.get(QUEUE, {}).get(SLOT, (0, "")), 0)


class Worker:
    """The parts of a `Reader`, with its loops taken apart into steps."""

    def __init__(self, world):
        self.world, source = world, ConsumerSpec(world.spec, LEASE, ack_first=False)
        self.holder = holder.Holder(world, source)
        self.holdings = Holdings(world, world, world.spec, self.holder.name)
        self.desk = desk.Desk(source, LEASE, self.forward, lambda: None)
        self.tenures, self.running, self.copies, self.ended = {}, [], [], set()

    def forward(self, copy, then):
        self.copies.append((int(copy.envelope.id), then))

    def store_copy(self):
        if self.copies:
            offset, then = self.copies.pop(0)
            self.finish(offset)
            then()

    def finish(self, offset):
        self.world.finished.add(offset)
        self.ended.add(offset)

    async def follow(self):
        await self.holdings.follow(self.tenures, lambda: True)

    def fetch(self, most):
        for each in (each for each in self.holdings.owned if each.slot == SLOT):
            for offset in range(each.position, len(self.world.keys))[:most]:
                envelope = Envelope(str(offset), "q", self.world.keys[offset], "t", None, 0, b"x")
                each.receive(offset, Arrival(QUEUE, envelope, 1, 0, False, None, 0, 0))

    async def commit(self, fate="confirmed"):
        holdings = self.holdings
        holdings.admit()
        claims = self.desk.claim(holdings.lanes, holdings.delays)
        changed = {each: each.revision for each in holdings.owned if each.revision > each.committed}
        if fate != "refused":
            await self.world.commit(QUEUE, self.holder.write_up(changed))
        if fate == "confirmed":
            for each, revision in changed.items():
                each.committed = revision
            self.desk.clear(claims, holdings.delays)
        else:
            self.desk.withdraw(claims)

    def settle(self, delivery, kind):
        self.running.remove(delivery)
        if kind is Ack:
            self.finish(int(delivery.envelope.id))
        extra = {RetryLater: [1], Dead: ["error", "", 1]}.get(kind, [])
        self.desk.settle(kind(delivery, *extra))

    async def mind_leases(self):
        await self.holder.report([p for p in self.holdings.partitions.values() if p.owes_report])
        await self.holder.watch_others(self.holdings.owned)

    async def renew(self):
        await self.holder.report({claim.partition for claim in self.desk.claims_of(self.running)})
        for claim in self.desk.claims_of(self.running):
            claim.expires = self.world.now + LEASE


class Simulation:
    def __init__(self, world, chance, crashes):
        self.world, self.chance, self.crashes = world, chance, crashes
        self.workers = [Worker(world) for _ in range(3)]
        self.deliveries = 0

    def take(self, worker, most):
        world = self.world
        for delivery in worker.desk.hand_over(Credit(QUEUE, most, 2**20, most)):
            offset, key = int(delivery.envelope.id), delivery.envelope.key
            busy = {int(d.envelope.id) for each in self.workers for d in each.running}
            busy |= {at for each in self.workers for at, _ in each.copies}
            assert offset not in busy, "it runs twice at once"
            assert offset not in world.finished - world.may_repeat, "a needless repeat"
            assert self.crashes or delivery.crashes == 0
            if world.spec.ordered and key is not None:
                same = {at for at, other in enumerate(world.keys) if other == key}
                assert not same & busy, "two of a key run at once"
                assert {at for at in same if at < offset} <= world.finished, "it overtook"
            worker.running.append(delivery)
            self.deliveries += 1

    async def rebalance(self, heir):
        for worker in self.workers:
            worker.tenures = {}
            await worker.follow()
        heir.tenures = {0: object()}

    async def pass_time(self):
        for worker in self.workers:  # A live worker gets round to all this within its lease.
            worker.desk.hand_over(None)
            while worker.copies:
                worker.store_copy()
            await worker.mind_leases()
            await worker.renew()
        self.world.now += LEASE / 3

    async def step(self):
        pick, worker = self.chance.choice, self.chance.choice(self.workers)
        worker = pick([worker, *(each for each in self.workers if each.tenures)])
        match pick(["send", "fetch", "commit", "commit", "take", "settle", "mind", "rare"]):
            case "send":
                self.world.keys += [pick([None, "a", "b", "c"]) for _ in range(pick([1, 2]))]
            case "fetch":
                await worker.follow()
                worker.fetch(pick([1, 3, 20]))
            case "commit":
                await worker.commit(pick(["confirmed"] * 4 + ["refused", "stored, unconfirmed"]))
            case "take":
                self.take(worker, pick([1, 4]))
            case "settle" if worker.running:
                worker.settle(
                    pick(worker.running), pick([Ack, Ack, Ack, RetryLater, Release, Dead])
                )
            case "mind":
                worker.store_copy()
                await worker.mind_leases()
            case "rare":
                await self.upset(worker, pick(["rebalance", "time", "crash", None, None]))

    async def upset(self, worker, how):
        if how == "rebalance":
            await self.rebalance(self.chance.choice(self.workers))
        elif how == "time":
            await self.pass_time()
        elif how == "crash" and self.crashes:
            self.world.may_repeat |= worker.ended
            self.workers[self.workers.index(worker)] = heir = Worker(self.world)
            await self.rebalance(heir)

    async def run(self):
        world = self.world
        await self.rebalance(self.workers[0])
        for _ in range(400):
            await self.step()
            stored = world.stored()
            unfinished = set(range(len(world.keys))) - world.finished
            assert stored.offset <= min(unfinished, default=len(world.keys)), "it jumped a gap"
            assert all(stored.mark_of(offset) is not None for offset in unfinished)
        for _ in range(len(world.keys) * 2 + 20):
            if world.stored().offset == len(world.keys):
                return
            await self.pass_time()
            for worker in self.workers:
                await worker.follow()
                worker.fetch(100)
                self.take(worker, 100)
                await worker.commit()
                self.take(worker, 100)
                for delivery in list(worker.running):
                    worker.settle(delivery, Ack)
        raise AssertionError(f"it is stuck at {world.stored()}")


@pytest.mark.parametrize("crashes", [False, True], ids=["rebalances", "crashes"])
@pytest.mark.parametrize("ordered", [False, True], ids=["plain", "ordered"])
def test_no_record_is_lost_overlapped_or_overtaken(ordered, crashes, monkeypatch):
    monkeypatch.setattr(partition, "WINDOW", 8)
    names = count()
    monkeypatch.setattr(holder, "secrets", SimpleNamespace(token_hex=lambda _: f"h{next(names)}"))
    for seed in range(25):
        world = World(ordered)
        clock = SimpleNamespace(time=lambda w=world: w.now, monotonic=lambda w=world: w.now)
        for module in (desk, holder):
            monkeypatch.setattr(module, "time", clock)
        print("seed", seed)
        simulation = Simulation(world, random.Random(seed), crashes)
        asyncio.run(simulation.run())
        assert world.finished == set(range(len(world.keys)))
        assert simulation.deliveries >= len(world.keys) > 0


def test_the_fullest_ledger_fits_in_a_commit_and_keeps_who_holds_what():
    chance = random.Random(1)
    holders = [chance.randbytes(6).hex() for _ in range(16)]
    offsets = sorted(chance.sample(range(2**40), WINDOW))
    marks = {
        at: Mark(chance.choice(holders), at % 5, True, at % 999, 1e9 * (1 + chance.random()))
        for at in offsets
    }
    leases = {name: Lease(2**40, 30.0, 1e9 + chance.random(), False) for name in holders}
    offset, text = ledger.encode(Ledger(0, 2**40, marks, leases))
    assert len(text.encode()) <= MOST_METADATA
    read = ledger.decode(offset, text, 0)
    assert (read.offset, read.frontier, read.leases) == (offsets[0], 2**40, leases)
    assert [(at, m.holder) for at, m in read.marks.items()] == [
        (at, m.holder) for at, m in marks.items()
    ]


@pytest.mark.parametrize("text", ["", "theirs", "postroad:1:", "postroad:1:é", "postroad:x:y"])
def test_a_commit_by_another_client_counts_for_its_offset(text):
    assert ledger.decode(7, text, 2) == Ledger(2, 7, idle_until=math.inf)


def test_a_reset_that_keeps_the_metadata_counts_for_its_offset():
    _, text = ledger.encode(Ledger(0, 90, {80: Mark()}))
    assert ledger.decode(5, text, 0).mark_of(6) == Mark()


def test_a_newer_commit_is_refused():
    with pytest.raises(ConfigError, match=r"version 2.*Upgrade Postroad"):
        ledger.decode(7, "postroad:2:anything", 0)


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30)), max_size=8))
def test_ranges_behave_like_a_set(pairs):
    ranges, model = Ranges(), set()
    for pair in pairs:
        ranges.add(*pair)
        model.update(range(*pair))
    assert {n for n in range(32) if n in ranges} == model
    assert ranges.pairs() == Ranges(model).pairs()
    assert len(ranges.pairs()) == sum(n - 1 not in model for n in model)
    assert ranges.count_in(range(5, 20)) == len(model & set(range(5, 20)))
    assert ranges.first_outside(5) == min(set(range(5, 32)) - model)


@pytest.mark.parametrize("partitions", [1, 2, 4, 8, 50])
@pytest.mark.parametrize("delay", [0.1, 2, 9, 3_600, 400 * 86_400])
def test_only_the_first_delay_tier_is_ever_left_early(delay, partitions):
    tier, stay = choose_tier(delay, partitions)
    assert 0 <= tier < partitions
    assert stay <= min(delay, 86_400) or (tier, stay) == (0, 2)
