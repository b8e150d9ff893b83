"""Offset tracking, tested by a random simulation of workers on an in-memory cluster."""

import asyncio
import math
import random
from itertools import count
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from postroad.backends.kafka import checkpoint, in_flight, leases, partition
from postroad.backends.kafka.assignment import Assignment
from postroad.backends.kafka.catalog import OffsetRanges, QueueState
from postroad.backends.kafka.checkpoint import (
    MAX_METADATA_BYTES,
    MAX_PENDING,
    Checkpoint,
    HolderLease,
    RecordStatus,
)
from postroad.backends.kafka.codec import FetchedRecord
from postroad.backends.kafka.layout import KafkaLayout, PartitionId
from postroad.backends.kafka.router import choose_tier
from postroad.backends.kafka.settings import KafkaSettings
from postroad.core.envelope import Envelope
from postroad.core.errors import ConfigError
from postroad.core.outcomes import Ack, Dead, Release, RetryLater
from postroad.core.specs import QueueSpec
from postroad.core.urls import BrokerURL
from postroad.ports.broker import ConsumerSpec, Credit

pytestmark = pytest.mark.xdist_group("kafka")

QUEUE, LEASE = "a.q", 30
PARTITION = PartitionId("a.q..queue", 0)


class FakeCluster:
    """Stands in for the cluster and the catalog, with one partition whose true state it knows."""

    def __init__(self, ordered):
        self.spec = QueueSpec(QUEUE, ordered=ordered)
        self.settings, self.layout = KafkaSettings(BrokerURL("kafka://")), KafkaLayout("")
        self.now = 1_000.0
        self.keys, self.commits = [], {}
        self.groups = self.backup = self
        self.finished = set()
        self.may_repeat = set()
        """Records finished by a worker that then crashed, perhaps before it had stored that."""

    async def partitions(self, *topics, fresh):
        return [PartitionId(topic, 0) for topic in topics]

    async def beginnings(self, ids):
        return dict.fromkeys(ids, 0)

    async def ends(self, ids):
        return {
            partition_id: len(self.keys) if partition_id == PARTITION else 0 for partition_id in ids
        }

    async def committed(self, group, ids):
        return {
            partition_id: each
            for partition_id, each in self.commits.get(group, {}).items()
            if partition_id in ids
        }

    async def commit(self, group, commits):
        self.commits.setdefault(group, {}).update(commits)

    async def load(self, group, ids):
        return {}

    async def topic_id(self, topic):
        return topic

    async def refresh(self):
        """The catalog never changes."""

    def state(self, _):
        return QueueState(self.spec, starts=[0])

    def stored(self):
        return checkpoint.decode(*self.commits.get(QUEUE, {}).get(PARTITION, (0, "")), 0)


class SimulatedWorker:
    """The parts of a `KafkaQueueConsumer`, with its loops split into single steps."""

    def __init__(self, cluster):
        self.cluster, consumer_spec = cluster, ConsumerSpec(cluster.spec, LEASE, ack_first=False)
        self.leases = leases.LeaseReporter(cluster, consumer_spec)
        self.assignment = Assignment(cluster, cluster, cluster.spec, self.leases.name)
        self.in_flight = in_flight.InFlight(consumer_spec, LEASE, self.republish, lambda: None)
        self.tokens, self.running, self.copies, self.ended = {}, [], [], set()

    def republish(self, copy, on_stored):
        self.copies.append((int(copy.envelope.id), on_stored))

    def store_copy(self):
        if self.copies:
            offset, on_stored = self.copies.pop(0)
            self.finish(offset)
            on_stored()

    def finish(self, offset):
        self.cluster.finished.add(offset)
        self.ended.add(offset)

    async def update(self):
        await self.assignment.update(self.tokens, lambda: True)

    def fetch(self, limit):
        for each in (each for each in self.assignment.owned if each.id == PARTITION):
            for offset in range(each.position, len(self.cluster.keys))[:limit]:
                envelope = Envelope(str(offset), "q", self.cluster.keys[offset], "t", None, 0, b"x")
                each.receive(offset, FetchedRecord(QUEUE, envelope, 1, 0, False, None, 0, 0))

    async def commit(self, result="confirmed"):
        assignment = self.assignment
        assignment.admit()
        claims = self.in_flight.claim(assignment.lanes, assignment.delays)
        changed = {
            each: each.revision for each in assignment.owned if each.revision > each.committed
        }
        if result != "refused":
            await self.cluster.commit(QUEUE, self.leases.encode_commits(changed))
        if result == "confirmed":
            for each, revision in changed.items():
                each.committed = revision
            self.in_flight.confirm(claims, assignment.delays)
        else:
            self.in_flight.withdraw(claims)

    def settle(self, delivery, kind):
        self.running.remove(delivery)
        if kind is Ack:
            self.finish(int(delivery.envelope.id))
        extra = {RetryLater: [1], Dead: ["error", "", 1]}.get(kind, [])
        self.in_flight.settle(kind(delivery, *extra))

    async def check_leases(self):
        await self.leases.report([p for p in self.assignment.partitions.values() if p.needs_report])
        await self.leases.check_other_holders(self.assignment.owned)

    async def renew(self):
        await self.leases.report(
            {claim.partition for claim in self.in_flight.claims_of(self.running)}
        )
        for claim in self.in_flight.claims_of(self.running):
            claim.expires = self.cluster.now + LEASE


