"""Creating Postroad's tables in a file, and reading their format version."""

import sqlite3
from collections.abc import Iterator

from postroad.backends.shared.records import check_version
from postroad.backends.shared.sql import read_sql

VERSION = 1

HAS_VERSION = "SELECT 1 FROM sqlite_master WHERE name = 'postroad_version'"
ADD_VERSION = "CREATE TABLE IF NOT EXISTS postroad_version (version INTEGER NOT NULL)"
READ_VERSION = "SELECT coalesce(max(version), 0) FROM postroad_version"


def upgrade(version: int, path: str) -> Iterator[str]:
    """Yield the statements that bring a file of this version up to date.

    They come one at a time because `executescript` would commit the caller's transaction.
    """
    check_version(path, version, VERSION)
    if version == 0:
        statement = ""
        for line in read_sql(__package__, "schema.sql").splitlines(keepends=True):
            statement += line
            if sqlite3.complete_statement(statement):
                yield statement
                statement = ""
