"""One SQLite file: opening it, its write lock and its checkpoints. All blocking."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from postroad.backends.sqlite import schema
from postroad.core.errors import ConfigError, PostroadError, QueueFull, Unavailable

_OLDEST_SQLITE = (3, 35)
_WAL_LIMIT = 4 * 2**20
_BUSY_TIMEOUT = 0.01
"""Short, and retried by the caller: SQLite's own waits grow to 100 ms, which starves a writer."""


class File:
    def __init__(self, path: str) -> None:
        self.path = path
        self._db: sqlite3.Connection | None = None
        self._inode: int | None = None
        self._seen_version: int | None = None

    def connection(self) -> sqlite3.Connection:
        # Writing on to a file that was deleted or replaced would lose all that we write.
        if self._db is None or _inode(self.path) != self._inode:
            self.close()
            self._db = self._open()
            self._inode = _inode(self.path)
        return self._db

    @contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        db = self.connection()
        with _transaction(db):
            yield db
        with suppress(OSError, sqlite3.OperationalError):  # The commit stands; try next time.
            if os.stat(f"{self.path}-wal").st_size > _WAL_LIMIT:  # noqa: PTH116
                self.checkpoint()

    def checkpoint(self) -> None:
        # Before 3.51.3 a checkpoint beside a commit can corrupt the file (the WAL-reset bug). So
        # none is automatic: a second connection makes them while the first holds the write lock.
        with _transaction(self.connection()), closing(self._connect()) as second:
            second.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()

    def has_changed(self) -> bool:
        """Whether another connection has committed since the last look."""
        seen = self._seen_version
        (self._seen_version,) = self.connection().execute("PRAGMA data_version").fetchone()
        return bool(self._seen_version != seen)

    def close(self) -> None:
        if self._db is not None:
            self._db.close()
        self._db = self._seen_version = None

    def explain(self, error: sqlite3.Error) -> PostroadError:
        """The error in the ports' terms."""
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code == sqlite3.SQLITE_BUSY:
            return Unavailable(f"Another connection keeps a write transaction open on {self.path}.")
        if code == sqlite3.SQLITE_FULL:
            return QueueFull(f"The disk that holds {self.path} is full. Make room on it.")
        if code in (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT):
            return ConfigError(f"{self.path} is not a sound SQLite database. Name another file.")
        if code in (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY, sqlite3.SQLITE_PERM):
            return ConfigError(
                f"{self.path} cannot be opened for writing. Check that {Path(self.path).parent}"
                " exists, and that this user may write to the folder and the file."
            )
        return Unavailable(f"{self.path} cannot be read or written: {error}.")

    def _connect(self) -> sqlite3.Connection:
        db = sqlite3.connect(
            self.path, timeout=_BUSY_TIMEOUT, isolation_level=None, check_same_thread=False
        )
        try:
            db.execute("PRAGMA synchronous = FULL")
        except BaseException:
            db.close()
            raise
        return db

    def _open(self) -> sqlite3.Connection:
        if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
            raise ConfigError(
                f"This Python has SQLite {sqlite3.sqlite_version}, and Postroad needs 3.35 or"
                " later. Upgrade it, or use another broker."
            )
        db = self._connect()
        try:
            if not db.execute("PRAGMA page_count").fetchone()[0]:
                db.execute("PRAGMA auto_vacuum = INCREMENTAL")
            db.execute("PRAGMA journal_mode = WAL").fetchall()
            db.execute("PRAGMA wal_autocheckpoint = 0").fetchall()
            db.execute(f"PRAGMA journal_size_limit = {_WAL_LIMIT}").fetchall()
            db.execute("PRAGMA temp_store = MEMORY")
            db.execute("PRAGMA secure_delete = FAST").fetchall()
            if _version(db) != schema.VERSION:
                with _transaction(db):
                    db.execute(schema.ADD_VERSION)
                    for statement in schema.upgrade(_version(db), self.path):
                        db.execute(statement)
        except BaseException:
            db.close()
            raise
        return db


def _version(db: sqlite3.Connection) -> int:
    if not db.execute(schema.HAS_VERSION).fetchall():
        return 0
    return int(db.execute(schema.READ_VERSION).fetchall()[0][0])


@contextmanager
def _transaction(db: sqlite3.Connection) -> Iterator[None]:
    # IMMEDIATE waits for the lock, where upgrading a read would fail at once.
    db.execute("BEGIN IMMEDIATE")
    try:
        yield
        db.commit()
    finally:
        db.rollback()


def _inode(path: str) -> int | None:
    try:
        return os.stat(path).st_ino  # noqa: PTH116
    except OSError:
        return None
