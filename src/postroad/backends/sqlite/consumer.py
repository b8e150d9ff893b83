"""Claiming, renewing and settling messages in a SQLite file."""

import math
import secrets
import sqlite3
import time
from collections.abc import Sequence
from contextlib import closing
from typing import NamedTuple

from postroad.backends.shared.records import to_json
from postroad.backends.shared.sql import (
    CLAIM_BYTES,
    load_statements,
    seqs_by_claim,
    take_page,
    to_columns,
    to_envelope,
)
from postroad.backends.shared.timers import Presence, WakeTimer
from postroad.backends.sqlite.database import SQLiteDatabase
from postroad.backends.sqlite.file import SQLiteFile
from postroad.backends.sqlite.turns import SQLiteTurns
from postroad.core.envelope import Delivery
from postroad.core.errors import QueueMissing
from postroad.core.outcomes import Ack, Dead, Outcome, RetryLater
from postroad.ports.broker import Consumer, ConsumerListener, ConsumerSpec, Credit

SQL = load_statements(__package__, "consume.sql")

_MAX_WAIT = 1.0
"""An idle consumer looks at its queues at least this often, even if nothing has changed."""
_RECLAIM_GRACE = 0.25
"""How long the write lock must have been free before an expired lease is reclaimed."""


class _QueueTimes(NamedTuple):
    """When each queue's next message is due, and when the first lease ends. Infinity is never."""

    next_due: dict[str, float]
    first_lease_end: float


class SQLiteConsumer(Consumer):
    """Fetches messages by claiming them. A claim leases a batch of one queue's rows.

    Each claim writes a new token to the `lease` column of its rows. A delivery's receipt is the
    row's `seq` and that token, so an outcome has no effect once the row has been claimed again.
    """

    def __init__(
        self, database: SQLiteDatabase, sources: Sequence[ConsumerSpec], listener: ConsumerListener
    ) -> None:
        self._database = database
        self._sources = {source.spec.name: source for source in sources}
        self._queues = to_json(list(self._sources))
        self._turns = {
            queue: SQLiteTurns(queue, source.tenant_of)
            for queue, source in self._sources.items()
            if source.tenant_of
        }
        self._listener = listener
        self._lease_token = secrets.randbits(62)
        self._presence = Presence(min(source.lease for source in sources))
        self._timer = WakeTimer(listener.wake)
        self._grace_started_at = math.inf
        """Since when an expired lease could have been renewed. Infinity if none has expired."""
        database.watchers.add(listener.wake)

    async def settle_and_fetch(
        self, outcomes: Sequence[Outcome], credits: Sequence[Credit]
    ) -> list[Delivery]:
        deliveries, wake_at = await self._database.run(self._settle_and_claim, outcomes, credits)
        self._timer.set(min(wake_at - time.time(), _MAX_WAIT))
        # Settling may have made messages available to another consumer in this process.
        if outcomes:
            self._database.notify()
        return deliveries

    async def extend(self, deliveries: Sequence[Delivery]) -> None:
        if lost := await self._database.write(self._extend, deliveries):
            self._listener.lost(lost)

    async def is_drained(self, horizon: float) -> bool:
        times = await self._database.run(lambda file: self._read_times(file.connection()))
        has_leases = times.first_lease_end < math.inf
        return not has_leases and min(times.next_due.values()) > time.time() + horizon

    async def stop(self) -> None:
        """There is nothing to give back, because this consumer does not prefetch."""

    async def close(self) -> None:
        self._database.watchers.discard(self._listener.wake)
        self._timer.cancel()
        await self._database.change(SQL["leave"], (self._presence.consumer_id,))

    def _settle_and_claim(
        self, file: SQLiteFile, outcomes: Sequence[Outcome], credits: Sequence[Credit]
    ) -> tuple[list[Delivery], float]:
        """Run on the database thread. Return the deliveries, and when to fetch again."""
        # An idle consumer only reads, so that it does not compete for the write lock.
        if not outcomes:
            db = file.connection()
            wake_at = self._next_wake(db, self._read_times(db), credits)
            if wake_at > time.time():
                return [], wake_at
        with file.writing() as db:
            now = time.time()
            _settle(db, outcomes, now)
            times = self._read_times(db)
            if self._may_reclaim(times, now):
                expired = {"queues": self._queues, "ended_by": self._grace_started_at}
                db.execute(SQL["reclaim"], expired)
                self._grace_started_at = math.inf
                times = self._read_times(db)
            self._announce(db, now)
            for turns in self._turns.values():
                turns.file(db, now)
            due = [credit for credit in credits if times.next_due[credit.queue] <= now]
            deliveries = [delivery for credit in due for delivery in self._claim(db, credit, now)]
        return deliveries, self._next_wake(db, times, credits)

    def _read_times(self, db: sqlite3.Connection) -> _QueueTimes:
        next_due, first_lease_end = {}, math.inf
        rows = db.execute(SQL["queue_times"], (self._queues,)).fetchall()
        for queue, exists, due, lease_end in rows:
            if not exists:
                raise QueueMissing(queue)
            next_due[queue] = due or math.inf
            first_lease_end = min(first_lease_end, lease_end or math.inf)
        return _QueueTimes(next_due, first_lease_end)

    def _next_wake(
        self, db: sqlite3.Connection, times: _QueueTimes, credits: Sequence[Credit]
    ) -> float:
        in_grace = self._grace_started_at < math.inf
        reclaim_at = self._grace_started_at + _RECLAIM_GRACE if in_grace else times.first_lease_end
        by_queue = {credit.queue: credit for credit in credits}
        next_due = [times.next_due[queue] for queue in by_queue if queue not in self._turns]
        next_due += [turns.next_work(db, by_queue.get(q)) for q, turns in self._turns.items()]
        return min(reclaim_at, self._presence.due_at, *next_due)

    def _may_reclaim(self, times: _QueueTimes, now: float) -> bool:
        """Whether expired leases may be taken from their holders now.

        A live holder cannot renew its lease while someone's long transaction has the write lock. So
        an expired lease gets a grace period, which restarts after each long wait for that lock.
        """
        if times.first_lease_end > now:
            self._grace_started_at = math.inf
        elif not self._database.last_blocked_at < self._grace_started_at <= now:
            self._grace_started_at = now
        return now - self._grace_started_at >= _RECLAIM_GRACE

    def _announce(self, db: sqlite3.Connection, now: float) -> None:
        presence = self._presence
        if presence.is_due(now):
            row = {"id": presence.consumer_id, "queues": self._queues, "until": now + presence.ttl}
            db.execute(SQL["announce"], row)
            presence.mark_announced(now)

    def _claim(self, db: sqlite3.Connection, credit: Credit, now: float) -> list[Delivery]:
        queue, source = credit.queue, self._sources[credit.queue]
        if turns := self._turns.get(queue):
            rows = turns.take(db, credit)
        else:
            with closing(db.execute(SQL["due"], (queue, now, credit.count))) as cursor:
                rows = take_page(cursor, min(credit.bytes, CLAIM_BYTES))
        seqs = to_json([row[0] for row in rows])
        lease = self._lease_token = self._lease_token + 1
        if source.ack_first:
            db.execute(SQL["ack_first"], (seqs,))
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
        """Renew the leases, and return the deliveries that are no longer ours."""
        lost = set()
        for (queue, lease), seqs in seqs_by_claim(deliveries).items():
            until = time.time() + self._sources[queue].lease
            kept = set(db.execute(SQL["extend"], {**_claimed_rows(lease, seqs), "until": until}))
            lost |= {(seq, lease) for seq in seqs if (seq,) not in kept}
        return [delivery for delivery in deliveries if delivery.receipt in lost]


