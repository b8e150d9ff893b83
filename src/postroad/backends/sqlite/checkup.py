"""What `doctor` says of a file and its disk."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from postroad.backends.sqlite.file import File
from postroad.ports.broker import Finding

_LARGE_WAL = 64 * 2**20
_LITTLE_ROOM = 100 * 2**20


def check(file: File) -> Iterator[Finding]:
    file.connection()  # Which makes the WAL exist.
    if (size := Path(f"{file.path}-wal").stat().st_size) > _LARGE_WAL:
        yield Finding(
            "warning",
            "long-transaction",
            "A long reader keeps the write-ahead log from being reused, so it grows.",
            f"{file.path}-wal has {size / 2**20:,.0f} MiB.",
            "End the transaction or cursor that some connection leaves open.",
        )
    if (free := shutil.disk_usage(file.path).free) < _LITTLE_ROOM:
        yield Finding(
            "problem",
            "broker-full",
            "The disk is full, or nearly, and then sends and workers stop.",
            f"{free / 2**20:,.0f} MiB are free beside {file.path}.",
            "Make room on it.",
        )
