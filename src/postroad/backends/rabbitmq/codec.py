"""Converting envelopes to and from AMQP properties and headers.

An incoming message may come from any producer, so every value read from it is checked.
"""

import hashlib
import math
import time
from typing import Any

from pika import BasicProperties

from postroad.backends.rabbitmq.channel import Incoming
from postroad.backends.shared.foreign import carried, key_in
from postroad.core.envelope import (
    NOT_BEFORE,
    Delivery,
    Envelope,
    StoredLetter,
    is_label,
    new_id,
    tid_in,
)
from postroad.core.outcomes import Dead
from postroad.core.specs import QueueSpec

Headers = dict[str, Any]

DUE = "postroad-due"
"""When the delay ends. A message leaves the tiers before that if its delay is longer than one pass
through them, or if a policy shortens their TTL."""
_PUBLISHED_AT = "postroad-published-at"
_KEY = "postroad-key"
_PARENT_ID = "postroad-parent-id"
_ATTEMPT = "postroad-attempt"
_CRASHES = "postroad-crashes"
_REDELIVERED = "postroad-redelivered"
_ERROR = "postroad-error"
_TRACEBACK = "postroad-traceback"
_ATTEMPTS = "postroad-attempts"
_FAILED_AT = "postroad-failed-at"
# RabbitMQ's JMS client sends these as headers, and not as the properties of the same meaning.
# It also ignores the `type` property of a message that it receives.
_JMS_ID = "JMSMessageID"
_JMS_TYPE = "JMSType"
_JMS_TIMESTAMP = "JMSTimestamp"

_MARKER = "postroad:mark"
_PERSISTENT = 2
_NOT_CARRIED = ("postroad-", "x-")
"""Prefixes of headers that are not copied to a retry or dead letter. Ours are written afresh, and
the broker's (x-delivery-count, x-death) would be wrong on a new message."""
_MAX_TIMESTAMP = 2**37


def to_properties(envelope: Envelope, extra_headers: Headers | None = None) -> BasicProperties:
    # The time is sent as text, because clients disagree on AMQP's floating-point types.
    headers: Headers = {_PUBLISHED_AT: repr(envelope.published_at)}
    if envelope.key is not None:
        headers[_KEY] = envelope.key
    if envelope.parent_id is not None:
        headers[_PARENT_ID] = envelope.parent_id
    if envelope.headers:
        headers |= envelope.headers
    if extra_headers:
        headers |= extra_headers
    return BasicProperties(
        content_type="application/json",
        delivery_mode=_PERSISTENT,
        message_id=envelope.id,
        correlation_id=envelope.tid,
        type=envelope.name or None,
        timestamp=int(envelope.published_at),
        headers=headers,
    )


def event_headers(envelope: Envelope) -> Headers:
    """The headers that tell a JMS consumer which event it got."""
    return {_JMS_TYPE: envelope.name}


def progress_headers(attempt: int, crashes: int, redelivered: bool) -> Headers:
    """The headers that carry a message's counters over to its republished copy."""
    return {_ATTEMPT: attempt, _CRASHES: crashes, _REDELIVERED: redelivered}


def failure_headers(dead: Dead) -> Headers:
    return {
        _ERROR: dead.error,
        _TRACEBACK: dead.traceback,
        _ATTEMPTS: dead.attempts,
        _FAILED_AT: repr(time.time()),
    }


def marker_properties() -> BasicProperties:
    """The properties of a marker: an empty message that marks a position in a queue or stream."""
    return BasicProperties(delivery_mode=_PERSISTENT, message_id=new_id(), type=_MARKER)


def is_marker(message: Incoming) -> bool:
    return bool(message.properties.type == _MARKER and not message.body)


