"""Leases on records, which stay valid through a rebalance.

A worker that has claimed a record is its holder. It keeps the record even when the partition moves
to another worker, but can then not commit to the queue's group. So each holder writes lease
reports, which are checkpoints committed to a group of its own. The partition's owner reads these
reports until the records are finished, or until the reports stop and the lease expires.
"""

import asyncio
import secrets
import time
from collections.abc import Collection
from itertools import count

from postroad.backends.kafka import checkpoint as checkpoints
from postroad.backends.kafka.checkpoint import HolderLease
from postroad.backends.kafka.cluster import Cluster
from postroad.backends.kafka.group_offsets import Commit
from postroad.backends.kafka.layout import PartitionId
from postroad.backends.kafka.partition import PartitionState
from postroad.backends.kafka.progress import read_lease_reports
from postroad.ports.broker import ConsumerSpec

_MIN_LEASE = 2.0
"""A claim is delivered only if most of its lease is left after the commit, which takes time."""


class LeaseReporter:
    """Writes this worker's lease reports for one queue, and reads those of the other workers."""

    def __init__(self, cluster: Cluster, consumer_spec: ConsumerSpec) -> None:
        self._cluster = cluster
        self._queue = consumer_spec.spec.name
        self._ack_first = consumer_spec.ack_first
        self.name = secrets.token_hex(6)
        """This worker's name as a holder."""
        self.lease = max(consumer_spec.lease, _MIN_LEASE)
        self._serials = count()
        self._reporting = asyncio.Lock()
        self._last_seen: dict[tuple[PartitionId, str], tuple[int, float]] = {}
        """The last serial seen from each other holder in each partition, and when it appeared."""

    def encode_commits(self, partitions: Collection[PartitionState]) -> dict[PartitionId, Commit]:
        """Encode the partitions' checkpoints for a commit, with a renewed lease."""
        lease = HolderLease(
            next(self._serials), self.lease, time.time() + self.lease, self._ack_first
        )
        return {each.id: checkpoints.encode(each.snapshot(lease)) for each in partitions}

    async def report(self, partitions: Collection[PartitionState]) -> None:
        """Commit the partitions' checkpoints to this worker's own group."""
        # Without the lock, an older report could overwrite a newer one.
        async with self._reporting:
            revisions = {each: each.revision for each in partitions}
            group = self._cluster.layout.reports(self._queue, self.name)
            await self._cluster.groups.commit(group, self.encode_commits(partitions))
            for each, revision in revisions.items():
                each.reported = revision

    async def check_other_holders(self, partitions: Collection[PartitionState]) -> None:
        """Apply the reports of other holders in these partitions, and expire silent holders."""
        shared = {
            each: each.checkpoint for each in partitions if each.checkpoint.holders() - {self.name}
        }
        asked_at, clock = time.monotonic(), time.time()
        found = {each.id: checkpoint for each, checkpoint in shared.items()}
        reports = await read_lease_reports(self._cluster, self._queue, found)
        last_seen, self._last_seen = self._last_seen, {}
        for partition, checkpoint in shared.items():
            for holder in checkpoint.holders() - {self.name}:
                held, partition_id = checkpoint.held_by(holder), partition.id
                if report := reports.get(holder, {}).get(partition_id):
                    checkpoint.apply_report(holder, report)
                lease = checkpoint.leases[holder]
                serial, since = last_seen.get((partition_id, holder), (-1, 0))
                since = since if serial == lease.serial else time.monotonic()
                self._last_seen[partition_id, holder] = lease.serial, since
                if has_expired(lease, silent_for=asked_at - since, clock=clock):
                    checkpoint.expire_holder(holder)
                partition.revision += held != checkpoint.held_by(holder)


def has_expired(lease: HolderLease, silent_for: float, clock: float) -> bool:
    """Whether a holder has been silent for so long that its records may be taken over.

    If the lease has ended by our clock, half a lease of silence is enough. A live holder renews
    after a third of its lease, so a wrong clock alone never expires it.
    """
    return silent_for >= (lease.seconds / 2 if clock > lease.ends else lease.seconds)
