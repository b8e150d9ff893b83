"""Converting envelopes to and from SQS messages.

The fields of the Structs here are stored in messages, so their names cannot change.
"""

import base64
import re
import zlib
from contextlib import suppress

import msgspec
from msgspec import Struct

from postroad.backends.shared.records import Versioned, check_version
from postroad.backends.sqs import layout
from postroad.backends.sqs.aws import AWSDict, size_of
from postroad.core.envelope import MAX_BODY_BYTES, Envelope, is_label, tid_in
from postroad.core.errors import InvalidPayload

NAME_ATTRIBUTE = "postroad-name"
"""The task's or event's name has its own attribute, so that subscriptions can filter on it."""
_META_ATTRIBUTE = "postroad"
_TRACE_HEADERS = ("traceparent", "tracestate")
"""These headers have their own attributes too, because tracing libraries look for them there."""
_MAX_FOREIGN_HEADER_BYTES = 16_000
_ILLEGAL_CHARACTERS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_FILTER_SAFE = re.compile(r"[ !#-\[\]-~]+")
"""Printable ASCII without quotation marks and backslashes. `for_topic` says why."""
_GROUP_ID = re.compile("[!-~]{1,128}")


class OriginalReceipt(Struct, frozen=True):
    """The receipt of a keyed message that stays hidden in its FIFO queue while it is retried."""

    handle: str
    until: float
    """The Unix time after which SQS can no longer keep the original hidden."""


class DeadLetterReason(Struct, frozen=True):
    """Why and when a message was dead-lettered."""

    error: str
    traceback: str
    attempts: int
    at: float


class DeliveryState(Struct, frozen=True, omit_defaults=True):
    """What has happened to a message so far. SQS cannot edit one, so each change makes a copy."""

    attempt: int = 1
    crashes: int = 0
    redelivered: bool = False
    due: float | None = None
    """The Unix time at which it may run, if its delay is longer than SQS's maximum."""
    wait: float = 0
    """A retry copy's delay, in seconds from its send. FIFO queues cannot delay one message."""
    anchor: OriginalReceipt | None = None
    """Set in a retry copy, which settler.py explains."""
    failure: DeadLetterReason | None = None


INITIAL_STATE = DeliveryState()


class _PostroadAttribute(Versioned, omit_defaults=True):
    """The JSON in the `postroad` attribute. Messages from other producers have none."""

    id: str
    tid: str
    published_at: float
    key: str | None = None
    parent_id: str | None = None
    headers: dict[str, str] | None = None
    packed: bool = False
    """Whether the body is compressed with zlib and encoded in base 85."""
    progress: DeliveryState = INITIAL_STATE


def to_entry(envelope: Envelope, state: DeliveryState = INITIAL_STATE) -> AWSDict:
    """Build an entry for SendMessageBatch.

    If the entry is too large, its body is compressed and its traceback is shortened.
    """
    text = _as_text(envelope.body)
    entry = _build_entry(envelope, state, text)
    if size_of(entry) > layout.MAX_MESSAGE_BYTES:
        if state.failure:
            failure = msgspec.structs.replace(
                state.failure, traceback=state.failure.traceback[-2_000:]
            )
            state = msgspec.structs.replace(state, failure=failure)
        entry = _build_entry(envelope, state, None)
    return entry


def for_topic(entry: AWSDict) -> AWSDict:
    """Turn an entry for SendMessageBatch into one for PublishBatch.

    SNS's filters drop a message if any of its String attributes has a quotation mark in it, so the
    JSON is encoded in base 64. A Binary attribute would pass too, but moto cannot deliver one.
    """
    entry = dict(entry)
    attributes = entry["MessageAttributes"]
    meta = attributes[_META_ATTRIBUTE]
    encoded = base64.b64encode(meta["StringValue"].encode()).decode()
    entry["MessageAttributes"] = attributes | {_META_ATTRIBUTE: meta | {"StringValue": encoded}}
    entry["Message"] = entry.pop("MessageBody")
    return entry


def check_size(envelope: Envelope, entry: AWSDict) -> None:
    """Refuse a new message that leaves no room for what a retry or a dead letter adds."""
    size, limit = size_of(entry), layout.MAX_BODY_BYTES + 16 * 2**10
    if size > limit:
        raise InvalidPayload(
            f"The message {envelope.name} is {size:,} bytes with its attributes, over the limit of"
            f" {limit:,} on SQS. Set POSTROAD_BLOBS for larger ones."
        )


