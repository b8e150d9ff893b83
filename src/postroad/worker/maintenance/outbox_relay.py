"""Moving committed messages from the outbox to the broker."""

import time
from collections.abc import Hashable, Sequence

import msgspec

from postroad.client.connections import Connections
from postroad.client.registry import Registry
from postroad.client.transaction import OutboxMessage
from postroad.core.errors import PostroadError, QueueFull, Unavailable
from postroad.core.log import log
from postroad.core.specs import QueueSpec
from postroad.ports.store import Outbox, OutboxEntry, Store
from postroad.worker.maintenance.outbox_ownership import OutboxOwnership
from postroad.worker.maintenance.task import MaintenanceTask

_POLL_INTERVAL = 0.1
SLOW_POLL_INTERVAL = 5.0
"""If the broker is the store, a transaction writes straight to the queues. The outbox is then used
only by a sender whose broker and store URLs name that database in two different ways."""
_MIN_RETRY_INTERVAL = 1.0
_MAX_RETRY_INTERVAL = 60.0
_DELETE_INTERVAL = 0.25
"""Sent entries are deleted at least this often, which bounds what a crash makes us send again."""
_TURN = 1.0
"""How long a relay keeps the lock while entries for another broker wait."""
_LOG_INTERVAL = 30.0

_decode = msgspec.json.Decoder(OutboxMessage).decode


class _Row:
    """A decoded outbox entry. Its `target` is the queue or event that it is sent to."""

    def __init__(self, entry: OutboxEntry) -> None:
        self.entry = entry
        self.stored = _decode(entry.content)
        self.message = self.stored.message()
        self.target = "event" if self.stored.event else "queue", self.message.destination.name
        # One subscription can take several events, so all events with one key share an order.
        scope = None if self.stored.event else self.target
        key = self.message.envelope.key
        self.lane: Hashable = entry.seq if key is None else (scope, key)
        """Rows with the same lane must reach the broker in order."""


class _Skipped:
    """The entries that the relay skips until its next retry, and what must wait behind them.

    Every read starts at the head of the outbox. A cursor would miss a transaction that commits
    late, and would let later messages with its keys overtake it.
    """

    def __init__(self) -> None:
        self.seqs: set[int] = set()
        self.blocked: set[Hashable] = set()
        """The lanes and targets (see `_Row`) whose later rows must be skipped too."""
        self.foreign: set[int] = set()
        """The entries among `seqs` that are for another broker."""
        self._retry_at = 0.0
        self._retry_began = 0.0
        self._retrying_up_to: int | None = None

    def add(self, seq: int, *blocked: Hashable) -> None:
        if not self.seqs:
            self._retry_at = time.monotonic() + _MIN_RETRY_INTERVAL
        self.seqs.add(seq)
        self.blocked.update(blocked)

    def retry_if_due(self) -> None:
        if self.seqs and self._retrying_up_to is None and time.monotonic() >= self._retry_at:
            self._retrying_up_to, self._retry_began = max(self.seqs), time.monotonic()
            self.seqs, self.blocked, self.foreign = set(), set(), set()

    def note_progress(self, page: list[OutboxEntry]) -> None:
        """Once a retry has reached the last skipped entry, schedule the next retry.

        The wait grows with the time that this one took, so retries never keep the relay busy.
        """
        if self._retrying_up_to is not None and (not page or page[-1].seq >= self._retrying_up_to):
            now, self._retrying_up_to = time.monotonic(), None
            wait = max(_MIN_RETRY_INTERVAL, 4 * (now - self._retry_began))
            self._retry_at = now + min(wait, _MAX_RETRY_INTERVAL)


