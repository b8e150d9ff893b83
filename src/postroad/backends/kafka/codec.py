"""Envelopes as CloudEvents in binary mode. What arrives may come from any producer."""

import hashlib
import math
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime

from confluent_kafka import Message

from postroad.backends.kafka.layout import VERSION
from postroad.backends.kafka.producer import ANY_PARTITION, Record
from postroad.backends.shared.foreign import carried, key_in
from postroad.backends.shared.records import check_version
from postroad.core.envelope import DeadLetter, Delivery, Envelope, is_label, tid_in, to_key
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
_NOT_CARRIED = {*_CONSTANT, _ID, _TYPE, _TID, _PARENT_ID, "ce_time"}
_NAMELESS = "postroad:unnamed"
"""CloudEvents requires a type."""
_LAST_MOMENT = 2**37


class Arrival(Delivery, eq=False, gc=False):
    """A record as it was read."""

    due: float
    wake: float
    """When it leaves its delay tier."""


def to_record(
    topic: str, envelope: Envelope, more: Headers | None = None, partition: int = ANY_PARTITION
) -> Record:
    headers = (envelope.headers or {}) | _CONSTANT
    headers[_ID], headers[_TYPE] = envelope.id, envelope.name or _NAMELESS
    headers[_TID] = envelope.tid
    headers["ce_time"] = datetime.fromtimestamp(envelope.published_at, UTC).isoformat()
    headers[_PUBLISHED_AT] = repr(envelope.published_at)
    if envelope.parent_id is not None:
        headers[_PARENT_ID] = envelope.parent_id
    key = None if envelope.key is None else envelope.key.encode()
    return Record(topic, envelope.body, key, list((headers | (more or {})).items()), partition)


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


def to_arrival(message: Message, queue: QueueSpec, events: Mapping[str, EventSpec]) -> Arrival:
    """`events` are all that are known, so that another's event is not taken for a nameless one."""
    headers = _text_headers(message)
    envelope = _to_envelope(message, headers, queue, events)
    attempt = int(_number(headers.get(_ATTEMPT))) or 1
    due, wake = _number(headers.get(_DUE)), _number(headers.get(_WAKE))
    return Arrival(queue.name, envelope, attempt, 0, False, None, due, wake)


def to_dead_letter(message: Message, queue: QueueSpec) -> DeadLetter:
    headers = _text_headers(message)
    envelope = _to_envelope(message, headers, queue, {})
    return DeadLetter(
        envelope,
        error=headers.get(_ERROR, "Dead-lettered by another producer"),
        traceback=headers.get(_TRACEBACK, ""),
        attempts=int(_number(headers.get(_ATTEMPTS))),
        failed_at=_number(headers.get(_FAILED_AT)) or envelope.published_at,
        receipt=message.offset(),
    )


def is_for(queue: QueueSpec, envelope: Envelope) -> bool:
    """A topic may carry events that a subscription does not take."""
    return not envelope.name or any(event.name == envelope.name for event in queue.events)


def _to_envelope(
    message: Message, headers: Headers, queue: QueueSpec, events: Mapping[str, EventSpec]
) -> Envelope:
    body, name = message.value() or b"", _label(headers, _TYPE) or ""
    key, tid, parent_id = _key(message.key()), _label(headers, _TID), _label(headers, _PARENT_ID)
    if _VERSION in headers:
        if (version := _number(headers[_VERSION])) > VERSION:
            check_version(f"A record in {message.topic()}", math.ceil(version), VERSION)
        name = "" if name == _NAMELESS else name
        published_at = _number(headers.get(_PUBLISHED_AT))
    else:
        name = name if name in events else ""
        key = key_in(body, queue, name) if key is None else key
        tid = tid_in(body) or tid
        published_at = _number(str(message.timestamp()[1] / 1_000))
    message_id = _label(headers, _ID) or _id_of_place(message)
    return Envelope(
        message_id, name, key, tid or message_id, parent_id, published_at, body, _carried(headers)
    )


def _text_headers(message: Message) -> Headers:
    headers = {}
    with suppress(UnicodeDecodeError, SystemError):  # The client's, for a name that is not UTF-8.
        for name, value in dict(message.headers() or ()).items():
            with suppress(UnicodeDecodeError):
                if isinstance(value, bytes):
                    headers[name] = value.decode()
    return headers


def _id_of_place(message: Message) -> str:
    """The same at each reading, so that `once` and a dead letter's id hold across crashes."""
    place = message.topic(), message.partition(), message.offset(), message.timestamp()[1]
    return hashlib.sha256(repr(place).encode()).hexdigest()[:32]


def _key(raw: bytes | None) -> str | None:
    if raw is None:
        return None
    try:
        return to_key("key", raw.decode())
    except ValueError:  # Such as a Java long. Equal keys must still share a lane.
        return hashlib.sha256(raw).hexdigest()[:32]


def _carried(headers: Headers) -> Headers | None:
    return carried(
        (name, value)
        for name, value in headers.items()
        if name not in _NOT_CARRIED and not name.startswith("postroad-")
    )


def _label(headers: Headers, name: str) -> str | None:
    return value if is_label(value := headers.get(name)) else None


def _number(text: str | None) -> float:
    """0 for what is missing or makes no sense."""
    try:
        number = float(text or 0)
    except ValueError:
        return 0
    return number if 0 <= number < _LAST_MOMENT else 0
