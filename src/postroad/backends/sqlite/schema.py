"""The tables, and their version."""

import sqlite3
from collections.abc import Iterator

from postroad.backends.shared.records import check_version
from postroad.backends.shared.sql import read_sql

VERSION = 1

HAS_VERSION = "SELECT 1 FROM sqlite_master WHERE name = 'postroad_version'"
ADD_VERSION = "CREATE TABLE IF NOT EXISTS postroad_version (version INTEGER NOT NULL)"
READ_VERSION = "SELECT coalesce(max(version), 0) FROM postroad_version"


def upgrade(version: int, path: str) -> Iterator[str]:
    """The statements that a file of this version needs. One by one, as executescript commits."""
    check_version(path, version, VERSION)
    if version == 0:
        statement = ""
        for line in read_sql(__package__, "schema.sql").splitlines(keepends=True):
            statement += line
            if sqlite3.complete_statement(statement):
                yield statement
                statement = ""
