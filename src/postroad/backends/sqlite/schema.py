"""Creating and upgrading Postroad's tables in a file."""

import sqlite3
from collections.abc import Iterable, Iterator

from postroad.backends.shared.migrations import load_steps, missing_steps
from postroad.ports.store import Row

STEPS = load_steps(__package__)

HAS_VERSIONS = "SELECT 1 FROM sqlite_master WHERE name = 'postroad_version'"
ADD_VERSIONS = "CREATE TABLE IF NOT EXISTS postroad_version (version INTEGER NOT NULL)"
READ_VERSIONS = "SELECT version FROM postroad_version"


def upgrade(versions: Iterable[Row], path: str) -> Iterator[str]:
    """Yield the statements that bring a file up to date, given the rows of `READ_VERSIONS`.

    They come one at a time because `executescript` would commit the caller's transaction.
    """
    for step in missing_steps(STEPS, [version for (version,) in versions], path):
        statement = ""
        for line in step.sql().splitlines(keepends=True):
            statement += line
            if sqlite3.complete_statement(statement):
                yield statement
                statement = ""
        yield f"INSERT INTO postroad_version VALUES ({step.version})"
