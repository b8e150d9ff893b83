"""Claiming, renewing and settling leased rows."""

import asyncio
import math
import secrets
import sqlite3
import time
from collections.abc import Iterable, Sequence
from contextlib import closing
from typing import NamedTuple

from postroad.backends.shared.records import to_json
from postroad.backends.shared.sql import (
    PAGE_BYTES,
    load_statements,
    take_page,
    to_columns,
    to_envelope,
)
from postroad.backends.sqlite.database import Database
from postroad.backends.sqlite.file import File
from postroad.core.envelope import Delivery
from postroad.core.errors import QueueMissing
from postroad.core.outcomes import Ack, Dead, Outcome, RetryLater
from postroad.ports.broker import Consumer, ConsumerListener, ConsumerSpec, Credit

SQL = load_statements(__package__, "consume.sql")

_LONGEST_NAP = 1.0
_BENEFIT_OF_DOUBT = 0.25
"""How long the write lock must have been free before an ended lease is taken from its holder."""


class Survey(NamedTuple):
    next_due: dict[str, float]
    first_lease_end: float


class SQLiteConsumer(Consumer):
    """A receipt is the row's `seq` and the `lease` token of the claim that took it."""

    def __init__(
        self, database: Database, sources: Sequence[ConsumerSpec], listener: ConsumerListener
    ) -> None:
        self._database = database
        self._sources = {source.spec.name: source for source in sources}
        self._queues = to_json(list(self._sources))
        self._listener = listener
        self._id = secrets.randbits(63)
        self._lease = secrets.randbits(62)
        self._announce_every = min(5, *(source.lease / 3 for source in sources))
        self._announce_at = 0.0
        self._doubted_at = math.inf
        self._alarm: asyncio.TimerHandle | None = None
        database.watchers.add(listener.wake)

    async def settle_and_fetch(
        self, outcomes: Sequence[Outcome], credits: Sequence[Credit]
    ) -> list[Delivery]:
        deliveries, look_again_at = await self._database.run(self._exchange, outcomes, credits)
        if self._alarm is not None:
            self._alarm.cancel()
        nap = min(look_again_at - time.time(), _LONGEST_NAP)
        self._alarm = asyncio.get_running_loop().call_later(nap, self._listener.wake)
        if outcomes:  # Another consumer of this process may want what they freed.
            self._database.notify()
        return deliveries

    async def extend(self, deliveries: Sequence[Delivery]) -> None:
        if lost := await self._database.write(self._extend, deliveries):
            self._listener.lost(lost)

    async def is_drained(self, horizon: float) -> bool:
        survey = await self._database.run(lambda file: self._survey(file.connection()))
        soon = time.time() + horizon
        return survey.first_lease_end == math.inf and all(
            d > soon for d in survey.next_due.values()
        )

    async def stop(self) -> None:
        """Nothing is fetched ahead."""

    async def close(self) -> None:
        self._database.watchers.discard(self._listener.wake)
        if self._alarm is not None:
            self._alarm.cancel()
        await self._database.change(SQL["leave"], (self._id,))

    def _exchange(
        self, file: File, outcomes: Sequence[Outcome], credits: Sequence[Credit]
    ) -> tuple[list[Delivery], float]:
        if not outcomes:  # An idle look takes no write lock.
            next_chore = self._next_chore(self._survey(file.connection()), credits)
            if next_chore > time.time():
                return [], next_chore
        with file.writing() as db:
            now = time.time()
            _settle(db, outcomes, now)
            survey = self._survey(db)
            if self._may_reclaim(survey, now):
                db.execute(SQL["reclaim"], {"queues": self._queues, "ended_by": self._doubted_at})
                self._doubted_at = math.inf
                survey = self._survey(db)
            self._announce(db, now)
            due = [demand for demand in credits if survey.next_due[demand.queue] <= now]
            deliveries = [delivery for demand in due for delivery in self._claim(db, demand, now)]
        return deliveries, self._next_chore(survey, credits)

    def _survey(self, db: sqlite3.Connection) -> Survey:
        next_due, first_lease_end = {}, math.inf
        for queue, exists, due, lease_end in db.execute(SQL["survey"], (self._queues,)).fetchall():
            if not exists:
                raise QueueMissing(queue)
            next_due[queue] = due or math.inf
            first_lease_end = min(first_lease_end, lease_end or math.inf)
        return Survey(next_due, first_lease_end)

    def _next_chore(self, survey: Survey, credits: Sequence[Credit]) -> float:
        doubting = self._doubted_at < math.inf
        reclaim_at = self._doubted_at + _BENEFIT_OF_DOUBT if doubting else survey.first_lease_end
        return min(reclaim_at, self._announce_at, *(survey.next_due[d.queue] for d in credits))

    def _may_reclaim(self, survey: Survey, now: float) -> bool:
        """A lease may have ended only because someone's long transaction kept its holder out."""
        if survey.first_lease_end > now:
            self._doubted_at = math.inf
        elif not self._database.last_held_up < self._doubted_at <= now:
            self._doubted_at = now
        return now - self._doubted_at >= _BENEFIT_OF_DOUBT

    def _announce(self, db: sqlite3.Connection, now: float) -> None:
        if now >= self._announce_at:
            until = now + 3 * self._announce_every
            db.execute(SQL["announce"], {"id": self._id, "queues": self._queues, "until": until})
            self._announce_at = now + self._announce_every

    def _claim(self, db: sqlite3.Connection, demand: Credit, now: float) -> list[Delivery]:
        queue, source = demand.queue, self._sources[demand.queue]
        with closing(db.execute(SQL["due"], (queue, now, demand.count))) as cursor:
            rows = take_page(cursor, min(demand.bytes, PAGE_BYTES))
        seqs = to_json([row[0] for row in rows])
        lease = self._lease = self._lease + 1
        if source.ack_first:
            db.execute(SQL["take"], (seqs,))
        else:
            db.execute(SQL["lease"], {"seqs": seqs, "lease": lease, "until": now + source.lease})
        return [
            Delivery(
                queue,
                to_envelope(row),
                attempt=row[1],
                crashes=row[2],
                redelivered=bool(row[3]),
                receipt=None if source.ack_first else (row[0], lease),
            )
            for row in rows
        ]

    def _extend(self, db: sqlite3.Connection, deliveries: Sequence[Delivery]) -> list[Delivery]:
        lost: list[Delivery] = []
        for lease, claim in _by_claim(deliveries).items():
            until = time.time() + self._sources[claim[0].queue].lease
            kept = set(db.execute(SQL["extend"], {**_fence(lease, claim), "until": until}))
            lost += (delivery for delivery in claim if delivery.receipt[:1] not in kept)
        return lost


