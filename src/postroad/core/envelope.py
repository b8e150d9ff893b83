"""Messages as brokers carry them, and the limits on them."""

import re
import time
from itertools import accumulate
from typing import Any

import msgspec
from msgspec import Struct

from postroad.core.errors import ConfigError, InvalidPayload
from postroad.core.rng import rng
from postroad.core.specs import EventSpec, QueueSpec
from postroad.core.text import brief

MAX_BODY_BYTES = 15 * 2**20
MAX_DEPTH = 200
MAX_LABEL_BYTES = 255


class Envelope(Struct, gc=False):
    """A body and what travels with it, unchanged from the send to the last attempt."""

    id: str
    name: str
    """The task's or event's name. Empty if a foreign producer gave none."""
    key: str | None
    tid: str
    parent_id: str | None
    published_at: float
    body: bytes
    headers: dict[str, str] | None = None
    """Optional metadata, such as W3C `traceparent`. Backends carry it without looking."""


NOT_BEFORE = "notbefore"
"""The header that tells a worker when a delayed message became due."""


def ready_at(envelope: Envelope) -> float:
    """Since when a first attempt could have been delivered."""
    if envelope.headers and re.fullmatch(
        "[0-9]{1,15}", due := envelope.headers.get(NOT_BEFORE, "")
    ):
        return max(int(due) / 1_000, envelope.published_at)
    return envelope.published_at


class Outgoing(Struct, gc=False):
    destination: QueueSpec | EventSpec
    envelope: Envelope
    due: float | None = None
    """The earliest moment to deliver it, by this machine's clock."""


class Delivery(Struct, eq=False, gc=False):
    """One hand-over of a message to one consumer."""

    queue: str
    envelope: Envelope
    attempt: int
    crashes: int
    """How often a holder vanished without settling it, since its last finished attempt."""
    redelivered: bool
    receipt: Any
    """The backend's proof of ownership. None if the message was acked on receipt."""


class DeadLetter(Struct):
    envelope: Envelope
    error: str
    traceback: str
    attempts: int
    failed_at: float
    receipt: Any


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
    """The key for a field's value as JSON has it, so that every producer finds the same."""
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


class _Foreign(Struct):
    tid: str | int = ""


def tid_in(body: bytes) -> str | None:
    """The TID that a foreign producer put in its body, if any."""
    try:
        tid = str(msgspec.json.decode(body, type=_Foreign).tid)
    except (ValueError, RecursionError):
        return None
    return tid if is_label(tid) else None


_NOT_BRACKETS = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*"|[^][{}"]+')


def check_body(name: str, body: bytes, limit: int = MAX_BODY_BYTES) -> None:
    if len(body) > limit:
        raise InvalidPayload(
            f"The payload of {name} is {len(body):,} bytes, over the limit of {limit:,}."
            " Set POSTROAD_BLOBS for larger ones, or store the data yourself and send its address."
        )
    if len(body) > 2 * MAX_DEPTH and body.count(b"[") + body.count(b"{") > MAX_DEPTH:
        steps = (1 if bracket in b"[{" else -1 for bracket in _NOT_BRACKETS.sub(b"", body))
        if any(depth > MAX_DEPTH for depth in accumulate(steps)):
            raise too_deep(name)


def too_deep(name: str) -> InvalidPayload:
    return InvalidPayload(
        f"The payload of {name} nests more than {MAX_DEPTH} deep, or contains itself. Flatten it."
    )
