"""Claiming, renewing and settling messages in PostgreSQL."""

import secrets
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from io import BytesIO
from itertools import repeat

from msgspec import Struct, json

from postroad.backends.postgres.batch import pack
from postroad.backends.postgres.connection import DEFAULT_TIMEOUT, PostgresConnection
from postroad.backends.postgres.cursor import ClaimCursor, Position
from postroad.backends.postgres.notify import PostgresNotifyListener
from postroad.backends.postgres.parking import ParkingPause
from postroad.backends.shared.records import decode_headers, to_json
from postroad.backends.shared.sql import (
    CLAIM_BYTES,
    PAGE_BYTES,
    load_statements,
    seqs_by_claim,
    to_envelope,
)
from postroad.backends.shared.timers import Presence, WakeTimer
from postroad.core.envelope import Delivery, Envelope
from postroad.core.errors import QueueMissing
from postroad.core.outcomes import Ack, Dead, Outcome, Release, RetryLater
from postroad.core.urls import BrokerURL
from postroad.ports.broker import Consumer, ConsumerListener, ConsumerSpec, Credit

SQL = load_statements(__package__, "inspect.sql")

_POLL_INTERVAL = 0.25
"""Polling finds what is never announced: sends in users' transactions, and released messages."""
_MIN_WAIT = 0.005
_RECLAIM_GRACE = 3.0
"""How long after an outage expired leases are left alone, so that their holders can reconnect."""

_Settlement = dict[str, object]
"""An outcome as `postroad.settle` reads it."""
_Filings = dict[int, str]
"""The tenant to file each row under, by its seq."""


class _ClaimColumns(Struct, array_like=True):
    """The messages that one claim took from one queue, as a list for each column."""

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


class _ExchangeReply(Struct):
    """What `postroad.exchange` returns, apart from the message bodies."""

    claims: list[_ClaimColumns]
    missing: str | None
    """The name of a queue that has been removed, if any."""
    next_due_in: float | None
    in_turn: list[int]
    """The seqs that were claimed from queues with tenants, in the order of their turns."""
    unfiled: list[str]
    """The queues that have ready messages which are not filed under a tenant yet."""
    reached: dict[str, Position] = {}
    """The last row of each claim that got all it asked for, on queues without keys or tenants."""


_decode_reply = json.Decoder(_ExchangeReply).decode


