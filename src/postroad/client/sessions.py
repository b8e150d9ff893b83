"""Adapters that let a transaction use the connection of any supported database library.

Their methods are coroutines. Those for a blocking library never suspend, so `run_sync` can run
them without an event loop.
"""

import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from contextlib import closing
from inspect import isawaitable
from typing import Any, TypeVar

from postroad.core.envelope import new_id
from postroad.core.errors import ConfigError
from postroad.ports.store import Dialect, Row
from postroad.runtime import io_thread

T = TypeVar("T")

_DIALECTS: dict[str, Dialect] = {"sqlite": "SQLite", "postgresql": "PostgreSQL"}


class UserSession(ABC):
    """Adapts a user's connection to the store's `Session` interface, and manages one savepoint."""

    dialect: Dialect
    is_async = False

    @abstractmethod
    async def begin(self) -> None:
        """Make sure that a transaction is open, and that the connection is not in autocommit."""

    @abstractmethod
    async def execute(self, sql: str, parameters: Any = ()) -> list[Row]: ...

    async def execute_if_open(self, sql: str, parameters: Any) -> list[Row]:
        """After the block: run a query only if the connection is still in a transaction."""
        return await self.execute(sql, parameters) if self._in_transaction() else []

    @abstractmethod
    def _in_transaction(self) -> bool: ...

    @abstractmethod
    async def save(self) -> None:
        """Set a savepoint."""

    @abstractmethod
    async def end(self, error: BaseException | None) -> None:
        """Release the savepoint. If there was an error, roll back to it first."""

    async def on_io_thread(self, work: Coroutine[Any, Any, T]) -> T:
        return await io_thread.arun(work) if self.is_async else io_thread.run(work)


class _Driver(UserSession):
    """A plain driver connection, on which savepoints are SQL statements."""

    def __init__(self, db: Any) -> None:
        self._db = db
        self._savepoint = f"postroad_{new_id()}"

    async def save(self) -> None:
        await self.execute(f"SAVEPOINT {self._savepoint}")

    async def end(self, error: BaseException | None) -> None:
        if not self._in_transaction():  # The user committed or rolled back inside the block.
            return
        try:
            if error is not None:
                await self.execute(f"ROLLBACK TO {self._savepoint}")
            await self.execute(f"RELEASE {self._savepoint}")
        except Exception as failure:
            if error is not None:  # The block's own exception says more than this one.
                return
            if self._savepoint not in str(failure):
                raise
            raise ConfigError(
                "The transaction was ended inside app.transaction(db), and another begun."
                " Use one block for each transaction, and commit last."
            ) from failure


class _SQLite(_Driver):
    dialect = "SQLite"

    def _in_transaction(self) -> bool:
        return bool(self._db.in_transaction)

    async def begin(self) -> None:
        if _needs_begin(self._db):
            self._db.execute("BEGIN IMMEDIATE")

    async def execute(self, sql: str, parameters: Any = ()) -> list[Row]:
        with closing(sqlite3.Cursor(self._db)) as cursor:  # This avoids the user's row factory.
            return cursor.execute(sql, parameters).fetchall()


class _Psycopg(_Driver):
    dialect = "PostgreSQL"

    def __init__(self, db: Any) -> None:
        import psycopg

        super().__init__(db)
        self.is_async = isinstance(db, psycopg.AsyncConnection)
        cursor: Any = psycopg.AsyncCursor if self.is_async else psycopg.Cursor
        self._cursor = cursor(db, row_factory=psycopg.rows.tuple_row)

    def _in_transaction(self) -> bool:
        return self._db.info.transaction_status.name in ("INTRANS", "INERROR")

    async def begin(self) -> None:
        if self._db.autocommit and not self._in_transaction():
            raise _autocommit_error("with db.transaction()")

    async def execute(self, sql: str, parameters: Any = ()) -> list[Row]:
        cursor = self._cursor
        await _result(cursor.execute(sql.replace("?", "%s"), parameters or None, prepare=False))
        return await _result(cursor.fetchall()) if cursor.description else []


class _Asyncpg(_Driver):
    dialect = "PostgreSQL"
    is_async = True

    def _in_transaction(self) -> bool:
        return bool(self._db.is_in_transaction())

    async def begin(self) -> None:
        if not self._in_transaction():
            raise _autocommit_error("async with db.transaction()")

    async def execute(self, sql: str, parameters: Any = ()) -> list[Row]:
        if self._savepoint in sql:  # This keeps one-off SQL out of the statement cache.
            await self._db.execute(sql)
            return []
        return list(await self._db.fetch(sql.replace("?", "$1"), *parameters))


