"""Django's connections: joining their transactions, and closing old ones around handlers."""

import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    ExitStack,
    asynccontextmanager,
    contextmanager,
    nullcontext,
)
from typing import Any

from asgiref.sync import ThreadSensitiveContext, sync_to_async
from django.core.signals import request_started
from django.db import DEFAULT_DB_ALIAS, DatabaseError, close_old_connections, connections

from postroad.client.registry import Registry
from postroad.client.transaction import Transaction
from postroad.core.errors import ConfigError
from postroad.core.message import Message
from postroad.integrations.django._guard import USE_THE_KIT, is_testing
from postroad.worker.bridge import is_inline

_CONNECTION_LIMIT = """
SELECT current_setting('max_connections')::int
     - current_setting('superuser_reserved_connections')::int
"""

_request = threading.local()
"""Django sends a request's signals on the thread that runs its sync view, also under ASGI."""


def join_atomic(registry: Registry) -> AbstractContextManager[None] | None:
    """A block in which sends join the open `atomic()`, or None if there is none."""
    atomic = [db for db in connections.all(initialized_only=True) if _open_blocks(db)]
    atomic = [db for db in atomic if db.alias == DEFAULT_DB_ALIAS or not _only_per_request(db)]
    if len(atomic) > 1:
        aliases = " and ".join(repr(db.alias) for db in atomic)
        raise ConfigError(
            f"A send inside atomic() joins that transaction, but {aliases} each have one open, and"
            " it can join only one. Choose the store's with app.transaction(connection), or send"
            " after the commits with transaction.on_commit()."
        )
    return _joined(registry, atomic[0]) if atomic else None


def _open_blocks(db: Any) -> int:
    # TestCase wraps each test in atomic(). Those blocks do not count, as in `atomic(durable=True)`.
    return sum(not block._from_testcase for block in db.atomic_blocks)


def _only_per_request(db: Any) -> bool:
    """Whether the database's only open block is the one that `ATOMIC_REQUESTS` puts around a view.

    The user cannot send outside that block: even the default database's `on_commit` runs inside it.
    """
    is_in_request = getattr(_request, "is_open", False)
    return bool(is_in_request and db.settings_dict["ATOMIC_REQUESTS"] and _open_blocks(db) == 1)


def note_request(signal: object, **_: object) -> None:
    """Receives `request_started` and `request_finished`."""
    _request.is_open = signal is request_started


@contextmanager
def _joined(registry: Registry, db: Any) -> Iterator[None]:
    with ExitStack() as stack:
        try:
            # No `once` record is written, because the handler may have more to do after this block.
            stack.enter_context(Transaction(registry.connections, db, records_once=False))
        except ConfigError as error:
            if is_testing() and Registry.producer_override is None:
                raise ConfigError(
                    f"This test's database is not the app's store, so a send cannot join atomic()."
                    f" {USE_THE_KIT}"
                ) from error
            raise ConfigError(
                "A send inside atomic() joins that transaction, so the app's store must be Django's"
                f" {db.alias} database. Make it that, or send after the commit with"
                f" transaction.on_commit(send, using={db.alias!r}). {error}"
            ) from None
        yield


def connection_limit() -> int | None:
    """How many connections the default database allows, if each call opens one of its own."""
    db = connections.create_connection(DEFAULT_DB_ALIAS)
    if db.vendor != "postgresql" or db.settings_dict["OPTIONS"].get("pool"):
        return None
    try:
        with db.cursor() as cursor:
            cursor.execute(_CONNECTION_LIMIT)
            return int(cursor.fetchone()[0])
    except DatabaseError:  # The handlers will meet the same error, and report it.
        return None
    finally:
        db.close()


def manage_connections(
    registry: Registry, message: Message
) -> AbstractContextManager[None] | AbstractAsyncContextManager[None]:
    """Treat a handler's call as Django treats a request."""
    if is_inline.get():  # The connections are the test's, and closing would end its transaction.
        return nullcontext()
    return _around_async() if registry.handlers[message.queue].is_async else _around_sync()


@contextmanager
def _around_sync() -> Iterator[None]:
    close_old_connections()
    try:
        yield
    finally:
        close_old_connections()


@asynccontextmanager
async def _around_async() -> AsyncIterator[None]:
    # Each call's queries get their own thread. Otherwise one call would close another's connection.
    async with ThreadSensitiveContext():
        try:
            yield
        finally:
            await sync_to_async(_close_connections)()


def _close_connections() -> None:
    for db in connections.all(initialized_only=True):
        if not db.in_atomic_block:  # An async TestCase runs this on the test's own thread.
            db.close()