class PostgresConsumer(Consumer):
    """Settles and claims for all its queues in one call of `postroad.exchange`.

    Each call writes a new token to the `lease` column of the rows that it claims. A delivery's
    receipt is the row's `seq` and that token, so an outcome has no effect once the row has been
    claimed again.
    """

    def __init__(
        self, url: BrokerURL, sources: Sequence[ConsumerSpec], listener: ConsumerListener
    ) -> None:
        self._sources = {source.spec.name: source for source in sources}
        self._listener = listener
        self._cursors = {queue: ClaimCursor() for queue in self._sources}
        shortest_lease = min(source.lease for source in sources)
        # This connection times out early enough to renew the leases on a new one.
        timeout = min(max(shortest_lease / 4, 1), DEFAULT_TIMEOUT)
        self._connection = PostgresConnection(url, timeout)
        self._lease_token = self._last_answered_token = secrets.randbits(62)
        self._presence = Presence(shortest_lease, _POLL_INTERVAL)
        self._unfiled: list[str] = []
        self._parking_pauses = {queue: ParkingPause() for queue in self._sources}
        self._timer = WakeTimer(listener.wake)
        self._notifications = PostgresNotifyListener(url, self._sources, listener.wake)

    async def settle_and_fetch(
        self, outcomes: Sequence[Outcome], credits: Sequence[Credit]
    ) -> list[Delivery]:
        self._notifications.start()
        filings = {queue: await self._read_filings(queue) for queue in self._unfiled}
        lease = self._lease_token = self._lease_token + 1
        now = time.monotonic()
        # With ack="before", a claim whose answer is lost loses its messages. So after a failed
        # call, claim no such messages until the server confirms a write again. Announcing our
        # presence makes sure that this call writes something.
        is_recovering = self._last_answered_token + 1 < lease
        if is_recovering:
            credits = [each for each in credits if not self._sources[each.queue].ack_first]
        announcing = is_recovering or self._presence.is_due(now)
        request = {
            "consumer": self._presence.consumer_id,
            "present_for": self._presence.ttl if announcing else None,
            "lease": lease,
            "may_reclaim": self._connection.seconds_since_outage > _RECLAIM_GRACE,
            "grace": _RECLAIM_GRACE,
            "sources": self._queue_requests(outcomes, credits, filings),
        }
        text, joined = await self._connection.run("exchange", to_json(request))
        reply, bodies = _decode_reply(text), BytesIO(joined)
        self._last_answered_token = lease
        if announcing:
            self._presence.mark_announced(now)
        if reply.missing is not None:
            raise QueueMissing(reply.missing)
        for each in credits:
            self._cursors[each.queue].note_claim(each.count, reply.reached.get(each.queue), now)
        wait = _POLL_INTERVAL if reply.next_due_in is None else reply.next_due_in
        self._unfiled = reply.unfiled
        self._timer.set(0 if reply.unfiled else min(max(wait, _MIN_WAIT), _POLL_INTERVAL))
        self._pause_parking(outcomes, credits, reply.claims)
        deliveries: list[Delivery] = []
        for claim in reply.claims:
            source = self._sources[claim.queue]
            claimed = claim.deliveries(bodies, None if source.ack_first else lease)
            if source.tenant_of:
                by_seq = dict(zip(claim.seqs, claimed, strict=True))
                claimed = (by_seq[seq] for seq in reply.in_turn if seq in by_seq)
            deliveries += claimed
        return deliveries

    def wake_for(self, queues: Sequence[str]) -> None:
        """This process has just sent messages to these queues."""
        if not self._sources.keys().isdisjoint(queues):
            self._listener.wake()

    async def extend(self, deliveries: Sequence[Delivery]) -> None:
        claims = [
            {"lease": lease, "seqs": seqs, "seconds": self._sources[queue].lease}
            for (queue, lease), seqs in sorted(seqs_by_claim(deliveries).items())
        ]
        lost = json.decode(await self._connection.call("extend", claims), type=set[tuple[int, int]])
        if lost:
            self._listener.lost([delivery for delivery in deliveries if delivery.receipt in lost])

    async def is_drained(self, horizon: float) -> bool:
        request = {"queues": list(self._sources), "horizon": horizon}
        return json.decode(await self._connection.call("is_drained", request), type=bool)

    async def stop(self) -> None:
        """There is nothing to give back, because this consumer does not prefetch."""

    async def close(self) -> None:
        self._timer.cancel()
        try:
            await self._notifications.stop()
            await self._connection.call("leave", self._presence.consumer_id)
        finally:
            await self._connection.close()

    async def _read_filings(self, queue: str) -> _Filings:
        tenant_of = self._sources[queue].tenant_of
        assert tenant_of is not None
        rows = await self._connection.query(SQL["unfiled"], queue, PAGE_BYTES)
        return {row[0]: tenant_of(to_envelope(row)) for row in rows}

    def _pause_parking(
        self, outcomes: Sequence[Outcome], credits: Sequence[Credit], claims: list[_ClaimColumns]
    ) -> None:
        now, taken = time.monotonic(), {claim.queue: len(claim.seqs) for claim in claims}
        settled = {outcome.delivery.queue for outcome in outcomes}
        for queue in (credit.queue for credit in credits):
            pause = self._parking_pauses[queue]
            pause.note_claim(taken.get(queue, 0), now, has_settled=queue in settled)

    def _queue_requests(
        self, outcomes: Sequence[Outcome], credits: Sequence[Credit], filings: dict[str, _Filings]
    ) -> list[dict[str, object]]:
        """For each queue, what to settle and how much to claim."""
        settlements = _settlements(outcomes)
        # A call whose reply was lost may have claimed messages. Give those back.
        if (first := self._last_answered_token + 1) < self._lease_token:
            unanswered = {
                "kind": "unanswered",
                "lease": first,
                "until_lease": self._lease_token - 1,
            }
            for queue in self._sources:
                settlements[queue].append(unanswered)
        now, wanted = time.monotonic(), {credit.queue: credit for credit in credits}
        return [
            {
                "queue": queue,
                "lease": source.lease,
                "ack_first": source.ack_first,
                "after": self._cursors[queue].position(time.monotonic()),
                "count": wanted[queue].count if queue in wanted else 0,
                "bytes": min(wanted[queue].bytes, CLAIM_BYTES) if queue in wanted else 0,
                "outcomes": settlements[queue],
                "may_park": self._parking_pauses[queue].is_over(now),
                "turns": source.tenant_of and _turns(wanted.get(queue), filings.get(queue, {})),
            }
            for queue, source in self._sources.items()
        ]


def _turns(credit: Credit | None, filings: _Filings) -> dict[str, object]:
    return {
        "seqs": list(filings),
        "tenants": list(filings.values()),
        "skip": credit.skip_tenants if credit else (),
        "per_tenant": credit and credit.per_tenant,
    }


def _settlements(outcomes: Sequence[Outcome]) -> defaultdict[str, list[_Settlement]]:
    by_queue: defaultdict[str, list[_Settlement]] = defaultdict(list)
    acked = []
    for outcome in outcomes:
        if isinstance(outcome, Ack):
            acked.append(outcome.delivery)
        else:
            by_queue[outcome.delivery.queue].append(_settlement(outcome))
    for (queue, lease), seqs in seqs_by_claim(acked).items():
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
    elif isinstance(outcome, RetryLater):
        details = {"kind": "again", "delay": outcome.delay, "next_attempt": outcome.next_attempt}
    else:
        details = {"kind": "release", "delay": outcome.delay}
    seq, lease = delivery.receipt
    return details | {"lease": lease, "seqs": [seq]}