def _settle(db: sqlite3.Connection, outcomes: Sequence[Outcome], now: float) -> None:
    acked = []
    for outcome in outcomes:
        delivery = outcome.delivery
        if isinstance(outcome, Ack):
            acked.append(delivery)
        elif isinstance(outcome, Dead):
            _bury(db, outcome, now)
        else:
            seq, lease = delivery.receipt
            row = {"seq": seq, "lease": lease, "now": now, "delay": outcome.delay}
            db.execute(SQL["again" if isinstance(outcome, RetryLater) else "release"], row)
    for lease, claim in _by_claim(acked).items():
        db.execute(SQL["ack"], _fence(lease, claim))


def _bury(db: sqlite3.Connection, dead: Dead, now: float) -> None:
    delivery = dead.delivery
    receipt = delivery.receipt
    if receipt is None or db.execute(SQL["ack"], _fence(receipt[1], [delivery])).rowcount:
        failure = (delivery.queue, dead.error, dead.traceback, dead.attempts, now)
        db.execute(SQL["bury"], (*failure, *to_columns(delivery.envelope)))


def _by_claim(deliveries: Iterable[Delivery]) -> dict[int, list[Delivery]]:
    claims: dict[int, list[Delivery]] = {}
    for delivery in deliveries:
        if delivery.receipt is not None:
            claims.setdefault(delivery.receipt[1], []).append(delivery)
    return claims


def _fence(lease: int, claim: list[Delivery]) -> dict[str, object]:
    return {"lease": lease, "seqs": to_json([delivery.receipt[0] for delivery in claim])}
