"""Reading how far a queue has got, from what its workers have committed."""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

from postroad.backends.kafka import ledger as ledgers
from postroad.backends.kafka.catalog import QueueState
from postroad.backends.kafka.cluster import Cluster
from postroad.backends.kafka.layout import Slot
from postroad.backends.kafka.ledger import Ledger
from postroad.core.specs import QueueSpec


class Standing(NamedTuple):
    ledger: Ledger
    end: int
    expired: int
    """Unfinished records that retention has dropped."""

    @property
    def unread(self) -> int:
        return max(self.end - self.ledger.frontier, 0)

    @property
    def unfinished(self) -> int:
        return len(self.ledger.marks) + self.unread

    def has_work(self, by: float) -> bool:
        ledger = self.ledger
        if ledger.marks and (ledger.idle_until <= by or ledger.holders()):
            return True
        return self.unread > 0 and not (ledger.marks and ledger.is_full)


async def survey(
    cluster: Cluster, queue: QueueSpec, state: QueueState, slots: Collection[Slot]
) -> dict[Slot, Standing]:
    # The ledgers first: a record that they show as moved on is then within its new topic's end.
    commits = await cluster.groups.committed(cluster.layout.group(queue.name), slots)
    found = {slot: ledgers.decode(*commit, state.epoch) for slot, commit in commits.items()}
    found = {slot: ledger for slot, ledger in found.items() if ledger.epoch >= state.epoch}
    for holder, reports in (await read_heartbeats(cluster, queue.name, found)).items():
        for slot, report in reports.items():
            found[slot].hear(holder, report)
    beginnings, ends = await cluster.beginnings(slots), await cluster.ends(slots)
    lead = cluster.layout.topics(queue).lead
    starts = {Slot(lead, number): start for number, start in enumerate(state.starts)}
    standings = {}
    for slot in slots:
        end = ends[slot]
        ledger = found.get(slot) or _blank(state, starts.get(slot, 0))
        if ledger.frontier > end:
            # The partition has shrunk, and nothing tells from where on its offsets name other
            # records. Reading it all again may repeat messages, but loses none.
            ledger = _blank(state, beginnings[slot])
        if state.floor(slot) <= end:
            ledger.skip_to(state.floor(slot))
        unfinished = len(ledger.marks) - ledger.frontier
        ledger.skip_to(beginnings[slot])
        expired = unfinished - (len(ledger.marks) - ledger.frontier)
        standings[slot] = Standing(ledger, end, expired if slot in found else 0)
    return standings


async def read_heartbeats(
    cluster: Cluster, queue: str, found: Mapping[Slot, Ledger]
) -> dict[str, dict[Slot, Ledger]]:
    """What the holders of records in these ledgers have last said, by holder."""
    held: dict[str, list[Slot]] = {}
    for slot, ledger in found.items():
        for holder in ledger.holders():
            held.setdefault(holder, []).append(slot)
    reports = {}
    for holder, slots in held.items():
        commits = await cluster.groups.committed(cluster.layout.reports(queue, holder), slots)
        reports[holder] = {slot: ledgers.decode(*commit, 0) for slot, commit in commits.items()}
    return reports


def _blank(state: QueueState, offset: int) -> Ledger:
    return Ledger(state.epoch, offset, idle_until=math.inf)
