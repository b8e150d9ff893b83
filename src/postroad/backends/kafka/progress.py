"""Reading a queue's progress from its workers' commits and lease reports."""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

from postroad.backends.kafka import checkpoint as checkpoints
from postroad.backends.kafka.catalog import KafkaCatalog, QueueState
from postroad.backends.kafka.checkpoint import Checkpoint
from postroad.backends.kafka.cluster import Cluster
from postroad.backends.kafka.layout import PartitionId
from postroad.core.specs import QueueSpec


class PartitionProgress(NamedTuple):
    """How far a queue has got in one partition."""

    checkpoint: Checkpoint
    end: int
    expired: int
    """The number of unfinished records that retention has deleted."""

    @property
    def unread(self) -> int:
        return max(self.end - self.checkpoint.frontier, 0)

    @property
    def unfinished(self) -> int:
        return len(self.checkpoint.pending) + self.unread

    def has_work(self, by: float) -> bool:
        """Whether a record is running, or can run by that time."""
        checkpoint = self.checkpoint
        if checkpoint.pending and (checkpoint.idle_until <= by or checkpoint.holders()):
            return True
        return self.unread > 0 and not (checkpoint.pending and checkpoint.is_full)


async def read_progress(
    cluster: Cluster,
    catalog: KafkaCatalog,
    queue: QueueSpec,
    partitions: Collection[PartitionId] | None = None,
) -> dict[PartitionId, PartitionProgress]:
    """Combine commits, lease reports, purges and retention into each partition's progress.

    By default, this reads all the partitions that the queue consumes.
    """
    topics, group = cluster.layout.topics(queue), cluster.layout.group(queue.name)
    state = catalog.state(queue.name)
    if partitions is None:
        partitions = await cluster.partitions(*topics.consumed)
    # Checkpoints are read before the ends of the partitions. If a checkpoint shows that a record
    # has moved to another topic, the end of that topic then includes the copy.
    commits = await cluster.groups.committed(group, partitions)
    commits |= await catalog.backup.load(group, [at for at in partitions if at not in commits])
    found = {at: checkpoints.decode(*commit, state.epoch) for at, commit in commits.items()}
    found = {at: checkpoint for at, checkpoint in found.items() if checkpoint.epoch >= state.epoch}
    for holder, reports in (await read_lease_reports(cluster, queue.name, found)).items():
        for partition, report in reports.items():
            found[partition].apply_report(holder, report)
    beginnings, ends = await cluster.beginnings(partitions), await cluster.ends(partitions)
    starts = {PartitionId(topics.lead, number): start for number, start in enumerate(state.starts)}
    progress = {}
    for partition in partitions:
        end = ends[partition]
        checkpoint = found.get(partition) or _empty_checkpoint(state, starts.get(partition, 0))
        if checkpoint.frontier > end:
            # The partition has shrunk, so some of its offsets will be reused, and we cannot know
            # which. Reading it all again may repeat messages, but loses none.
            checkpoint = _empty_checkpoint(state, beginnings[partition])
        if state.floor(partition) <= end:
            checkpoint.skip_to(state.floor(partition))
        unfinished = len(checkpoint.pending) - checkpoint.frontier
        checkpoint.skip_to(beginnings[partition])
        expired = unfinished - (len(checkpoint.pending) - checkpoint.frontier)
        progress[partition] = PartitionProgress(checkpoint, end, expired)
    return progress


async def read_lease_reports(
    cluster: Cluster, queue: str, found: Mapping[PartitionId, Checkpoint]
) -> dict[str, dict[PartitionId, Checkpoint]]:
    """Read the latest lease reports of the holders in these checkpoints, by holder."""
    held: dict[str, list[PartitionId]] = {}
    for partition, checkpoint in found.items():
        for holder in checkpoint.holders():
            held.setdefault(holder, []).append(partition)
    reports = {}
    for holder, partitions in held.items():
        commits = await cluster.groups.committed(cluster.layout.reports(queue, holder), partitions)
        reports[holder] = {at: checkpoints.decode(*commit, 0) for at, commit in commits.items()}
    return reports


def _empty_checkpoint(state: QueueState, offset: int) -> Checkpoint:
    return Checkpoint(state.epoch, offset, idle_until=math.inf)
