"""Converting between envelopes and Kafka records, which are CloudEvents in binary mode.

A record may come from any producer, so every header is checked before it is used.
"""

import hashlib
import math
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from confluent_kafka import Message

from postroad.backends.kafka.layout import VERSION
from postroad.backends.kafka.producer import ANY_PARTITION, ProducerRecord
from postroad.backends.shared.foreign import carried, key_in
from postroad.backends.shared.records import check_version
from postroad.core.envelope import Delivery, Envelope, StoredLetter, is_label, tid_in, to_key
from postroad.core.outcomes import Dead
from postroad.core.specs import EventSpec, QueueSpec

Headers = dict[str, str]

_VERSION = "postroad-version"
_PUBLISHED_AT = "postroad-published-at"
_ATTEMPT = "postroad-attempt"
_DUE = "postroad-due"
_WAKE = "postroad-wake"
_ERROR = "postroad-error"
_TRACEBACK = "postroad-traceback"
_ATTEMPTS = "postroad-attempts"
_FAILED_AT = "postroad-failed-at"
_ID, _TYPE, _TID, _PARENT_ID = "ce_id", "ce_type", "ce_correlationid", "ce_causationid"
_CONSTANT = {
    _VERSION: str(VERSION),
    "ce_specversion": "1.0",
    "ce_source": "postroad",
    "content-type": "application/json",
}
_NOT_CARRIED = {*_CONSTANT, _ID, _TYPE, _TID, _PARENT_ID, "ce_time", _PUBLISHED_AT}
_RESENT = {_ATTEMPT, _DUE, _WAKE}
"""The headers that only a retry or a delayed message has."""
_NAMELESS = "postroad:unnamed"
"""The `ce_type` of a message without a name, because CloudEvents requires a type."""
_MAX_NUMBER = 2**37


class FetchedRecord(Delivery, eq=False, gc=False):
    """A decoded record that has not been delivered yet."""

    due: float
    """When a delayed message may run, or 0."""
    wake: float
    """When a delayed message leaves its current delay tier, or 0."""


def to_record(
    topic: str, envelope: Envelope, more: Headers | None = None, partition: int = ANY_PARTITION
) -> ProducerRecord:
    headers = (envelope.headers or {}) | _CONSTANT
    headers[_ID], headers[_TYPE] = envelope.id, envelope.name or _NAMELESS
    headers[_TID] = envelope.tid
    headers["ce_time"] = datetime.fromtimestamp(envelope.published_at, UTC).isoformat()
    headers[_PUBLISHED_AT] = repr(envelope.published_at)
    if envelope.parent_id is not None:
        headers[_PARENT_ID] = envelope.parent_id
    key = None if envelope.key is None else envelope.key.encode()
    # The client would cut a value that is given as text at its first NUL.
    pairs = [(name, value.encode()) for name, value in (headers | (more or {})).items()]
    return ProducerRecord(topic, envelope.body, key, pairs, partition)


def attempt_headers(attempt: int) -> Headers:
    return {_ATTEMPT: str(attempt)} if attempt > 1 else {}


def delay_headers(due: float, wake: float) -> Headers:
    return {_DUE: repr(due), _WAKE: repr(wake)}


def failure_headers(dead: Dead) -> Headers:
    return {
        _ERROR: dead.error,
        _TRACEBACK: dead.traceback,
        _ATTEMPTS: str(dead.attempts),
        _FAILED_AT: repr(time.time()),
    }


def from_record(
    message: Message, queue: QueueSpec, events: Mapping[str, EventSpec]
) -> FetchedRecord:
    """Decode a record for a queue.

    `events` must hold all declared events, not only the queue's. Otherwise a foreign record of
    another subscription's event would count as nameless, and this queue would get it too.
    """
    headers = _text_headers(message)
    envelope = _to_envelope(message, headers, queue, events)
    if _RESENT.isdisjoint(headers):
        return FetchedRecord(queue.name, envelope, 1, 0, False, None, 0, 0)
    attempt = int(_number(headers.get(_ATTEMPT))) or 1
    due, wake = _number(headers.get(_DUE)), _number(headers.get(_WAKE))
    return FetchedRecord(queue.name, envelope, attempt, 0, False, None, due, wake)