class _SQLAlchemy(UserSession):
    """A SQLAlchemy session or connection.

    It uses SQLAlchemy's own savepoints, so that a session also forgets a failed block's objects.
    """

    def __init__(self, db: Any) -> None:
        self._db = db() if hasattr(db, "registry") else db  # A scoped session.
        self.is_async = hasattr(self._db, "run_sync")

    async def begin(self) -> None:
        await self._call(self._begin)

    async def execute(self, sql: str, parameters: Any = ()) -> list[Row]:
        return await self._call(lambda db: self._run(_connection(db), sql, parameters))

    async def execute_if_open(self, sql: str, parameters: Any) -> list[Row]:
        # A session would begin another transaction, so this uses the connection that it had.
        if not self._in_transaction():
            return []
        return await self._call(lambda _: self._run(self._connection, sql, parameters))

    def _in_transaction(self) -> bool:
        return bool(self._connection.in_transaction())

    def _run(self, connection: Any, sql: str, parameters: Any) -> list[Row]:
        result = connection.exec_driver_sql(sql.replace("?", self._placeholder), parameters)
        return list(result) if result.returns_rows else []

    async def save(self) -> None:
        self._nested = await self._call(lambda db: db.begin_nested().__enter__())

    async def end(self, error: BaseException | None) -> None:
        await self._call(lambda _: _exit(self._nested, error))

    def _begin(self, db: Any) -> None:
        connection = self._connection = _connection(db)
        self.dialect = _dialect(connection.dialect.name)
        self._placeholder = {"qmark": "?", "numeric_dollar": "$1"}.get(
            connection.dialect.paramstyle, "%s"
        )
        if not connection.in_transaction():
            connection.begin()
        if self.dialect == "PostgreSQL" and connection.connection.dbapi_connection.autocommit:
            raise _autocommit_error('an engine without isolation_level="AUTOCOMMIT"')
        if self.dialect == "SQLite" and _needs_begin(connection.connection.driver_connection):
            connection.exec_driver_sql("BEGIN IMMEDIATE")

    async def _call(self, work: Callable[[Any], T]) -> T:
        return await self._db.run_sync(work) if self.is_async else work(self._db)


class _Django(UserSession):
    """Django's connection, on which a savepoint is a nested `atomic()`."""

    def __init__(self, db: Any) -> None:
        self._db = db
        self.dialect = _dialect(db.vendor)
        self.on_commit = db.on_commit

    def _in_transaction(self) -> bool:
        return bool(self._db.in_atomic_block)

    async def begin(self) -> None:
        if not self._in_transaction():
            raise _autocommit_error("with transaction.atomic()")

    async def execute(self, sql: str, parameters: Any = ()) -> list[Row]:
        if self.dialect == "SQLite":  # Django's cursor would not take SQLite's own parameters.
            return await _SQLite(self._db.connection).execute(sql, parameters)
        with self._db.cursor() as cursor:
            cursor.execute(sql.replace("?", "%s"), parameters)
            return list(cursor.fetchall()) if cursor.description else []

    async def save(self) -> None:
        from django.db import transaction

        self._atomic = transaction.atomic(using=self._db.alias)
        self._atomic.__enter__()

    async def end(self, error: BaseException | None) -> None:
        _exit(self._atomic, error)


def session_for(db: Any) -> UserSession:
    """The adapter for a connection. Libraries are told apart by name, so that none is imported."""
    libraries = {cls.__module__.partition(".")[0] for cls in type(db).__mro__}
    kinds: dict[str, tuple[str, Callable[[Any], UserSession]]] = {
        "sqlite3": ("in_transaction", _SQLite),
        "psycopg": ("autocommit", _Psycopg),
        "asyncpg": ("is_in_transaction", _Asyncpg),
        "sqlalchemy": ("begin_nested", _SQLAlchemy),
        "django": ("in_atomic_block", _Django),
    }
    for library, (attribute, kind) in kinds.items():
        if library in libraries and hasattr(db, attribute):
            return kind(db)
    raise ConfigError(
        f"app.transaction() cannot join a {type(db).__module__}.{type(db).__name__}. Pass a"
        " sqlite3, psycopg or asyncpg connection, a SQLAlchemy session or connection, or Django's"
        " connection."
    )


def _needs_begin(db: Any) -> bool:
    """Whether we must send BEGIN. sqlite3 would do so only at a write, not at our savepoint."""
    if db.in_transaction:
        return False
    if db.isolation_level is None or getattr(db, "autocommit", None) is True:
        raise _autocommit_error('db.execute("BEGIN IMMEDIATE")')
    return True


def _autocommit_error(remedy: str) -> ConfigError:
    return ConfigError(
        "The connection given to app.transaction() would commit each statement by itself. Open a"
        f" transaction first: {remedy}."
    )


def _dialect(name: str) -> Dialect:
    if name not in _DIALECTS:
        raise ConfigError(f"app.transaction() works on SQLite and PostgreSQL, and not on {name}.")
    return _DIALECTS[name]


def _connection(db: Any) -> Any:
    return db if hasattr(db, "exec_driver_sql") else db.connection()


def _exit(manager: Any, error: BaseException | None) -> None:
    if error is None:
        manager.__exit__(None, None, None)
    else:
        manager.__exit__(type(error), error, error.__traceback__)


async def _result(value: Any) -> Any:
    return await value if isawaitable(value) else value
