"""Claiming, renewing and settling messages in Redis streams."""

import math
import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Any

from postroad.backends.redis.connection import DEFAULT_TIMEOUT, RedisConnection
from postroad.backends.redis.entries import read_counters, to_envelope
from postroad.backends.redis.notify import RedisNotifyListener
from postroad.backends.redis.scripts import ScriptCall, milliseconds
from postroad.backends.redis.server import RedisServer
from postroad.backends.redis.settling import RedisReceipt, to_calls
from postroad.backends.shared.timers import WakeTimer
from postroad.core.envelope import Delivery
from postroad.core.errors import QueueMissing
from postroad.core.outcomes import Outcome
from postroad.ports.broker import Consumer, ConsumerListener, ConsumerSpec, Credit

_POLL_INTERVAL = 1.0
_MIN_TIMEOUT = 0.5
_RECLAIM_GRACE = 3.0
"""How long after a restart expired leases are left alone, so that their holders can reconnect."""

_QueueTimes = list[int | None] | None
"""Milliseconds until a message is ready and until a lease ends, and how many tenants have filed
messages. None if the queue is gone."""


class _ClaimSchedule:
    """When the next claim on one queue is worth making, and the names for its claims."""

    def __init__(self, source: ConsumerSpec) -> None:
        self.source = source
        self.name = source.spec.name
        self.claim_at = 0.0
        """When a lease ends, or a message that is not filed under a tenant is ready."""
        self.has_unfiled = False
        self.has_filed = False
        self._token = secrets.token_hex(8)
        self._claims = 0

    def is_due(self, credit: Credit, now: float) -> bool:
        # Filed messages set no timer, because their tenants may all be skipped. The worker asks
        # again by itself after each delivery, and when it stops skipping a tenant.
        return self.claim_at <= now or (self.has_filed and credit.count > 0)

    def new_claim_names(self) -> list[str]:
        """Name a claim on each stream that this queue is read from.

        The streams take turns to be read first, so that neither starves the other.
        """
        self._claims += 1
        streams = ["filed"] if self.source.tenant_of else ["front", "back", "filed"]
        if not self._claims % 2:
            streams.reverse()
        return [f"{stream}:{self._token}.{self._claims}" for stream in streams]


