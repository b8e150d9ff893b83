"""Opening a SQLite file, taking its write lock and checkpointing it."""

import os
import sqlite3
import weakref
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from postroad.backends.sqlite import schema
from postroad.core.errors import ConfigError, MissingDatabase, PostroadError, QueueFull, Unavailable
from postroad.runtime import native

_MIN_SQLITE_VERSION = (3, 35)
_WAL_LIMIT = 4 * 2**20
_BUSY_TIMEOUT = 0.01
"""Kept short, and the caller retries. SQLite's own waits grow to 100 ms and starve a writer."""


class SQLiteFile:
    """One connection to the file, opened on demand. Every method blocks."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._db: sqlite3.Connection | None = None
        self._inode: int | None = None
        self._seen_version: int | None = None
        self.in_use = native.RLock()
        """Hold this while using the connection, so that a fork does not close it meanwhile. It is
        reentrant, because a signal handler may fork while its thread holds it."""
        _files.add(self)

    @property
    def is_open(self) -> bool:
        return self._db is not None

    def connection(self) -> sqlite3.Connection:
        # Reopen if the file was deleted or replaced. Writes to the old file would be lost.
        if self._db is None or _inode(self.path) != self._inode:
            self.close()
            self._db = self._open()
            self._inode = _inode(self.path)
        return self._db

    def require_existing(self) -> None:
        """Raise unless the file has Postroad's tables. Opening it as usual would create them."""
        inode = _inode(self.path)
        if self._db is not None and inode == self._inode:
            return
        if inode is not None:
            with closing(self._connect()) as db:
                if db.execute("PRAGMA table_info(postroad_messages)").fetchall():
                    return
        if not (folder := Path(self.path).parent).is_dir():  # No worker could create the file.
            raise ConfigError(
                f"The folder {folder} of the SQLite file {self.path} does not exist. Check the URL,"
                " or create the folder."
            )
        problem = "does not exist" if inode is None else "has none of Postroad's tables"
        raise MissingDatabase(
            f"The SQLite file {self.path} {problem}. Check the URL, and the working folder if its"
            " path is relative. If both are right, start a worker or send a message first."
        )

    @contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        """A write transaction, followed by a checkpoint if the WAL has grown too large."""
        db = self.connection()
        with _transaction(db):
            yield db
        # The commit has succeeded. A checkpoint that fails is tried again after the next one.
        if self.needs_checkpoint():
            with suppress(sqlite3.OperationalError):
                self.checkpoint()

    def needs_checkpoint(self) -> bool:
        try:
            return os.stat(f"{self.path}-wal").st_size > _WAL_LIMIT  # noqa: PTH116
        except OSError:
            return False

    def checkpoint(self) -> None:
        # Before SQLite 3.51.3, a checkpoint that overlaps a commit can corrupt the file (the
        # WAL-reset bug). So automatic checkpoints are off, and a second connection checkpoints
        # while the first one holds the write lock.
        with _transaction(self.connection()), closing(self._connect()) as second:
            second.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()

    def has_changed(self) -> bool:
        """Whether another connection has committed since the previous call."""
        seen = self._seen_version
        (self._seen_version,) = self.connection().execute("PRAGMA data_version").fetchone()
        return bool(self._seen_version != seen)

    def close(self) -> None:
        if self._db is not None:
            self._db.close()
        self._db = self._seen_version = None

    def translate_error(self, error: sqlite3.Error) -> PostroadError:
        """The Postroad error that stands for an error of SQLite."""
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
        if sqlite3.sqlite_version_info < _MIN_SQLITE_VERSION:
            raise ConfigError(
                f"This Python uses SQLite {sqlite3.sqlite_version}, and Postroad needs 3.35 or"
                " later. Upgrade the system's SQLite library, or use another broker."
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
            if any(schema.upgrade(_versions(db), self.path)):
                with _transaction(db):
                    db.execute(schema.ADD_VERSIONS)
                    for statement in schema.upgrade(_versions(db), self.path):
                        db.execute(statement)
        except BaseException:
            db.close()
            raise
        return db


def _versions(db: sqlite3.Connection) -> list[tuple[int]]:
    if not db.execute(schema.HAS_VERSIONS).fetchall():
        return []
    return db.execute(schema.READ_VERSIONS).fetchall()


@contextmanager
def _transaction(db: sqlite3.Connection) -> Iterator[None]:
    # BEGIN IMMEDIATE waits for the write lock. A read transaction that goes on to write would fail
    # at once if the lock were taken.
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


# SQLite tracks its file locks for the whole process. A forked child would inherit that record but
# not the locks, which would make even its new connections unsafe. So every connection is closed
# before a fork, and is reopened on its next use.
_files: weakref.WeakSet[SQLiteFile] = weakref.WeakSet()
_forking = native.Lock()
_paused: list[SQLiteFile] = []


def _before_fork() -> None:
    _forking.acquire()
    _paused.extend(_files)
    for file in _paused:
        file.in_use.acquire()
        file.close()


def _after_fork() -> None:
    while _paused:
        _paused.pop().in_use.release()
    _forking.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )
