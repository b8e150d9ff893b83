"""Consuming one queue: staying in its group, fetching, committing, and minding leases."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from postroad.backends.kafka.catalog import StoredCatalog
from postroad.backends.kafka.cluster import Cluster
from postroad.backends.kafka.desk import Desk
from postroad.backends.kafka.forwarder import Forwarder
from postroad.backends.kafka.holder import Holder
from postroad.backends.kafka.holdings import Holdings
from postroad.backends.kafka.member import Member, Tenures
from postroad.core.envelope import Delivery
from postroad.core.errors import ConfigError, QueueMissing
from postroad.ports.broker import ConsumerListener, ConsumerSpec, Credit
from postroad.runtime.backoff import Backoff

_LOOK_EVERY = 0.1
"""At the reports of other holders, while there are any."""
_RECOMMIT_EVERY = 3_600.0
"""Kafka forgets old commits of the topics that a group does not subscribe to."""
_AFTER_REFUSAL = 0.02


class Reader:
    """Three loops, since each can be kept waiting and none may hold up the others."""

    def __init__(
        self,
        cluster: Cluster,
        catalog: StoredCatalog,
        forwarder: Forwarder,
        source: ConsumerSpec,
        listener: ConsumerListener,
    ) -> None:
        self.spec = source.spec
        self._cluster = cluster
        self._listener = listener
        self._holder = Holder(cluster, source)
        self._holdings = Holdings(cluster, catalog, source.spec, self._holder.name)
        self.desk = Desk(source, self._holder.lease, forwarder.forward, self._stir)
        self._session = cluster.settings.session(source.lease)
        self._tick = min(self._session / 20, 0.25)
        self._member: Member | None = None
        self._leaver: Member | None = None
        self._tenures: Tenures = {}
        self._polled_at = self._recommitted_at = 0.0
        self._stirred, self._fetchable = asyncio.Event(), asyncio.Event()
        self._reportable = asyncio.Event()
        self._stopped = False
        self.is_missing = False
        steps = self._govern, self._fetch, self._mind_leases
        self._backoffs = {step: Backoff(f"Consuming {self.spec.name}") for step in steps}
        self._tasks = [asyncio.create_task(self._repeat(*each)) for each in self._backoffs.items()]

    @property
    def refusal(self) -> ConfigError | None:
        """What stops it until the user changes something."""
        errors = (backoff.error for backoff in self._backoffs.values())
        return next((error for error in errors if isinstance(error, ConfigError)), None)

    def take(self, demand: Credit | None) -> list[Delivery]:
        before = self.desk.demand
        deliveries = self.desk.hand_over(None if self._stopped else demand)
        if self.desk.demand not in (None, before):
            self._stir()
        return deliveries

    async def extend(self, deliveries: Sequence[Delivery]) -> None:
        asked_at = time.monotonic()
        if claims := [c for c in self.desk.claims_of(deliveries) if c.expires > asked_at]:
            await self._holder.report({claim.partition for claim in claims})
            for claim in claims:
                if claim.expires > time.monotonic():  # Or another may have taken it meanwhile.
                    claim.expires = asked_at + self._holder.lease
        self._announce_losses()

    def reopen(self) -> None:
        """After a purge or a removal, which change where the partitions begin."""
        self._holdings.close()
        self._tenures = dict(self._tenures)
        self._stir()

    @property
    def is_saved(self) -> bool:
        """Whether the cluster knows all that has become of our claims."""
        return not any(
            each.owes_report or (each.reading is not None and each.revision > each.committed)
            for each in self._holdings.partitions.values()
        )

    def stop_claiming(self) -> None:
        self._stopped = True
        self.take(None)

    def leave(self) -> None:
        self._holdings.close()
        self._tenures = {}
        if self._member is not None:
            self._leaver, self._member = self._member, None
            self._leaver.leave()
        self._stir()

    def close(self) -> None:
        self.leave()
        self._holdings.stop_fetching()
        for task in self._tasks:
            task.cancel()

    async def left(self) -> None:
        if self._leaver is not None:
            await self._leaver.left()

    async def check_topics(self) -> None:
        """The client can take minutes to say that one was deleted."""
        for topic in self._holdings.topics.consumed:
            if not await self._cluster.replicas(topic, fresh=True):
                self._go_missing()

    def _go_missing(self) -> None:
        self.is_missing = True
        self.leave()  # A new member finds the topic at once when it is back.
        self._listener.wake()

    def _stir(self) -> None:
        self._stirred.set()
        if self._member is None:
            self._reportable.set()

    async def _repeat(self, step: Callable[[], Awaitable[None]], backoff: Backoff) -> None:
        while True:
            try:
                await step()
            except QueueMissing:
                self._go_missing()
                await asyncio.sleep(self._tick)
            except Exception as error:
                self._listener.wake()
                await backoff.wait(error)
            else:
                backoff.reset()

    async def _govern(self) -> None:
        await _wait(self._stirred, self._time_to_spare())
        if self._member is None and self.desk.demand is not None:
            group, lead = self._cluster.layout.group(self.spec.name), self._holdings.topics.lead
            self._member = Member(self._cluster.settings, group, lead, self._holder.lease)
        if (member := self._member) is None:
            return
        if member.is_broken or self._should_make_way():
            self.leave()
            return
        if time.monotonic() - self._polled_at >= self._tick:
            await self._poll(member)
        tenures = self._tenures
        await self._holdings.follow(tenures, is_current=lambda: tenures is self._tenures)
        if self._holdings.owned:
            self._fetchable.set()
            await self._commit(member)

    def _time_to_spare(self) -> float:
        due = self._holdings.delays.next_due
        if self.desk.demand is not None:
            due = min(due, self._holdings.lanes.next_due)
        return max(0.001, min(self._tick, due - time.time()))

    def _should_make_way(self) -> bool:
        """A worker that is paused or full must not keep waiting messages from the others."""
        is_undemanded = time.monotonic() - self.desk.undemanded_since > self._session
        return is_undemanded and self._holdings.may_have_rivals and self._holdings.is_hoarding()

    async def _poll(self, member: Member) -> None:
        # After a failure it is asked again before any commit, as it may have let some go.
        tenures = await member.poll()
        self._polled_at = time.monotonic()
        if member is self._member:
            self._tenures = tenures

    async def _commit(self, member: Member) -> None:
        holdings, now = self._holdings, time.monotonic()
        holdings.admit()
        if now - self._recommitted_at > _RECOMMIT_EVERY:
            self._recommitted_at = now
            for partition in holdings.owned:
                partition.revision += 1
        claims = [] if self._stopped else self.desk.claim(holdings.lanes, holdings.delays)
        changed = {each: each.revision for each in holdings.owned if each.revision > each.committed}
        if not changed:
            return
        is_stored = False
        try:
            is_stored = await member.commit(self._holder.write_up(changed))
        finally:
            if not is_stored or self._stopped:
                self.desk.withdraw(claims)
                claims, self._polled_at = [], 0
        if not is_stored:
            await asyncio.sleep(_AFTER_REFUSAL)
            return
        for partition, revision in changed.items():
            partition.committed = revision
        if claims:
            self.desk.clear(claims, holdings.delays)
            self._listener.wake()
            self._stirred.set()

    async def _fetch(self) -> None:
        await self._fetchable.wait()
        if not self._holdings.owned:  # This last fetch lets go of the partitions that we had.
            self._fetchable.clear()
        if await self._holdings.fetch():
            self._stirred.set()

    async def _mind_leases(self) -> None:
        await _wait(self._reportable, _LOOK_EVERY)
        self._announce_losses()
        if owing := [each for each in self._holdings.partitions.values() if each.owes_report]:
            await self._holder.report(owing)
        owned = self._holdings.owned
        await self._holder.watch_others(owned)
        if any(each.revision > each.committed for each in owned):
            self._stirred.set()

    def _announce_losses(self) -> None:
        if lost := self.desk.newly_lost():
            self._listener.lost(lost)


async def _wait(event: asyncio.Event, at_most: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(at_most):
            await event.wait()
    event.clear()
