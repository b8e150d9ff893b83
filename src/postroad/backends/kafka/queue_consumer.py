"""Consuming one queue: group membership, fetching, committing and leases."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from postroad.backends.kafka.assignment import Assignment
from postroad.backends.kafka.backup import CommitCopy
from postroad.backends.kafka.catalog import KafkaCatalog
from postroad.backends.kafka.cluster import Cluster
from postroad.backends.kafka.in_flight import InFlight, Republish
from postroad.backends.kafka.leases import LeaseReporter
from postroad.backends.kafka.member import GroupMember, OwnershipTokens
from postroad.backends.kafka.partition import PartitionState
from postroad.core.envelope import Delivery
from postroad.core.errors import ConfigError, QueueMissing
from postroad.ports.broker import ConsumerListener, ConsumerSpec, Credit
from postroad.runtime.loops import SupervisedLoop

_LEASE_CHECK_INTERVAL = 0.1
"""How often the lease reports of other workers are read, while they hold records of ours."""
_RECOMMIT_INTERVAL = 3_600.0
"""Commits are repeated, because Kafka expires them in topics that a group does not subscribe to."""
_COMMIT_RETRY_DELAY = 0.02
_JOIN_TIME = 5.0
"""If a member has no partitions after this long, the other members probably have them all."""


class KafkaQueueConsumer:
    """Consumes one queue for one worker, with three background loops.

    The group loop polls the consumer group, claims records and commits. The fetch loop reads
    records. The lease loop writes and reads lease reports. They are separate because each can be
    kept waiting by the cluster, and none may hold up the others.
    """

    def __init__(
        self,
        cluster: Cluster,
        catalog: KafkaCatalog,
        republish: Republish,
        consumer_spec: ConsumerSpec,
        listener: ConsumerListener,
    ) -> None:
        self.spec = consumer_spec.spec
        self._cluster = cluster
        self._backup = catalog.backup
        self._group = cluster.layout.group(self.spec.name)
        self._listener = listener
        self._leases = LeaseReporter(cluster, consumer_spec)
        self._assignment = Assignment(cluster, catalog, consumer_spec.spec, self._leases.name)
        self.in_flight = InFlight(consumer_spec, self._leases.lease, republish, self._wake)
        self._session = cluster.settings.session(consumer_spec.lease)
        self._poll_interval = min(self._session / 20, 0.25)
        self._member: GroupMember | None = None
        self._leaving_member: GroupMember | None = None
        self._tokens: OwnershipTokens = {}
        self._joined_at = time.monotonic()
        """When the latest member began to join, or until then, when this consumer was created."""
        self._polled_at = self._recommitted_at = 0.0
        self._is_claiming = False
        self._stopped = False
        self._owned_at_stop: list[PartitionState] = []
        self.is_missing = False
        self._loops = [
            SupervisedLoop(f"Consuming {self.spec.name}", partial(self._run_step, step))
            for step in (self._run_group, self._fetch, self._check_leases)
        ]
        self._group_loop, self._fetch_loop, self._lease_loop = self._loops
        self._wake()

    @property
    def config_error(self) -> ConfigError | None:
        """The configuration error that stops this queue until the user corrects it, if any."""
        errors = (loop.backoff.error for loop in self._loops)
        return next((error for error in errors if isinstance(error, ConfigError)), None)

    @property
    def awaits_partitions(self) -> bool:
        """Whether this worker has no partitions, but is so new that it may still get some."""
        return not self._assignment.owned and time.monotonic() - self._joined_at < _JOIN_TIME

    def take(self, credit: Credit | None) -> list[Delivery]:
        """Return the deliveries that are ready, and have more claimed if there were none."""
        before = self.in_flight.credit
        deliveries = self.in_flight.deliver(None if self._stopped else credit)
        if self.in_flight.credit not in (None, before):
            self._wake()
        return deliveries

    def has_more(self) -> bool:
        """Whether a delivery may come soon: a claim is under way, records wait in this process, or
        a member that has just joined has not read its partitions yet."""
        if self._stopped:
            return False
        assignment = self._assignment
        owned = [each for each in assignment.owned if each.lanes is assignment.lanes]
        is_new = self._member is None or time.monotonic() - self._joined_at < _JOIN_TIME
        return (
            self._is_claiming
            or (is_new and not (owned and all(each.has_been_read for each in owned)))
            or any(each.has_buffered for each in owned)
            or assignment.has_runnable_records()
        )

    async def extend(self, deliveries: Sequence[Delivery]) -> None:
        """Renew the leases of those deliveries that belong to this queue."""
        asked_at = time.monotonic()
        if claims := [c for c in self.in_flight.claims_of(deliveries) if c.expires > asked_at]:
            await self._leases.report({claim.partition for claim in claims})
            for claim in claims:
                # A claim that expired during the report stays expired, because another worker may
                # have taken it.
                if claim.expires > time.monotonic():
                    claim.expires = asked_at + self._leases.lease
        self._report_losses()

    def reopen(self) -> None:
        """Reopen the partitions, after a purge has moved their start or partitions were added."""
        self._assignment.close()
        # A new dict makes an update that is under way see that its lookups are out of date.
        self._tokens = dict(self._tokens)
        self._wake()

    @property
    def is_saved(self) -> bool:
        """Whether every change to our claims has been stored in a commit or a lease report."""
        return not any(
            each.needs_report or (each.reading is not None and each.revision > each.committed)
            for each in self._assignment.partitions.values()
        )

    def stop_claiming(self) -> None:
        self._stopped = True
        self._owned_at_stop = self._assignment.owned
        self.take(None)

    def leave(self) -> None:
        """Give up all partitions and start leaving the group. Our claims stay valid."""
        self._assignment.close()
        self._tokens = {}
        if self._member is not None:
            self._leaving_member, self._member = self._member, None
            self._leaving_member.leave()
        self._wake()

    def close(self) -> None:
        self.leave()
        self._assignment.stop_fetching()
        for loop in self._loops:
            loop.cancel()

    async def wait_until_left(self) -> None:
        if self._leaving_member is not None:
            await self._leaving_member.wait_until_left()

    async def check_topics(self) -> None:
        """Look for deleted topics and added partitions. The group reports those late or never."""
        counts = {
            topic: len(await self._cluster.replicas(topic, fresh=True))
            for topic in self._assignment.topics.consumed
        }
        if not all(counts.values()):
            self._report_missing()
        elif self._assignment.has_grown(counts):
            self.reopen()

    async def back_up(self) -> bool:
        """Copy the checkpoints that have changed to the backup, and say if there were any."""
        changed = {
            each: each.revision
            for each in self._assignment.owned or self._owned_at_stop
            if each.checkpoint.frontier and each.revision > each.backed_up
        }
        commits = self._leases.encode_commits(changed)
        copies = {p.id: CommitCopy(p.topic_id, commits[p.id]) for p in changed if p.topic_id}
        await self._backup.save(self._group, copies)
        for partition, revision in changed.items():
            partition.backed_up = revision
        return bool(changed)

    def _report_missing(self) -> None:
        self.is_missing = True
        # Unlike the old member, a new one finds the topic as soon as it exists again.
        self.leave()
        self._listener.wake()

    def _wake(self) -> None:
        """Have changes stored: by a commit, or by a lease report if we are not in the group."""
        self._group_loop.wake()
        if self._member is None:
            self._lease_loop.wake()

    async def _run_step(self, step: Callable[[], Awaitable[float | None]]) -> float | None:
        """Run one step of a loop, and wake the worker if it fails, so that it can see the error."""
        try:
            return await step()
        except QueueMissing:
            self._report_missing()
            await asyncio.sleep(self._poll_interval)
            return 0
        except Exception:
            self._listener.wake()
            raise

    async def _run_group(self) -> float:
        """Join the group once the worker wants messages, and from then on act as its member."""
        if self._member is None and self.in_flight.credit is not None:
            settings, lead = self._cluster.settings, self._assignment.topics.lead
            self._member = GroupMember(settings, self._group, lead, self._leases.lease)
            self._joined_at = time.monotonic()
        if self._member is not None:
            await self._poll_and_commit(self._member)
        return self._time_to_next_step()

    async def _poll_and_commit(self, member: GroupMember) -> None:
        if member.is_broken or self._should_leave():
            self.leave()
            return
        if time.monotonic() - self._polled_at >= self._poll_interval:
            await self._poll(member)
        tokens = self._tokens
        await self._assignment.update(tokens, is_current=lambda: tokens is self._tokens)
        if self._assignment.owned:
            self._fetch_loop.wake()
            await self._commit(member)

    def _time_to_next_step(self) -> float:
        """The seconds until the next poll, or until a waiting record is due if that is sooner."""
        due = self._assignment.delays.next_due
        if self.in_flight.credit is not None:
            due = min(due, self._assignment.lanes.next_due)
        return max(0.001, min(self._poll_interval, due - time.time()))

    def _should_leave(self) -> bool:
        """Whether this worker is paused or full, and keeps waiting messages from the others."""
        lacks_credit = time.monotonic() - self.in_flight.no_credit_since > self._session
        return (
            lacks_credit
            and self._assignment.may_have_peers
            and self._assignment.has_runnable_records()
        )

    async def _poll(self, member: GroupMember) -> None:
        # A poll that fails may still have given up partitions. `_polled_at` then stays as it is, so
        # that another poll comes before any commit.
        tokens = await member.poll()
        self._polled_at = time.monotonic()
        if member is self._member:
            self._tokens = tokens

    async def _commit(self, member: GroupMember) -> None:
        """Claim what can run, commit the changed checkpoints, and then confirm the claims."""
        assignment, now = self._assignment, time.monotonic()
        assignment.admit()
        if now - self._recommitted_at > _RECOMMIT_INTERVAL:
            self._recommitted_at = now
            for partition in assignment.owned:
                partition.revision += 1
        claims = [] if self._stopped else self.in_flight.claim(assignment.lanes, assignment.delays)
        changed = {
            each: each.revision for each in assignment.owned if each.revision > each.committed
        }
        if not changed:
            return
        is_stored, self._is_claiming = False, bool(claims)
        try:
            is_stored = await member.commit(self._leases.encode_commits(changed))
        finally:
            self._is_claiming = False
            if not is_stored or self._stopped:
                self.in_flight.withdraw(claims)
                claims, self._polled_at = [], 0
        if not is_stored:
            await asyncio.sleep(_COMMIT_RETRY_DELAY)
            return
        for partition, revision in changed.items():
            partition.committed = revision
        if claims:
            self.in_flight.confirm(claims, assignment.delays)
            self._listener.wake()
            self._group_loop.wake()

    async def _fetch(self) -> None:
        # One more fetch runs after the last partition is lost, to unassign it in the fetcher.
        if self._assignment.owned:
            self._fetch_loop.wake()
        if await self._assignment.fetch():
            self._group_loop.wake()

    async def _check_leases(self) -> float:
        self._report_losses()
        partitions = self._assignment.partitions.values()
        if unreported := [each for each in partitions if each.needs_report]:
            await self._leases.report(unreported)
        owned = self._assignment.owned
        await self._leases.check_other_holders(owned)
        if any(each.revision > each.committed for each in owned):
            self._group_loop.wake()
        return _LEASE_CHECK_INTERVAL

    def _report_losses(self) -> None:
        if lost := self.in_flight.newly_lost():
            self._listener.lost(lost)
