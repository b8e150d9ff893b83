"""Envelopes as the fields of stream entries."""

import hashlib
import re
from functools import lru_cache

import msgspec
from msgspec import Struct

from postroad.core.envelope import Envelope, tid_in


class _Meta(Struct, array_like=True, gc=False):
    """Stored as a JSON array, so fields are only ever added, at the end."""

    id: str
    name: str
    key: str | None
    tid: str
    parent_id: str | None
    published_at: float
    headers: dict[str, str] | None


class Failure(Struct):
    error: str
    traceback: str
    attempts: int


_encode = msgspec.json.Encoder().encode
_decode_meta = msgspec.json.Decoder(_Meta).decode
decode_failure = msgspec.json.Decoder(Failure).decode


def to_meta(envelope: Envelope) -> bytes:
    e = envelope
    return _encode(_Meta(e.id, e.name, e.key, e.tid, e.parent_id, e.published_at, e.headers))


def to_envelope(meta: bytes, body: bytes) -> Envelope:
    try:
        m = _decode_meta(meta)
    except (ValueError, RecursionError):
        return _foreign(meta, body)
    return Envelope(m.id, m.name, m.key, m.tid, m.parent_id, m.published_at, body, m.headers)


def _foreign(first_id: bytes, body: bytes) -> Envelope:
    """All is derived from the entry, so that each attempt finds the same."""
    message_id = hashlib.sha256(first_id + body).hexdigest()[:32]
    added = re.match(rb"([0-9]{1,13})-", first_id)
    published_at = int(added[1]) / 1000 if added else 0.0
    return Envelope(message_id, "", None, tid_in(body) or message_id, None, published_at, body)


def to_lane(key: str | None) -> str:
    """The empty text is a key too, so it cannot stand for none."""
    return "" if key is None else f"={key}"


def to_marks(attempt: int, crashes: int, *, redelivered: bool) -> str:
    return f"{attempt} {crashes} {redelivered:d}"


@lru_cache(256)
def read_marks(marks: bytes) -> tuple[int, int, bool]:
    found = re.fullmatch(rb"([0-9]+) ([0-9]+) ([01])", marks)
    return (int(found[1]), int(found[2]), found[3] == b"1") if found else (1, 0, False)
