"""The checks that `postroad doctor` runs on a SQLite file and its disk."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from postroad.backends.sqlite.file import SQLiteFile
from postroad.ports.broker import Finding

_MAX_WAL_BYTES = 64 * 2**20
_MIN_FREE_BYTES = 100 * 2**20


def check_health(file: SQLiteFile) -> Iterator[Finding]:
    # Opening the file creates its WAL.
    file.connection()
    if (size := Path(f"{file.path}-wal").stat().st_size) > _MAX_WAL_BYTES:
        yield Finding(
            "warning",
            "long-transaction",
            "A long reader keeps the write-ahead log from being reused, so it grows.",
            f"{file.path}-wal has {size / 2**20:,.0f} MiB.",
            "End the transaction or cursor that some connection leaves open.",
        )
    if (free := shutil.disk_usage(file.path).free) < _MIN_FREE_BYTES:
        yield Finding(
            "problem",
            "broker-full",
            "The disk is full, or nearly, and then sends and workers stop.",
            f"{free / 2**20:,.0f} MiB are free beside {file.path}.",
            "Make room on it.",
        )
