"""What the SQLite and PostgreSQL backends share: statement files, and envelopes as rows."""

import re
from collections import defaultdict
from collections.abc import Iterable
from importlib.resources import files
from typing import Any

from postroad.backends.shared.records import decode_headers, to_json
from postroad.core.envelope import Delivery, Envelope, StoredLetter
from postroad.ports.broker import MessageState, QueuedMessage
from postroad.ports.store import Row

PAGE_BYTES = 16 * 2**20
"""One read stops adding rows once their bodies reach this size."""
CLAIM_BYTES = 4 * 2**20
"""The same for a claim. It is smaller because the client library holds several copies of what it
reads, while the worker holds its other messages too."""


def read_sql(package: str, filename: str) -> str:
    return (files(package) / "sql" / filename).read_text("utf-8")


def load_statements(package: str, filename: str) -> dict[str, str]:
    """The statements of a file by name. Each one follows a line `-- name: its_name`."""
    _, *parts = re.split(r"^-- name: (\w+)\n", read_sql(package, filename), flags=re.MULTILINE)
    return dict(zip(parts[::2], map(str.strip, parts[1::2]), strict=True))


def to_columns(envelope: Envelope) -> tuple[Any, ...]:
    """The eight columns with which every row that holds a message ends."""
    e = envelope
    headers = to_json(e.headers) if e.headers else None
    return e.id, e.name, e.key, e.tid, e.parent_id, e.published_at, headers, e.body


def to_envelope(row: Row) -> Envelope:
    message_id, name, key, tid, parent_id, published_at, headers, body = row[-8:]
    headers = headers and decode_headers(headers)
    return Envelope(message_id, name, key, tid, parent_id, published_at, body, headers)


def take_page(rows: Iterable[Row], max_bytes: int = PAGE_BYTES) -> list[Row]:
    """Take rows until their bodies reach `max_bytes`. The first row is taken whatever its size."""
    page = []
    for row in rows:
        page.append(row)
        max_bytes -= len(row[-1])
        if max_bytes <= 0:
            break
    return page


def to_dead_letter(row: Row) -> StoredLetter:
    seq, error, traceback, attempts, failed_at = row[:5]
    return StoredLetter(to_envelope(row), error, traceback, attempts, failed_at, receipt=seq)


def to_queued(row: Row, state: MessageState) -> QueuedMessage:
    due, attempt = row[-10:-8]
    return QueuedMessage(to_envelope(row), state, attempt, due if state == "delayed" else None)


def seqs_by_claim(deliveries: Iterable[Delivery]) -> dict[tuple[str, int], list[int]]:
    """Group leased rows by their queue and lease token, so that one statement covers each group."""
    claims = defaultdict(list)
    for delivery in deliveries:
        if delivery.receipt is not None:
            seq, lease = delivery.receipt
            claims[delivery.queue, lease].append(seq)
    return claims
