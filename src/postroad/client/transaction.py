"""`app.transaction(db)`: sends and a dedup record that commit with the user's own writes."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from types import TracebackType
from typing import Any
from urllib.parse import urlencode

import msgspec
from msgspec import Struct

from postroad.backends.sub_queues.layout import route
from postroad.client.connections import Connections
from postroad.client.sessions import session_for
from postroad.core.envelope import Envelope, Outgoing
from postroad.core.errors import ConfigError
from postroad.core.message import handled_message, refuse_in_workflow
from postroad.core.specs import EventSpec, QueueSpec
from postroad.core.urls import BrokerURL
from postroad.ports.records import Conflicts, RecordWrite
from postroad.ports.store import Outbox
from postroad.runtime.callers import Caller, run_sync
from postroad.telemetry.history import HistoryRecorder, Sent

open_transaction: ContextVar["Transaction | None"] = ContextVar(
    "postroad.transaction", default=None
)

_LOCATING_OPTIONS = ("host", "port", "service", "dbname", "db", "profile")
"""The options of a URL that say which broker it is, and that hold no secret."""


class Duplicate(BaseException):
    """Ends a handler whose work is already done. It gets past the user's `except Exception`."""


class Origin(Struct, frozen=True):
    """The app that sent a message, and its broker. The outbox stores it, so it has no password."""

    app: str
    broker: str
    namespace: str
    """The virtual host, database or file name on that broker. Empty if the URL names none."""

    @classmethod
    def of(cls, app: str, url: BrokerURL) -> "Origin":
        query = {name: url.query[name] for name in _LOCATING_OPTIONS if name in url.query}
        # The path of a Redis socket is no namespace, nor is Sentinel's name for the primary.
        path = {"socket": "", "sentinel": url.path.partition("/")[2]}.get(url.variant, url.path)
        namespace = query.get("db") or query.get("dbname") or path.rpartition("/")[2]
        return cls(app, f"{url}?{urlencode(query)}" if query else str(url), namespace)


class OutboxMessage(Struct):
    """A message as the outbox stores it, in JSON. Never remove or rename a field."""

    queue: QueueSpec | None
    event: EventSpec | None
    envelope: Envelope
    due: float | None
    subscriptions: Sequence[QueueSpec]
    """The sending app's own subscriptions to the event, which the relay declares first."""
    origin: Origin | None = None
    """The first release wrote none. Any relay to that kind of broker takes such an entry."""

    def message(self) -> Outgoing:
        destination = self.queue or self.event
        assert destination is not None
        return Outgoing(destination, self.envelope, self.due)


class Transaction:
    """The block of `app.transaction(db)`, for `with` or `async with`. It is a savepoint."""

    def __init__(
        self, get_connections: Callable[[], Connections], db: Any, *, records_once: bool = True
    ) -> None:
        """With `records_once`, the block also marks a `once` handler's message as done."""
        self._records_once = records_once
        self._get_connections = get_connections
        self._session = session_for(db)
        self._is_open = False
        self._sent: dict[HistoryRecorder, list[Sent]] = {}
        # Tasks inside the block may send at once, but a connection runs one statement at a time.
        self._statement_lock = asyncio.Lock() if self._session.is_async else nullcontext()

    def __enter__(self) -> None:
        self._refuse_async("Use `async with app.transaction(db)`.")
        run_sync(self._enter())

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        run_sync(self._exit(error))

    async def __aenter__(self) -> None:
        await self._enter()

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        await self._exit(error)

    async def send(
        self,
        caller: Caller,
        connections: Connections,
        origin: Origin,
        subscriptions: Sequence[QueueSpec],
        message: Outgoing,
    ) -> None:
        """Write the message at once, because the user may commit before the block ends."""
        destination = message.destination
        self._check_caller(caller, connections, destination.name)
        event = destination if isinstance(destination, EventSpec) else None
        queue = destination if isinstance(destination, QueueSpec) else None
        own = [s for s in subscriptions if event and any(e.name == event.name for e in s.events)]
        for each in own:
            if each.start is not None:  # The relay could never declare this, and would be stuck.
                connections.require_log(f"{each.name} has start=, which")
        async with self._statement_lock:
            self._check_open(destination.name)
            if connections.broker_is_store:
                await self._outbox.send(self._session, own, route(message, connections.features))
            else:
                entry = OutboxMessage(queue, event, message.envelope, message.due, own, origin)
                await self._outbox.add(
                    self._session, connections.backend, msgspec.json.encode(entry)
                )

    async def write_records(
        self, caller: Caller, connections: Connections, writes: Sequence[RecordWrite]
    ) -> Conflicts:
        what = writes[0].queue or writes[0].name
        self._check_caller(caller, connections, what)
        async with self._statement_lock:
            self._check_open(what)
            return await self._outbox.write_records(self._session, writes)

    def is_open(self) -> bool:
        return self._is_open

    def add_to_history(self, history: HistoryRecorder | None, message: Outgoing) -> None:
        """Record the send in history when the block ends, unless the block raises."""
        if history is not None:
            record = history.describe(message, in_transaction=True)
            self._sent.setdefault(history, []).append(record)

    async def _enter(self) -> None:
        refuse_in_workflow("app.transaction()")
        connections, session = self._get_connections(), self._session
        self._outbox = outbox = _outbox_of(connections)
        await session.begin()
        if outbox.dialect not in (None, session.dialect) or not await outbox.join(session):
            raise ConfigError(
                "The connection given to app.transaction() is not on the store's database,"
                f" {connections.store_connection.url}. Set POSTROAD_STORE or App(store=...) to the"
                " database that it is on."
            )
        await session.save()
        try:
            await self._record_once()
        except BaseException as error:
            await session.end(error)
            raise
        self._is_open = True
        self._token = open_transaction.set(self)

    async def _record_once(self) -> None:
        message = handled_message.get()
        once = message._once if message and self._records_once else None
        if once and not await self._outbox.record(self._session, once.name, once.keep, once.token):
            once.is_duplicate = True
            raise Duplicate(f"{once.name} has been handled already")

    async def _exit(self, error: BaseException | None) -> None:
        open_transaction.reset(self._token)
        async with self._statement_lock:
            self._is_open = False
            await self._session.end(error)
        sent, self._sent = self._sent, {}
        if error is None:
            for history, records in sent.items():
                history.add(records)

    def _check_caller(self, caller: Caller, connections: Connections, what: str) -> None:
        if not caller.is_async:
            self._refuse_async("Send with `await task.aenqueue()` or `await app.apublish()`.")
        if connections.outbox is not self._outbox:
            raise ConfigError(
                f"{what} belongs to an app with another store, so it cannot join this"
                " transaction. Give both apps the same store, or send it outside the block."
            )

    def _check_open(self, what: str) -> None:
        if not self._is_open:
            raise ConfigError(
                f"{what} was sent by a task or thread that outlived the"
                " app.transaction() block it began in. Wait for it inside the block."
            )

    def _refuse_async(self, remedy: str) -> None:
        if self._session.is_async:
            raise ConfigError(f"The connection given to app.transaction() is async. {remedy}")


def _outbox_of(connections: Connections) -> Outbox:
    connections.require_store("app.transaction()")
    if connections.outbox is None:
        raise ConfigError(
            f"The store {connections.store_connection.url} cannot join a transaction. Set"
            " POSTROAD_STORE or App(store=...) to the SQLite or PostgreSQL database of your data."
        )
    return connections.outbox
