"""Envelopes as SQL rows, which end: id, name, key, tid, parent_id, published_at, headers, body."""

from collections.abc import Iterable
from typing import Any

from postroad.backends.shared.records import decode_headers, to_json
from postroad.core.envelope import Envelope
from postroad.ports.store import Row

PAGE_BYTES = 16 * 2**20


def to_columns(envelope: Envelope) -> tuple[Any, ...]:
    e = envelope
    headers = to_json(e.headers) if e.headers else None
    return e.id, e.name, e.key, e.tid, e.parent_id, e.published_at, headers, e.body


def to_envelope(row: Row) -> Envelope:
    message_id, name, key, tid, parent_id, published_at, headers, body = row[-8:]
    return Envelope(
        message_id,
        name,
        key,
        tid,
        parent_id,
        published_at,
        body,
        headers and decode_headers(headers),
    )


def up_to(budget: int, rows: Iterable[Row]) -> list[Row]:
    """Rows until their bodies have used up the budget, so at least one if there is any."""
    taken = []
    for row in rows:
        taken.append(row)
        budget -= len(row[-1])
        if budget <= 0:
            break
    return taken