def group_id(key: str) -> str:
    """The FIFO message group of a key: the key itself if SQS allows it, or else its digest."""
    return key if _GROUP_ID.fullmatch(key) else layout.digest(key)


def from_message(message: AWSDict) -> tuple[Envelope, DeliveryState]:
    """Decode a message from any producer. Raises `ConfigError` if its format is too new."""
    attributes = {
        name: value["StringValue"]
        for name, value in message.get("MessageAttributes", {}).items()
        if "StringValue" in value
    }
    name, meta = (
        attributes.pop(NAME_ATTRIBUTE, ""),
        _decode_meta(attributes.pop(_META_ATTRIBUTE, ""), message["MessageId"]),
    )
    name = name if is_label(name) else ""
    body = message["Body"].encode()
    if meta is None:
        return _foreign_envelope(message, name, body, attributes), INITIAL_STATE
    headers = (meta.headers or {}) | {n: attributes[n] for n in _TRACE_HEADERS if n in attributes}
    if meta.packed:
        # A body that cannot be unpacked is passed on, and the worker dead-letters it as invalid.
        with suppress(ValueError, zlib.error):
            body = zlib.decompressobj().decompress(base64.b85decode(body), MAX_BODY_BYTES)
    envelope = Envelope(
        meta.id, name, meta.key, meta.tid, meta.parent_id, meta.published_at, body, headers or None
    )
    return envelope, meta.progress


def timestamp(message: AWSDict, attribute: str) -> float:
    """Read one of the message's timestamps as a Unix time. It comes from SQS's clock."""
    return int(message["Attributes"][attribute]) / 1_000


def _build_entry(envelope: Envelope, state: DeliveryState, text: str | None) -> AWSDict:
    """`text` is the body as text, or None to send the body compressed."""
    headers = dict(envelope.headers or {})
    attributes = {
        name: headers.pop(name)
        for name in _TRACE_HEADERS
        if _FILTER_SAFE.fullmatch(headers.get(name, ""))
    }
    if envelope.name:
        attributes[NAME_ATTRIBUTE] = envelope.name
    meta = _PostroadAttribute(
        layout.VERSION,
        envelope.id,
        envelope.tid,
        envelope.published_at,
        envelope.key,
        envelope.parent_id,
        headers or None,
        packed=text is None,
        progress=state,
    )
    attributes[_META_ATTRIBUTE] = _ILLEGAL_CHARACTERS.sub(
        _escape, msgspec.json.encode(meta).decode()
    )
    return {
        "MessageBody": text or base64.b85encode(zlib.compress(envelope.body)).decode(),
        "MessageAttributes": {
            name: {"DataType": "String", "StringValue": value} for name, value in attributes.items()
        },
    }


def _as_text(body: bytes) -> str | None:
    """Return the body as text, or None if SQS cannot carry it unchanged."""
    try:
        text = body.decode()
    except UnicodeDecodeError:
        return None
    return text if text and not _ILLEGAL_CHARACTERS.search(text) else None


def _escape(character: re.Match[str]) -> str:
    return f"\\u{ord(character[0]):04x}"


def _decode_meta(text: str, message_id: str) -> _PostroadAttribute | None:
    """Read the attribute as JSON or as base 64. Return None if Postroad did not write it."""
    try:
        if not text.lstrip().startswith("{"):
            text = base64.b64decode(text, validate=True).decode()
        version = msgspec.json.decode(text, type=Versioned).version
        meta = (
            msgspec.json.decode(text, type=_PostroadAttribute)
            if version <= layout.VERSION
            else None
        )
    except (ValueError, RecursionError):
        return None
    check_version(f"The message {message_id}", version, layout.VERSION)
    return meta if meta and is_label(meta.id) and is_label(meta.tid) else None


def _foreign_envelope(
    message: AWSDict, name: str, body: bytes, attributes: dict[str, str]
) -> Envelope:
    message_id = message["MessageId"].replace("-", "")
    if size_of(attributes) > _MAX_FOREIGN_HEADER_BYTES:
        attributes = {n: attributes[n][:512] for n in _TRACE_HEADERS if n in attributes}
    return Envelope(
        id=message_id,
        name=name,
        key=message["Attributes"].get("MessageGroupId"),
        tid=tid_in(body) or message_id,
        parent_id=None,
        published_at=timestamp(message, "SentTimestamp"),
        body=body,
        headers=attributes or None,
    )
