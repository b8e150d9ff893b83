"""Messages as brokers carry them, and the limits on them."""

import math
import re
import time
from itertools import accumulate
from typing import Any

import msgspec
from msgspec import Struct

from postroad.core.errors import ConfigError, InvalidPayload
from postroad.core.results.record import Send
from postroad.core.rng import rng
from postroad.core.specs import EventSpec, QueueSpec
from postroad.core.text import brief

MAX_BODY_BYTES = 15 * 2**20
MAX_DEPTH = 200
"""How deeply the arrays and objects of a JSON body may nest."""
MAX_LABEL_BYTES = 255
"""The limit for a label: a message id, a TID or a key."""
MAX_HEADER_BYTES = 4_096
"""The limit for each header that describes a payload. SQS has room for 16 KiB of metadata."""


class Envelope(Struct, gc=False):
    """A message's body and metadata. It stays the same from the send to the last attempt."""

    id: str
    name: str
    """The task's or event's name. It is empty if a producer other than Postroad gave none."""
    key: str | None
    tid: str
    """The transaction id (TID). Every message that a handler sends inherits it, so it identifies a
    whole flow of messages."""
    parent_id: str | None
    """The id of the message whose handler sent this one."""
    published_at: float
    body: bytes
    headers: dict[str, str] | None = None
    """Optional metadata, such as W3C `traceparent`. Backends carry it unchanged."""

    def add_headers(self, headers: dict[str, str]) -> None:
        if headers:
            self.headers = (self.headers or {}) | headers


NOT_BEFORE = "notbefore"
"""The header that tells a worker when a delayed message became due."""
_is_time = re.compile("[0-9]{1,15}").fullmatch


def ready_at(envelope: Envelope) -> float:
    """The earliest time at which the first attempt could have been delivered."""
    if envelope.headers and (due := envelope.headers.get(NOT_BEFORE)) and _is_time(due):
        return max(int(due) / 1_000, envelope.published_at)
    return envelope.published_at


SCHEDULE = "schedule"
"""The header that marks a tick of a stored schedule."""
EXPIRES_AT = "expiresat"
"""The header with the time, in milliseconds, after which no attempt at the message may start."""


def expires_at(envelope: Envelope, default: float | None) -> float:
    """When the message expires, or infinity. Without the header, it lasts `default` seconds."""
    if envelope.headers and (at := envelope.headers.get(EXPIRES_AT)) and _is_time(at):
        return int(at) / 1_000
    return math.inf if default is None else ready_at(envelope) + default


class Outgoing(Struct, gc=False):
    """A message on its way to the broker, with the queue or event that it is for."""

    destination: QueueSpec | EventSpec
    envelope: Envelope
    due: float | None = None
    """The earliest moment to deliver it, by this machine's clock."""
    send: Send | None = None
    """Set if the message needs a record, because its task has `keep_result`."""
    once_value: str | None = None
    """The value of its task's `once` field, by which history finds the message."""


class Delivery(Struct, eq=False, gc=False):
    """A message as one consumer received it, for one attempt."""

    queue: str
    envelope: Envelope
    attempt: int
    crashes: int
    """How many workers died while holding the message, since its last finished attempt."""
    redelivered: bool
    receipt: Any
    """What the backend needs to settle this delivery. None with `ack="before"`, where the message
    was acked on receipt."""


class StoredLetter(Struct):
    """A message that was given up, with the error of its last attempt."""

    envelope: Envelope
    error: str
    traceback: str
    attempts: int
    failed_at: float
    receipt: Any
    """What the backend needs to redrive or discard this dead letter."""


def new_id() -> str:
    """32 hex digits, like a W3C trace id: 48 bits of milliseconds, then 80 random ones."""
    return (time.time_ns() // 1_000_000 << 80 | rng.getrandbits(80)).to_bytes(16).hex()


def is_label(value: object) -> bool:
    """Whether every broker can carry this as an id or a TID."""
    return (
        isinstance(value, str)
        and value.isprintable()
        and 0 < len(value.encode()) <= MAX_LABEL_BYTES
    )


def check_label(what: str, value: str) -> str:
    if not is_label(value):
        raise ConfigError(
            f"{brief(value)} cannot be {what}. Give a str of 1 to {MAX_LABEL_BYTES} bytes"
            " without control characters."
        )
    return value


def to_key(field: str, value: object) -> str | None:
    """The ordering key for a field's JSON value. Producers in any language get the same one."""
    if value is None:
        return None
    if isinstance(value, float) and value.is_integer():  # Spreadsheets write 12 as 12.0.
        value = int(value)
    if isinstance(value, str | int | float):
        key = value if isinstance(value, str) else msgspec.json.encode(value).decode()
        if "\0" not in key and len(key.encode()) <= MAX_LABEL_BYTES:
            return key
    raise InvalidPayload(
        f"{field}={brief(value)} cannot be a key. A key is a number, or text of at most"
        f" {MAX_LABEL_BYTES} bytes without NUL. Use a field that holds an id."
    )


class _ForeignBody(Struct):
    """The one field that is read from a body which a producer other than Postroad sent."""

    tid: str | int = ""


def tid_in(body: bytes) -> str | None:
    """The TID that a producer other than Postroad put in its body, if any."""
    try:
        tid = str(msgspec.json.decode(body, type=_ForeignBody).tid)
    except (ValueError, RecursionError):
        return None
    return tid if is_label(tid) else None


def check_body(name: str, body: bytes, limit: int = MAX_BODY_BYTES) -> None:
    """Raise `InvalidPayload` if a JSON body is too large or nests too deeply."""
    if len(body) > limit:
        raise too_large(name, f"{len(body):,}", limit)
    if len(body) > 2 * MAX_DEPTH and _nests_too_deeply(body):
        raise too_deep(name)


_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # As signed bytes, +1 and -1.
_SCAN_BYTES = 2**16


def _nests_too_deeply(body: bytes) -> bool:
    if body.count(b"[") + body.count(b"{") <= MAX_DEPTH:
        return False
    # Once the escapes are gone, every quote starts or ends a string.
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    structure = unescaped.translate(_DEPTH_STEPS, _NOT_STRUCTURE).replace(b'""', b"")
    depth = in_string = 0
    for start in range(0, len(structure), _SCAN_BYTES):  # In pieces, to bound the memory used.
        pieces = structure[start : start + _SCAN_BYTES].split(b'"')
        steps = memoryview(b"".join(pieces[in_string::2])).cast("b")
        depths = list(accumulate(steps, initial=depth))
        if max(depths) > MAX_DEPTH:
            return True
        depth, in_string = depths[-1], (in_string + len(pieces) - 1) % 2
    return False


def too_large(name: str, size: str, limit: int) -> InvalidPayload:
    return InvalidPayload(
        f"The payload of {name} is {size} bytes, over the limit of {limit:,}."
        " Set POSTROAD_BLOBS for larger ones, or store the data yourself and send its address."
    )


def too_deep(name: str) -> InvalidPayload:
    return InvalidPayload(
        f"The payload of {name} nests more than {MAX_DEPTH} deep, or contains itself. Flatten it."
    )