class OutboxRelay(MaintenanceTask):
    """Only one worker relays at a time, so that the messages stay in order.

    A message that the broker refuses stays in the outbox. It holds back the later messages with its
    key, and if its queue is full, the later messages for that queue. All others go on.
    """

    def __init__(
        self, connections: Connections, store: Store, outbox: Outbox, apps: Sequence[Registry]
    ) -> None:
        self._url = connections.connection.url
        super().__init__(f"Relaying the outbox to {self._url}")
        self.refusal: Exception | None = None
        """The error of the last message that the latest step could not relay."""
        self.may_send = False
        """Set this once the process's queues are declared. An event that was relayed earlier would
        miss the process's own new subscriptions."""
        self._broker = connections.connection.broker
        self._backend = connections.backend
        self._store = store
        self._outbox = outbox
        self._poll_interval = SLOW_POLL_INTERVAL if connections.broker_is_store else _POLL_INTERVAL
        self._declared: set[QueueSpec] = set()
        self._ownership = OutboxOwnership(connections, store, apps)
        self._skipped = _Skipped()
        self._full: set[Hashable] = set()
        """The targets that were full at the last attempt. Each is probed with a single message."""
        self._next_log_at = 0.0

    async def step(self) -> float:
        await self._ownership.announce()
        if not self.may_send:
            return _POLL_INTERVAL
        self.refusal, began = None, time.monotonic()
        if not await self._has_work():
            # Reading past many skipped entries is slow, so it is done less often.
            cost = time.monotonic() - began if self._skipped.seqs else 0
            return min(max(self._poll_interval, 4 * cost), SLOW_POLL_INTERVAL)
        # Relays to all brokers of one kind share this lock, since two URLs may name one broker.
        failure = None
        async with self._leadership(self._store, f"relay to {self._backend}") as is_leader:
            try:
                if is_leader:
                    await self._take_turn()
            except Unavailable as error:  # Free the lock first, because other brokers may be up.
                failure = error
        if failure:
            raise failure
        # After a turn, the longer wait lets another broker's relay get the lock.
        return self._poll_interval * (2 if is_leader and self._skipped.foreign else 1)

    async def is_done(self) -> bool:
        return not await self._outbox.has_entries(self._backend, self._skipped.foreign)

    async def _has_work(self) -> bool:
        self._skipped.retry_if_due()
        if await self._outbox.has_entries(self._backend, self._skipped.seqs):
            return True
        self._skipped.note_progress([])
        return False

    async def _take_turn(self) -> None:
        ends_at = time.monotonic() + _TURN
        while page := await self._outbox.read(self._backend, self._skipped.seqs):
            await self._relay([row for row in self._decoded(page) if await self._claim(row)])
            self._skipped.note_progress(page)
            if self._skipped.foreign and time.monotonic() > ends_at:
                return
            self._skipped.retry_if_due()

    def _decoded(self, page: list[OutboxEntry]) -> list[_Row]:
        rows = []
        for entry in page:
            try:
                rows.append(_Row(entry))
            except msgspec.DecodeError as error:
                self._skipped.add(entry.seq)
                self._report(f"Entry {entry.seq}", error)
        return rows

    async def _claim(self, row: _Row) -> bool:
        """Whether to relay the row. If not, it is left to a worker on another broker."""
        if (origin := row.stored.origin) is None:
            return True
        # An app's senders may spell its broker in two ways. If we leave one of its messages to the
        # app's own worker, we must also leave the later ones with that key.
        lane = origin.app, origin.namespace, row.lane
        if lane not in self._skipped.blocked and await self._ownership.is_ours(row.stored):
            return True
        self._skipped.add(row.entry.seq, lane)
        self._skipped.foreign.add(row.entry.seq)
        is_late = time.time() - row.message.envelope.published_at > _LOG_INTERVAL
        if is_late or await self._ownership.broker_of(origin.app) != origin.broker:
            self._warn(
                f"A message of {origin.app} waits in the outbox for a worker on {origin.broker},"
                f" and this one is on {self._url}. Start a worker of {origin.app} with that URL."
            )
        return False

    async def _relay(self, rows: list[_Row]) -> None:
        """Send rows until it is time to delete the sent ones. The next read returns the rest."""
        sent: list[OutboxEntry] = []
        one_target, deadline = False, time.monotonic() + _DELETE_INTERVAL
        while rows and not (sent and time.monotonic() > deadline):
            batch, later = self._next_batch(rows, one_target)
            try:
                refused = await self._send(batch) if batch else {}
            except Unavailable:
                raise
            except PostroadError as error:
                if len({row.target for row in batch}) > 1:
                    one_target = True  # Only one target may be at fault, so try each on its own.
                    continue
                refused = dict.fromkeys(range(len(batch)), error)
            for at, row in enumerate(batch):
                if at in refused:
                    self._note_refusal(row, refused[at])
                else:
                    self._full.discard(row.target)
                    sent.append(row.entry)
            rows = later
        # Deleting comes last. After a crash before it, they are sent again under the same ids.
        if sent:
            await self._outbox.delete(self._backend, sent)

    def _next_batch(self, rows: list[_Row], one_target: bool) -> tuple[list[_Row], list[_Row]]:
        """Split the rows into those to send now and those to send next. Blocked ones are skipped.

        If the broker can refuse one message and store the next, a batch has one row of each lane.
        """
        batch: list[_Row] = []
        later = []
        busy: set[Hashable] = set()
        for row in rows:
            is_apart = one_target and batch and row.target != batch[0].target
            if is_apart or row.lane in busy or row.target in busy:
                later.append(row)
                busy.add(row.lane)
            elif row.lane in self._skipped.blocked or row.target in self._skipped.blocked:
                self._skipped.add(row.entry.seq, row.lane)
            else:
                batch.append(row)
                if row.target in self._full:
                    busy.update((row.lane, row.target))
                elif self._broker.features.partial_sends:
                    busy.add(row.lane)
        return batch, later

    async def _send(self, batch: list[_Row]) -> dict[int, Exception]:
        if new := {queue for row in batch for queue in row.stored.subscriptions} - self._declared:
            await self._broker.declare(list(new), by_sender=True)
            self._declared |= new
        return await self._broker.send([row.message for row in batch])

    def _note_refusal(self, row: _Row, error: Exception) -> None:
        self._skipped.add(row.entry.seq, row.lane)
        if isinstance(error, QueueFull):
            self._skipped.blocked.add(row.target)
            self._full.add(row.target)
        self._report(f"A message for {row.message.destination.name}", error)

    def _report(self, what: str, error: Exception) -> None:
        self.refusal = error
        self._warn(f"{what} stays in the outbox for {self._url}: {error}")

    def _warn(self, text: str) -> None:
        if time.monotonic() >= self._next_log_at:
            self._next_log_at = time.monotonic() + _LOG_INTERVAL
            log.warning("%s", text)
