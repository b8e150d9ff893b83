"""Encoding messages as the fields of stream entries: `meta`, `body`, `lane` and `marks`."""

import hashlib
import re
from functools import lru_cache

import msgspec
from msgspec import Struct

from postroad.core.envelope import Envelope, tid_in


class _EntryMeta(Struct, array_like=True, gc=False):
    """The `meta` field: the envelope without its body.

    It is stored as a JSON array, so new fields may only be added at the end.
    """

    id: str
    name: str
    key: str | None
    tid: str
    parent_id: str | None
    published_at: float
    headers: dict[str, str] | None


class StoredFailure(Struct):
    """The `failure` field of a dead letter."""

    error: str
    traceback: str
    attempts: int


_encode = msgspec.json.Encoder().encode
_decode_meta = msgspec.json.Decoder(_EntryMeta).decode
decode_failure = msgspec.json.Decoder(StoredFailure).decode


def to_meta(envelope: Envelope) -> bytes:
    e = envelope
    return _encode(_EntryMeta(e.id, e.name, e.key, e.tid, e.parent_id, e.published_at, e.headers))


def to_envelope(meta: bytes, body: bytes) -> Envelope:
    try:
        m = _decode_meta(meta)
    except (ValueError, RecursionError):
        return _foreign_envelope(meta, body)
    return Envelope(m.id, m.name, m.key, m.tid, m.parent_id, m.published_at, body, m.headers)


def _foreign_envelope(first_id: bytes, body: bytes) -> Envelope:
    """The envelope for an entry that another program wrote without metadata.

    Everything is derived from the entry's first id and its body, so every attempt gets the same id.
    """
    message_id = hashlib.sha256(first_id + body).hexdigest()[:32]
    added = re.match(rb"([0-9]{1,13})-", first_id)
    published_at = int(added[1]) / 1000 if added else 0.0
    return Envelope(message_id, "", None, tid_in(body) or message_id, None, published_at, body)


def to_lane(key: str | None) -> str:
    """The `lane` field. A key gets a prefix, so that an empty key differs from no key."""
    return "" if key is None else f"={key}"


def to_counters(attempt: int, crashes: int, *, redelivered: bool) -> str:
    """The `marks` field, which counts what has happened to a message so far."""
    return f"{attempt} {crashes} {redelivered:d}"


@lru_cache(256)
def read_counters(marks: bytes) -> tuple[int, int, bool]:
    found = re.fullmatch(rb"([0-9]+) ([0-9]+) ([01])", marks)
    return (int(found[1]), int(found[2]), found[3] == b"1") if found else (1, 0, False)
