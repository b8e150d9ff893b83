"""Claiming, renewing and settling stream entries."""

import asyncio
import math
import secrets
import time
from collections.abc import Iterator, Sequence
from typing import Any

from postroad.backends.redis.doorbell import Doorbell
from postroad.backends.redis.entries import read_marks, to_envelope
from postroad.backends.redis.link import PATIENCE, Link
from postroad.backends.redis.scripts import Call, milliseconds
from postroad.backends.redis.server import Server
from postroad.backends.redis.settling import Receipt, to_calls
from postroad.core.envelope import Delivery
from postroad.core.errors import QueueMissing
from postroad.core.outcomes import Outcome
from postroad.ports.broker import Consumer, ConsumerListener, ConsumerSpec, Credit

_SURVEY_EVERY = 1.0
_LEAST_PATIENCE = 0.5
_BENEFIT_OF_DOUBT = 3.0
"""How long a server must have been back before an ended lease is taken from its holder."""

Outlook = list[int | None] | None
"""Milliseconds until a message is ready and until a lease ends. None if the queue is gone."""


class Watch:
    """One queue, and when a claim is next worth making."""

    def __init__(self, source: ConsumerSpec) -> None:
        self.source = source
        self.name = source.spec.name
        self.claim_at = 0.0
        self._token = secrets.token_hex(8)
        self._claims = 0

    def name_claims(self) -> list[str]:
        """One for each line. They take turns to go first, so that neither starves the other."""
        self._claims += 1
        lines = ("front", "back") if self._claims % 2 else ("back", "front")
        return [f"{line}:{self._token}.{self._claims}" for line in lines]


class RedisConsumer(Consumer):
    def __init__(
        self, server: Server, sources: Sequence[ConsumerSpec], listener: ConsumerListener
    ) -> None:
        self._server = server
        self._watches = {source.spec.name: Watch(source) for source in sources}
        self._listener = listener
        # Renewal starts with two thirds of a lease left: enough to give up once and try again.
        patience = min(PATIENCE, *(source.lease / 3 for source in sources))
        self._link = Link(server, max(patience, _LEAST_PATIENCE))
        self._doorbell = Doorbell(server, self._watches, self._ring)
        self._survey_at = 0.0
        self._unanswered: list[Call] = []
        """What gives back the claims that may have been made without our hearing of it."""
        self._alarm: asyncio.TimerHandle | None = None

    async def settle_and_fetch(
        self, outcomes: Sequence[Outcome], credits: Sequence[Credit]
    ) -> list[Delivery]:
        self._doorbell.start()
        for queue in {outcome.delivery.queue for outcome in outcomes}:
            self._watches[queue].claim_at = 0
        if time.monotonic() >= self._survey_at:
            await self._survey()
        now = time.monotonic()
        due = [demand for demand in credits if self._watches[demand.queue].claim_at <= now]
        deliveries = await self._settle_and_claim(list(to_calls(outcomes)), due)
        self._set_alarm(credits)
        return deliveries

    async def extend(self, deliveries: Sequence[Delivery]) -> None:
        leased = [delivery for delivery in deliveries if delivery.receipt is not None]
        claims: dict[str, set[str]] = {}
        for delivery in leased:
            claims.setdefault(delivery.queue, set()).add(delivery.receipt.claim)
        calls = [
            Call("extend", queue=queue, claims=names, lease=self._lease(queue))
            for queue, names in claims.items()
        ]
        gone = {claim.decode() for reply in await self._link.run_all(calls) for claim in reply}
        if lost := [delivery for delivery in leased if delivery.receipt.claim in gone]:
            self._listener.lost(lost)

    async def is_drained(self, horizon: float) -> bool:
        return all(
            lease_ends_in is None and (ready_in is None or ready_in > horizon * 1000)
            for ready_in, lease_ends_in in await self._survey()
        )

    async def stop(self) -> None:
        """Nothing is fetched ahead."""

    async def close(self) -> None:
        if self._alarm is not None:
            self._alarm.cancel()
        try:
            await self._doorbell.stop()
            await self._settle_and_claim([], [])
        finally:
            await self._link.close()

    async def _survey(self) -> list[Any]:
        """One look at all queues, for what no bell announces: ended leases, a dead connection."""
        outlooks: list[Any] = await self._link.run(Call("survey", queues=list(self._watches)))
        for watch, outlook in zip(self._watches.values(), outlooks, strict=True):
            if outlook is None:
                raise QueueMissing(watch.name)
            self._plan(watch, outlook)
        self._survey_at = time.monotonic() + _SURVEY_EVERY
        return outlooks

    async def _settle_and_claim(self, settling: list[Call], due: list[Credit]) -> list[Delivery]:
        if not (settling or due or self._unanswered):
            return []
        claiming = [self._to_claim(demand) for demand in due]
        try:
            replies = await self._link.run_all([*self._unanswered, *settling, *claiming])
        except BaseException:
            # The next exchange starts with a survey, so these cannot pile up during an outage.
            self._survey_at = 0
            self._unanswered += (
                Call("disown", queue=call.named["queue"], claim=claim)
                for call in claiming
                for claim in call.named["claims"]
            )
            raise
        self._unanswered = []
        deliveries: list[Delivery] = []
        for demand, (outlook, claims) in zip(due, replies[len(replies) - len(due) :], strict=True):
            watch = self._watches[demand.queue]
            self._plan(watch, outlook)
            for claim, values in claims:
                deliveries += _to_deliveries(watch, claim.decode(), values)
        return deliveries

    def _to_claim(self, demand: Credit) -> Call:
        watch = self._watches[demand.queue]
        watch.claim_at = math.inf  # Before the request, so that a ring during it is kept.
        return Call(
            "claim",
            queue=watch.name,
            claims=watch.name_claims(),
            count=demand.count,
            bytes=demand.bytes,
            lease=self._lease(watch.name),
            ack_first=watch.source.ack_first,
            may_reclaim=time.monotonic() >= self._reclaim_from(watch),
        )

    def _plan(self, watch: Watch, outlook: Outlook) -> None:
        if outlook is None:
            self._survey_at = 0  # Raising here would drop what the other queues delivered.
            return
        now = time.monotonic()
        ready_at, lease_ends = (math.inf if ms is None else now + ms / 1000 for ms in outlook)
        watch.claim_at = min(watch.claim_at, ready_at, max(lease_ends, self._reclaim_from(watch)))

    def _reclaim_from(self, watch: Watch) -> float:
        return self._server.met_at + min(_BENEFIT_OF_DOUBT, watch.source.lease)

    def _lease(self, queue: str) -> int:
        return milliseconds(self._watches[queue].source.lease)

    def _ring(self, queue: str) -> None:
        self._watches[queue].claim_at = 0
        self._listener.wake()

    def _set_alarm(self, credits: Sequence[Credit]) -> None:
        if self._alarm is not None:
            self._alarm.cancel()
        wake_at = min([self._survey_at, *(self._watches[d.queue].claim_at for d in credits)])
        nap = max(wake_at - time.monotonic(), 0)
        self._alarm = asyncio.get_running_loop().call_later(nap, self._listener.wake)


def _to_deliveries(watch: Watch, claim: str, values: list[bytes]) -> Iterator[Delivery]:
    queue, ack_first = watch.name, watch.source.ack_first
    for entry_id, meta, body, lane, marks in zip(*[iter(values)] * 5, strict=True):
        receipt = None if ack_first else Receipt(claim, entry_id.decode(), lane.decode())
        yield Delivery(queue, to_envelope(meta, body), *read_marks(marks), receipt)