def to_envelope(message: Incoming, queue: QueueSpec, default_time: float | None = None) -> Envelope:
    """Decode a message. One without a timestamp gets `default_time`, or else the current time."""
    method, properties, body = message
    headers = properties.headers or {}
    published_at = _timestamp(headers.get(_PUBLISHED_AT))
    name, key = _label(properties.type) or "", headers.get(_KEY)
    # A JMS client that forwards a message of ours keeps its headers, but not its properties.
    if published_at is None or properties.message_id is None:
        name = _foreign_name(queue, method.exchange, name, headers.get(_JMS_TYPE))
        key = key if is_label(key) else key_in(body, queue, name)
        tid = tid_in(body) or _label(properties.correlation_id)
        published_at = _foreign_time(properties.timestamp or headers.get(_JMS_TIMESTAMP)) or (
            time.time() if default_time is None else default_time
        )
    else:
        tid = _label(properties.correlation_id)
    return Envelope(
        _id_of(properties) or new_id(),
        name,
        key if isinstance(key, str) else None,
        tid or new_id(),
        _label(headers[_PARENT_ID]) if _PARENT_ID in headers else None,
        published_at,
        body,
        None if len(headers) == 1 and _PUBLISHED_AT in headers else _carried(headers, name),
    )


def to_delivery(message: Incoming, queue: QueueSpec) -> Delivery:
    """Decode a message with its attempt and crash counts. The caller sets the receipt."""
    delivery = Delivery(queue.name, to_envelope(message, queue), 1, 0, False, None)
    headers = message.properties.headers
    if headers and _ATTEMPT in headers:
        delivery.attempt = _count(headers[_ATTEMPT]) or 1
        delivery.crashes = _count(headers.get(_CRASHES))
        delivery.redelivered = headers.get(_REDELIVERED) is True
    if message.method.redelivered:
        delivery.crashes += times_requeued(message)
        delivery.redelivered = True
    return delivery


def times_requeued(message: Incoming) -> int:
    """How often the message went back to its queue unacked. A classic queue reports at most 1."""
    if not message.method.redelivered:
        return 0
    return _count((message.properties.headers or {}).get("x-delivery-count", 1))


def due_of(message: Incoming) -> float | None:
    """When the message's delay ends, if it has one."""
    headers = message.properties.headers or {}
    if DUE in headers:
        return _number(headers[DUE])
    # Senders of the first release set DUE only for the longest delays, but NOT_BEFORE for all.
    milliseconds = _number(headers[NOT_BEFORE]) if NOT_BEFORE in headers else None
    return milliseconds and milliseconds / 1_000


def to_dead_letter(message: Incoming, queue: QueueSpec, receipt: object) -> StoredLetter:
    envelope = to_envelope(message, queue)
    if _id_of(message.properties) is None:
        # RabbitMQ dead-lettered a message that has no id. Its id must be the same every time it is
        # listed, so it is derived from the body.
        envelope.id = hashlib.sha256(message.body).hexdigest()[:32]
    headers = message.properties.headers or {}
    reason = headers.get("x-last-death-reason", "no reason given")
    return StoredLetter(
        envelope,
        error=str(headers.get(_ERROR, f"Dead-lettered by RabbitMQ: {reason}")),
        traceback=str(headers.get(_TRACEBACK, "")),
        attempts=_count(headers.get(_ATTEMPTS)),
        failed_at=_timestamp(headers.get(_FAILED_AT)) or envelope.published_at,
        receipt=receipt,
    )


def _id_of(properties: BasicProperties) -> str | None:
    return _label(properties.message_id) or _label((properties.headers or {}).get(_JMS_ID))


def _foreign_name(queue: QueueSpec, *candidates: Any) -> str:
    events = [event.name for event in queue.events]
    return next((name for name in candidates if name in events), "")


def _foreign_time(value: object) -> float | None:
    """AMQP counts seconds, but Ponos and JMS count milliseconds."""
    number = _number(value)
    return number and (_timestamp(number) or _timestamp(number / 1_000))


def _carried(headers: Headers, message_name: str) -> dict[str, str] | None:
    return carried(
        (name, value)
        for name, value in headers.items()
        if isinstance(name, str)
        and not name.startswith(_NOT_CARRIED)
        and isinstance(value, str)
        and (name, value) != (_JMS_TYPE, message_name)
    )


def _label(value: Any) -> str | None:
    return value if is_label(value) else None


def _count(value: object) -> int:
    return int(value) if isinstance(value, int) and 0 <= value < 2**31 else 0


def _number(value: Any) -> float | None:
    try:
        number = float(value)
    except (TypeError, ValueError):
        return None
    return number if math.isfinite(number) else None


def _timestamp(value: object) -> float | None:
    number = _number(value)
    return number if number is not None and 0 <= number < _MAX_TIMESTAMP else None