def to_dead_letter(message: Message, queue: QueueSpec) -> StoredLetter:
    headers = _text_headers(message)
    envelope = _to_envelope(message, headers, queue, {})
    return StoredLetter(
        envelope,
        error=headers.get(_ERROR, "Dead-lettered by another producer"),
        traceback=headers.get(_TRACEBACK, ""),
        attempts=int(_number(headers.get(_ATTEMPTS))),
        failed_at=_number(headers.get(_FAILED_AT)) or envelope.published_at,
        receipt=message.offset(),
    )


def is_for(queue: QueueSpec, envelope: Envelope) -> bool:
    """Whether a subscription takes this event. Its topic may carry other events as well."""
    return not envelope.name or any(event.name == envelope.name for event in queue.events)


def _to_envelope(
    message: Message, headers: Headers, queue: QueueSpec, events: Mapping[str, EventSpec]
) -> Envelope:
    body, name = message.value() or b"", _label(headers, _TYPE) or ""
    key, tid, parent_id = _key(message.key()), _label(headers, _TID), _label(headers, _PARENT_ID)
    if _VERSION in headers:
        is_current = headers[_VERSION] == _CONSTANT[_VERSION]
        if not is_current and (version := _number(headers[_VERSION])) > VERSION:
            check_version(f"A record in {message.topic()}", math.ceil(version), VERSION)
        name = "" if name == _NAMELESS else name
        published_at = _number(headers.get(_PUBLISHED_AT))
    else:
        name = name if name in events else ""
        key = key_in(body, queue, name) if key is None else key
        tid = tid_in(body) or tid
        published_at = _number(str(message.timestamp()[1] / 1_000))
    message_id = _label(headers, _ID) or _id_from_position(message)
    return Envelope(
        message_id, name, key, tid or message_id, parent_id, published_at, body, _carried(headers)
    )


def _text_headers(message: Message) -> Headers:
    try:
        pairs: Any = message.headers() or ()
    except (UnicodeDecodeError, SystemError):  # A header's name is not UTF-8.
        return {}
    try:
        return {name: value.decode() for name, value in pairs}
    except (UnicodeDecodeError, AttributeError):  # A value is not UTF-8, or is null.
        headers = {}
        for name, value in dict(pairs).items():
            with suppress(UnicodeDecodeError, AttributeError):
                headers[name] = value.decode()
        return headers


def _id_from_position(message: Message) -> str:
    """An id that is the same at every reading, so `once` and dead letters survive crashes."""
    position = message.topic(), message.partition(), message.offset(), message.timestamp()[1]
    return hashlib.sha256(repr(position).encode()).hexdigest()[:32]


def _key(raw: bytes | None) -> str | None:
    if raw is None:
        return None
    try:
        return to_key("key", raw.decode())
    # The key is not valid text: a Java long, for example. Hashing keeps equal keys equal.
    except ValueError:
        return hashlib.sha256(raw).hexdigest()[:32]


def _carried(headers: Headers) -> Headers | None:
    if _NOT_CARRIED.issuperset(headers):
        return None
    return carried(
        (name, value)
        for name, value in headers.items()
        if name not in _NOT_CARRIED and not name.startswith("postroad-")
    )


def _label(headers: Headers, name: str) -> str | None:
    return value if is_label(value := headers.get(name)) else None


def _number(text: str | None) -> float:
    """Parse a numeric header. A value that is missing, malformed or out of range gives 0."""
    try:
        number = float(text or 0)
    except ValueError:
        return 0
    return number if 0 <= number < _MAX_NUMBER else 0