class RedisConsumer(Consumer):
    """Settles and claims for all its queues in one round trip.

    A claim is the batch of messages that one read takes from one stream, under one lease. A queue
    is only read when a notification, a poll or an earlier reply suggests that it has work.
    """

    def __init__(
        self, server: RedisServer, sources: Sequence[ConsumerSpec], listener: ConsumerListener
    ) -> None:
        self._server = server
        self._schedules = {source.spec.name: _ClaimSchedule(source) for source in sources}
        self._with_tenants = [each for each in self._schedules.values() if each.source.tenant_of]
        self._listener = listener
        # Renewal starts with two thirds of a lease left. That allows one timeout and one retry.
        timeout = min(DEFAULT_TIMEOUT, *(source.lease / 3 for source in sources))
        self._connection = RedisConnection(server, max(timeout, _MIN_TIMEOUT))
        self._notifications = RedisNotifyListener(server, self._schedules, self._on_notify)
        self._poll_at = 0.0
        self._pending_releases: list[ScriptCall] = []
        """Calls that give back claims whose reply was lost."""
        self._timer = WakeTimer(listener.wake)

    async def settle_and_fetch(
        self, outcomes: Sequence[Outcome], credits: Sequence[Credit]
    ) -> list[Delivery]:
        self._notifications.start()
        # Settling can release the next message of a key, so claim from those queues at once.
        for queue in {outcome.delivery.queue for outcome in outcomes}:
            self._schedules[queue].claim_at = 0
        if time.monotonic() >= self._poll_at:
            await self._poll()
        filing = [await self._next_filing(s) for s in self._with_tenants if s.has_unfiled]
        # Messages are filed even while the worker has no room for any.
        has_credit = {credit.queue for credit in credits}
        idle = [Credit(s.name, 0, 0, 0) for s in self._with_tenants if s.name not in has_credit]
        credits, now = [*credits, *idle], time.monotonic()
        due = [credit for credit in credits if self._schedules[credit.queue].is_due(credit, now)]
        deliveries = await self._settle_and_claim([*to_calls(outcomes), *filing], due)
        claim_times = (self._schedules[credit.queue].claim_at for credit in credits)
        self._timer.set(min([self._poll_at, *claim_times]) - time.monotonic())
        return deliveries

    async def extend(self, deliveries: Sequence[Delivery]) -> None:
        leased = [delivery for delivery in deliveries if delivery.receipt is not None]
        claims: dict[str, set[str]] = {}
        for delivery in leased:
            claims.setdefault(delivery.queue, set()).add(delivery.receipt.claim)
        calls = [
            ScriptCall("extend", queue=queue, claims=names, lease=self._lease_ms(queue))
            for queue, names in claims.items()
        ]
        replies = await self._connection.run_all(calls)
        gone = {claim.decode() for reply in replies for claim in reply}
        if lost := [delivery for delivery in leased if delivery.receipt.claim in gone]:
            self._listener.lost(lost)

    async def is_drained(self, horizon: float) -> bool:
        return all(
            lease_ends_in is None
            and not tenants
            and (ready_in is None or ready_in > horizon * 1000)
            for ready_in, lease_ends_in, tenants in await self._poll()
        )

    async def stop(self) -> None:
        """There is nothing to give back, because this consumer does not prefetch."""

    async def close(self) -> None:
        self._timer.cancel()
        try:
            await self._notifications.stop()
            await self._settle_and_claim([], [])
        finally:
            await self._connection.close()

    async def _poll(self) -> list[Any]:
        """Check all queues at once. This finds expired leases and a dead connection too."""
        call = ScriptCall("poll", queues=list(self._schedules))
        all_times: list[Any] = await self._connection.run(call)
        for schedule, times in zip(self._schedules.values(), all_times, strict=True):
            if times is None:
                raise QueueMissing(schedule.name)
            self._reschedule(schedule, times)
        self._poll_at = time.monotonic() + _POLL_INTERVAL
        return all_times

    async def _settle_and_claim(
        self, settling: list[ScriptCall], due: list[Credit]
    ) -> list[Delivery]:
        if not (settling or due or self._pending_releases):
            return []
        claiming = [self._to_claim(credit) for credit in due]
        calls = [*self._pending_releases, *settling, *claiming]
        try:
            replies = await self._connection.run_all(calls)
        except BaseException:
            # The claims may have been made, so they must be given back. These calls cannot pile up
            # during an outage, because the next fetch starts with a poll, which then fails first.
            self._poll_at = 0
            self._pending_releases += (
                ScriptCall("release_claim", queue=call.named["queue"], claim=claim)
                for call in claiming
                for claim in call.named["claims"]
            )
            raise
        self._pending_releases = []
        deliveries: list[Delivery] = []
        for credit, (times, claims) in zip(due, replies[len(replies) - len(due) :], strict=True):
            schedule = self._schedules[credit.queue]
            self._reschedule(schedule, times)
            for claim, values in claims:
                deliveries += _to_deliveries(schedule, claim.decode(), values)
        return deliveries

    async def _next_filing(self, schedule: _ClaimSchedule) -> ScriptCall:
        """Read a page of newly ready messages, and return the call that files them by tenant."""
        tenant_of = schedule.source.tenant_of
        assert tenant_of is not None
        unfiled = await self._connection.run(ScriptCall("unfiled", queue=schedule.name))
        filings = [
            (stream.decode(), entry_id.decode(), tenant_of(to_envelope(meta, body)))
            for stream, entry_id, meta, body in unfiled
        ]
        return ScriptCall("file", queue=schedule.name, filings=filings)

    def _to_claim(self, credit: Credit) -> ScriptCall:
        schedule = self._schedules[credit.queue]
        # Reset this before the request, so that a notification that arrives meanwhile is kept.
        schedule.claim_at = math.inf
        return ScriptCall(
            "claim",
            queue=schedule.name,
            claims=schedule.new_claim_names(),
            count=credit.count,
            bytes=credit.bytes,
            lease=self._lease_ms(schedule.name),
            ack_first=schedule.source.ack_first,
            by_tenant=schedule.source.tenant_of is not None,
            skip_tenants=credit.skip_tenants,
            per_tenant=credit.per_tenant,
            may_reclaim=time.monotonic() >= self._reclaim_from(schedule),
        )

    def _reschedule(self, schedule: _ClaimSchedule, times: _QueueTimes) -> None:
        if times is None:
            # The queue is gone. Let the next poll raise that, or we would drop other deliveries.
            self._poll_at = 0
            return
        now = time.monotonic()
        ready_at, lease_ends = (math.inf if ms is None else now + ms / 1000 for ms in times[:2])
        schedule.has_unfiled, schedule.has_filed = times[0] == 0, bool(times[2])
        reclaim_at = max(lease_ends, self._reclaim_from(schedule))
        schedule.claim_at = min(schedule.claim_at, ready_at, reclaim_at)

    def _reclaim_from(self, schedule: _ClaimSchedule) -> float:
        return self._server.first_seen_at + min(_RECLAIM_GRACE, schedule.source.lease)

    def _lease_ms(self, queue: str) -> int:
        return milliseconds(self._schedules[queue].source.lease)

    def _on_notify(self, queue: str) -> None:
        self._schedules[queue].claim_at = 0
        self._listener.wake()


def _to_deliveries(schedule: _ClaimSchedule, claim: str, values: list[bytes]) -> Iterator[Delivery]:
    queue, ack_first = schedule.name, schedule.source.ack_first
    for entry_id, meta, body, lane, marks in zip(*[iter(values)] * 5, strict=True):
        receipt = None if ack_first else RedisReceipt(claim, entry_id.decode(), lane.decode())
        yield Delivery(queue, to_envelope(meta, body), *read_counters(marks), receipt)