class Simulation:
    """Takes random steps with three workers, and checks the guarantees after each."""

    def __init__(self, cluster, rng, crashes):
        self.cluster, self.rng, self.crashes = cluster, rng, crashes
        self.workers = [SimulatedWorker(cluster) for _ in range(3)]
        self.deliveries = 0

    def take(self, worker, limit):
        cluster = self.cluster
        for delivery in worker.in_flight.deliver(Credit(QUEUE, limit, 2**20, limit)):
            offset, key = int(delivery.envelope.id), delivery.envelope.key
            busy = {int(d.envelope.id) for each in self.workers for d in each.running}
            busy |= {at for each in self.workers for at, _ in each.copies}
            assert offset not in busy, "it runs twice at once"
            assert offset not in cluster.finished - cluster.may_repeat, "a needless repeat"
            assert self.crashes or delivery.crashes == 0
            if cluster.spec.ordered and key is not None:
                same = {at for at, other in enumerate(cluster.keys) if other == key}
                assert not same & busy, "two of a key run at once"
                assert {at for at in same if at < offset} <= cluster.finished, "it overtook"
            worker.running.append(delivery)
            self.deliveries += 1

    async def rebalance(self, new_owner):
        for worker in self.workers:
            worker.tokens = {}
            await worker.update()
        new_owner.tokens = {0: object()}

    async def pass_time(self):
        # A live worker does all of this within its lease.
        for worker in self.workers:
            worker.in_flight.deliver(None)
            while worker.copies:
                worker.store_copy()
            await worker.check_leases()
            await worker.renew()
        self.cluster.now += LEASE / 3

    async def step(self):
        pick, worker = self.rng.choice, self.rng.choice(self.workers)
        worker = pick([worker, *(each for each in self.workers if each.tokens)])
        match pick(["send", "fetch", "commit", "commit", "take", "settle", "leases", "rare"]):
            case "send":
                self.cluster.keys += [pick([None, "a", "b", "c"]) for _ in range(pick([1, 2]))]
            case "fetch":
                await worker.update()
                worker.fetch(pick([1, 3, 20]))
            case "commit":
                await worker.commit(pick(["confirmed"] * 4 + ["refused", "stored, unconfirmed"]))
            case "take":
                self.take(worker, pick([1, 4]))
            case "settle" if worker.running:
                worker.settle(
                    pick(worker.running), pick([Ack, Ack, Ack, RetryLater, Release, Dead])
                )
            case "leases":
                worker.store_copy()
                await worker.check_leases()
            case "rare":
                await self.disrupt(worker, pick(["rebalance", "time", "crash", None, None]))

    async def disrupt(self, worker, how):
        if how == "rebalance":
            await self.rebalance(self.rng.choice(self.workers))
        elif how == "time":
            await self.pass_time()
        elif how == "crash" and self.crashes:
            self.cluster.may_repeat |= worker.ended
            self.workers[self.workers.index(worker)] = new_owner = SimulatedWorker(self.cluster)
            await self.rebalance(new_owner)

    async def run(self):
        cluster = self.cluster
        await self.rebalance(self.workers[0])
        for _ in range(400):
            await self.step()
            stored = cluster.stored()
            unfinished = set(range(len(cluster.keys))) - cluster.finished
            assert stored.offset <= min(unfinished, default=len(cluster.keys)), "it jumped a gap"
            assert all(stored.status_of(offset) is not None for offset in unfinished)
        for _ in range(len(cluster.keys) * 2 + 20):
            if cluster.stored().offset == len(cluster.keys):
                return
            await self.pass_time()
            for worker in self.workers:
                await worker.update()
                worker.fetch(100)
                self.take(worker, 100)
                await worker.commit()
                self.take(worker, 100)
                for delivery in list(worker.running):
                    worker.settle(delivery, Ack)
        raise AssertionError(f"it is stuck at {cluster.stored()}")