def _settle(db: sqlite3.Connection, outcomes: Sequence[Outcome], now: float) -> None:
    acked = []
    for outcome in outcomes:
        delivery = outcome.delivery
        if isinstance(outcome, Ack):
            acked.append(delivery)
        elif isinstance(outcome, Dead):
            _dead_letter(db, outcome, now)
        else:
            seq, lease = delivery.receipt
            row = {"seq": seq, "lease": lease, "now": now, "delay": outcome.delay}
            if isinstance(outcome, RetryLater):
                db.execute(SQL["retry"], row | {"attempt": outcome.next_attempt})
            else:
                db.execute(SQL["release"], row)
    for (_, lease), seqs in seqs_by_claim(acked).items():
        db.execute(SQL["ack"], _claimed_rows(lease, seqs))


def _dead_letter(db: sqlite3.Connection, dead: Dead, now: float) -> None:
    delivery = dead.delivery
    if delivery.receipt is not None:
        seq, lease = delivery.receipt
        if not db.execute(SQL["ack"], _claimed_rows(lease, [seq])).rowcount:
            return  # The message is no longer ours.
    failure = (delivery.queue, dead.error, dead.traceback, dead.attempts, now)
    db.execute(SQL["add_dead_letter"], (*failure, *to_columns(delivery.envelope)))


def _claimed_rows(lease: int, seqs: list[int]) -> dict[str, object]:
    """Parameters that select these rows only while they still carry this lease token."""
    return {"lease": lease, "seqs": to_json(seqs)}
