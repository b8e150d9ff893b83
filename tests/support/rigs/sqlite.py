"""A SQLite file for each test."""

import sqlite3
from contextlib import closing, contextmanager

from tests.support.rig import Rig

_WRITES = ["INSERT ON postroad_messages", "INSERT ON postroad_dead", "INSERT ON postroad_log"]
_WRITES += ["UPDATE OF attempt ON postroad_messages"]


class Server:
    """SQLite has no server, so this only names the file."""

    @contextmanager
    def rig(self, folder):
        yield SQLiteRig(folder / "broker.db")

    def stop(self):
        pass


class SQLiteRig(Rig):
    def __init__(self, path):
        self.path = path
        self.url = f"sqlite:///{path}"

    def connect(self):
        return closing(sqlite3.connect(self.path, timeout=30, isolation_level=None))

    def query(self, sql):
        with self.connect() as db:
            return db.execute(sql).fetchall()

    @contextmanager
    def locked(self):
        with self.connect() as db:
            db.execute("BEGIN IMMEDIATE")
            yield

    safe_to_freeze = locked

    @contextmanager
    def refusing_writes(self):
        for n, write in enumerate(_WRITES):
            self.query(f"CREATE TRIGGER no{n} BEFORE {write} BEGIN SELECT RAISE(FAIL, 'no'); END")
        yield
        for n in range(len(_WRITES)):
            self.query(f"DROP TRIGGER no{n}")
