"""Claiming, renewing and settling leased rows."""

import asyncio
import secrets
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from io import BytesIO
from itertools import repeat

from msgspec import Struct, json

from postroad.backends.postgres.batch import pack
from postroad.backends.postgres.link import PATIENCE, Link
from postroad.backends.postgres.wakeups import listen
from postroad.backends.shared.records import decode_headers, to_json
from postroad.backends.shared.sql import PAGE_BYTES
from postroad.core.envelope import Delivery, Envelope
from postroad.core.errors import QueueMissing
from postroad.core.outcomes import Ack, Dead, Outcome, Release, RetryLater
from postroad.core.urls import BrokerURL
from postroad.ports.broker import Consumer, ConsumerListener, ConsumerSpec, Credit

_LONGEST_NAP = 0.25
"""The poll. Nothing announces what users' transactions send, or what other workers give back."""
_SHORTEST_NAP = 0.005
_GRACE = 3.0
"""How long after an outage ended leases are left alone: more than workers wait to reconnect."""

_Settlement = dict[str, object]
"""An outcome as `postroad.settle` reads it."""


class _Claim(Struct, array_like=True):
    """Messages of one queue, by column."""

    queue: str
    seqs: list[int]
    attempts: list[int]
    crashes: list[int]
    redelivered: list[bool]
    ids: list[str]
    names: list[str]
    keys: list[str | None]
    tids: list[str]
    parent_ids: list[str | None]
    published_at: list[float]
    headers: list[str | None]
    sizes: list[int]

    def deliveries(self, bodies: BytesIO, lease: int | None) -> Iterator[Delivery]:
        envelopes = map(
            Envelope,
            self.ids,
            self.names,
            self.keys,
            self.tids,
            self.parent_ids,
            self.published_at,
            map(bodies.read, self.sizes),
            [decode_headers(headers) if headers else None for headers in self.headers],
        )
        receipts = repeat(None) if lease is None else zip(self.seqs, repeat(lease))
        counts = self.attempts, self.crashes, self.redelivered
        return map(Delivery, repeat(self.queue), envelopes, *counts, receipts)


class _Answer(Struct):
    claims: list[_Claim]
    missing: str | None
    next_due_in: float | None


_decode_answer = json.Decoder(_Answer).decode


class PostgresConsumer(Consumer):
    """A receipt is the row's `seq` and the `lease` token of the exchange that took it."""

    def __init__(
        self, url: BrokerURL, sources: Sequence[ConsumerSpec], listener: ConsumerListener
    ) -> None:
        self._url = url
        self._sources = {source.spec.name: source for source in sources}
        self._listener = listener
        shortest_lease = min(source.lease for source in sources)
        # A link of its own, that gives up on a dead connection in time to renew on a new one.
        self._link = Link(url, patience=min(max(shortest_lease / 4, 1), PATIENCE))
        self._id = secrets.randbits(63)
        self._lease = self._answered_lease = secrets.randbits(62)
        self._announce_every = min(5, shortest_lease / 3)
        self._announce_at = 0.0
        self._alarm: asyncio.TimerHandle | None = None
        self._listening: asyncio.Task[None] | None = None

    async def settle_and_fetch(
        self, outcomes: Sequence[Outcome], credits: Sequence[Credit]
    ) -> list[Delivery]:
        if self._listening is None:
            self._listening = asyncio.create_task(
                listen(self._url, self._sources, self._listener.wake)
            )
        lease = self._lease = self._lease + 1
        now = time.monotonic()
        announcing = now >= self._announce_at
        request = {
            "consumer": self._id,
            "present_for": 3 * max(self._announce_every, _LONGEST_NAP) if announcing else None,
            "lease": lease,
            "may_reclaim": self._link.steady_for > _GRACE,
            "grace": _GRACE,
            "sources": self._business(outcomes, credits),
        }
        text, joined = await self._link.run("exchange", to_json(request))
        answer, bodies = _decode_answer(text), BytesIO(joined)
        self._answered_lease = lease
        if announcing:
            self._announce_at = now + self._announce_every
        if answer.missing is not None:
            raise QueueMissing(answer.missing)
        self._wake_in(_LONGEST_NAP if answer.next_due_in is None else answer.next_due_in)
        deliveries: list[Delivery] = []
        for claim in answer.claims:
            token = None if self._sources[claim.queue].ack_first else lease
            deliveries += claim.deliveries(bodies, token)
        return deliveries

    async def extend(self, deliveries: Sequence[Delivery]) -> None:
        claims = [
            {"lease": lease, "seqs": seqs, "seconds": self._sources[queue].lease}
            for (queue, lease), seqs in sorted(_by_claim(deliveries).items())
        ]
        lost = json.decode(await self._link.call("extend", claims), type=set[tuple[int, int]])
        if lost:
            self._listener.lost([delivery for delivery in deliveries if delivery.receipt in lost])

    async def is_drained(self, horizon: float) -> bool:
        request = {"queues": list(self._sources), "horizon": horizon}
        return json.decode(await self._link.call("is_drained", request), type=bool)

    async def stop(self) -> None:
        """Nothing is fetched ahead."""

    async def close(self) -> None:
        for chore in (self._alarm, self._listening):
            if chore is not None:
                chore.cancel()
        try:
            await self._link.call("leave", self._id)
        finally:
            await self._link.close()

    def _business(
        self, outcomes: Sequence[Outcome], credits: Sequence[Credit]
    ) -> list[dict[str, object]]:
        """For each queue, what to settle and how much to claim."""
        settlements = _settlements(outcomes)
        if (first := self._answered_lease + 1) < self._lease:
            unanswered = {"kind": "unanswered", "lease": first, "until_lease": self._lease - 1}
            for queue in self._sources:
                settlements[queue].append(unanswered)
        wanted = {demand.queue: demand for demand in credits}
        return [
            {
                "queue": queue,
                "lease": source.lease,
                "ack_first": source.ack_first,
                "count": wanted[queue].count if queue in wanted else 0,
                "bytes": min(wanted[queue].bytes, PAGE_BYTES) if queue in wanted else 0,
                "outcomes": settlements[queue],
            }
            for queue, source in self._sources.items()
        ]

    def _wake_in(self, seconds: float) -> None:
        if self._alarm is not None:
            self._alarm.cancel()
        nap = min(max(seconds, _SHORTEST_NAP), _LONGEST_NAP)
        self._alarm = asyncio.get_running_loop().call_later(nap, self._listener.wake)


def _settlements(outcomes: Sequence[Outcome]) -> defaultdict[str, list[_Settlement]]:
    by_queue: defaultdict[str, list[_Settlement]] = defaultdict(list)
    acked = []
    for outcome in outcomes:
        if isinstance(outcome, Ack):
            acked.append(outcome.delivery)
        else:
            by_queue[outcome.delivery.queue].append(_settlement(outcome))
    for (queue, lease), seqs in _by_claim(acked).items():
        by_queue[queue].append({"kind": "ack", "lease": lease, "seqs": seqs})
    return by_queue


def _settlement(outcome: RetryLater | Release | Dead) -> _Settlement:
    delivery = outcome.delivery
    details: _Settlement
    if isinstance(outcome, Dead):
        details = {
            "kind": "dead",
            "error": outcome.error,
            "traceback": outcome.traceback,
            "attempts": outcome.attempts,
        }
        if delivery.receipt is None:
            return details | {"kind": "dead_after_ack", "messages": [pack(delivery.envelope)]}
    else:
        kind = "again" if isinstance(outcome, RetryLater) else "release"
        details = {"kind": kind, "delay": outcome.delay}
    seq, lease = delivery.receipt
    return details | {"lease": lease, "seqs": [seq]}


def _by_claim(deliveries: Iterable[Delivery]) -> dict[tuple[str, int], list[int]]:
    """The seqs under each queue and lease."""
    claims = defaultdict(list)
    for delivery in deliveries:
        if delivery.receipt is not None:
            seq, lease = delivery.receipt
            claims[delivery.queue, lease].append(seq)
    return claims
