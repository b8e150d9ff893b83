"""Leases that outlast rebalances.

A worker keeps what it has claimed when the partition goes to another. It reports on those records
in a group of its own, and the new owner reads that until they end or the reports do.
"""

import asyncio
import secrets
import time
from collections.abc import Collection
from itertools import count

from postroad.backends.kafka import ledger as ledgers
from postroad.backends.kafka.cluster import Cluster
from postroad.backends.kafka.groups import Commit
from postroad.backends.kafka.layout import Slot
from postroad.backends.kafka.ledger import Lease
from postroad.backends.kafka.partition import Partition
from postroad.backends.kafka.survey import read_heartbeats
from postroad.ports.broker import ConsumerSpec

_SHORTEST_LEASE = 2.0
"""A claim must be young when it is delivered, which a shorter lease could make impossible."""


class Holder:
    """One worker, as the other workers of one queue know it."""

    def __init__(self, cluster: Cluster, source: ConsumerSpec) -> None:
        self._cluster = cluster
        self._queue = source.spec.name
        self._ack_first = source.ack_first
        self.name = secrets.token_hex(6)
        self.lease = max(source.lease, _SHORTEST_LEASE)
        self._serials = count()
        self._reporting = asyncio.Lock()
        self._heard: dict[tuple[Slot, str], tuple[int, float]] = {}
        """The serial that each other holder had reached, and since when."""

    def write_up(self, partitions: Collection[Partition]) -> dict[Slot, Commit]:
        lease = Lease(next(self._serials), self.lease, time.time() + self.lease, self._ack_first)
        return {each.slot: ledgers.encode(each.snapshot(lease)) for each in partitions}

    async def report(self, partitions: Collection[Partition]) -> None:
        async with self._reporting:  # Or an older report could overwrite a newer one.
            revisions = {each: each.revision for each in partitions}
            group = self._cluster.layout.reports(self._queue, self.name)
            await self._cluster.groups.commit(group, self.write_up(partitions))
            for each, revision in revisions.items():
                each.reported = revision

    async def watch_others(self, partitions: Collection[Partition]) -> None:
        """Learn what has become of the records that others hold in our partitions."""
        shared = {each: each.ledger for each in partitions if each.ledger.holders() - {self.name}}
        asked_at, clock = time.monotonic(), time.time()
        found = {each.slot: ledger for each, ledger in shared.items()}
        reports = await read_heartbeats(self._cluster, self._queue, found)
        heard, self._heard = self._heard, {}
        for partition, ledger in shared.items():
            for holder in ledger.holders() - {self.name}:
                held, slot = ledger.held_by(holder), partition.slot
                if report := reports.get(holder, {}).get(slot):
                    ledger.hear(holder, report)
                lease = ledger.leases[holder]
                serial, since = heard.get((slot, holder), (-1, 0))
                since = since if serial == lease.serial else time.monotonic()
                self._heard[slot, holder] = lease.serial, since
                if has_lapsed(lease, silent_for=asked_at - since, clock=clock):
                    ledger.write_off(holder)
                partition.revision += held != ledger.held_by(holder)


def has_lapsed(lease: Lease, silent_for: float, clock: float) -> bool:
    """A live holder renews after a third of its lease, so a wrong clock alone condemns none."""
    return silent_for >= (lease.seconds / 2 if clock > lease.ends else lease.seconds)