@pytest.mark.parametrize("crashes", [False, True], ids=["rebalances", "crashes"])
@pytest.mark.parametrize("ordered", [False, True], ids=["plain", "ordered"])
def test_no_record_is_lost_overlapped_or_overtaken(ordered, crashes, monkeypatch):
    monkeypatch.setattr(partition, "MAX_PENDING", 8)
    names = count()
    monkeypatch.setattr(leases, "secrets", SimpleNamespace(token_hex=lambda _: f"h{next(names)}"))
    for seed in range(25):
        cluster = FakeCluster(ordered)
        clock = SimpleNamespace(time=lambda w=cluster: w.now, monotonic=lambda w=cluster: w.now)
        for module in (in_flight, leases):
            monkeypatch.setattr(module, "time", clock)
        print("seed", seed)
        simulation = Simulation(cluster, random.Random(seed), crashes)
        asyncio.run(simulation.run())
        assert cluster.finished == set(range(len(cluster.keys)))
        assert simulation.deliveries >= len(cluster.keys) > 0


def test_the_largest_checkpoint_fits_in_a_commit_and_keeps_its_holders():
    rng = random.Random(1)
    holders = [rng.randbytes(6).hex() for _ in range(16)]
    offsets = sorted(rng.sample(range(2**40), MAX_PENDING))
    pending = {
        at: RecordStatus(rng.choice(holders), at % 5, True, at % 999, 1e9 * (1 + rng.random()))
        for at in offsets
    }
    held = {name: HolderLease(2**40, 30.0, 1e9 + rng.random(), False) for name in holders}
    offset, text = checkpoint.encode(Checkpoint(0, 2**40, pending, held))
    assert len(text.encode()) <= MAX_METADATA_BYTES
    read = checkpoint.decode(offset, text, 0)
    assert (read.offset, read.frontier, read.leases) == (offsets[0], 2**40, held)
    assert [(at, m.holder) for at, m in read.pending.items()] == [
        (at, m.holder) for at, m in pending.items()
    ]


@pytest.mark.parametrize("text", ["", "theirs", "postroad:1:", "postroad:1:é", "postroad:x:y"])
def test_only_the_offset_of_another_clients_commit_counts(text):
    assert checkpoint.decode(7, text, 2) == Checkpoint(2, 7, idle_until=math.inf)


def test_only_the_offset_counts_after_a_reset_that_keeps_the_metadata():
    _, text = checkpoint.encode(Checkpoint(0, 90, {80: RecordStatus()}))
    assert checkpoint.decode(5, text, 0).status_of(6) == RecordStatus()


def test_a_newer_commit_is_refused():
    with pytest.raises(ConfigError, match=r"version 2.*Upgrade Postroad"):
        checkpoint.decode(7, "postroad:2:anything", 0)


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30)), max_size=8))
def test_ranges_behave_like_a_set(pairs):
    ranges, model = OffsetRanges(), set()
    for pair in pairs:
        ranges.add(*pair)
        model.update(range(*pair))
    assert {n for n in range(32) if n in ranges} == model
    assert ranges.pairs() == OffsetRanges(model).pairs()
    assert len(ranges.pairs()) == sum(n - 1 not in model for n in model)
    assert ranges.count_in(range(5, 20)) == len(model & set(range(5, 20)))
    assert ranges.first_outside(5) == min(set(range(5, 32)) - model)


@pytest.mark.parametrize("partitions", [1, 2, 4, 8, 50])
@pytest.mark.parametrize("delay", [0.1, 2, 9, 3_600, 400 * 86_400])
def test_only_the_first_delay_tier_is_ever_left_early(delay, partitions):
    tier, wait = choose_tier(delay, partitions)
    assert 0 <= tier < partitions
    assert wait <= min(delay, 86_400) or (tier, wait) == (0, 2)
