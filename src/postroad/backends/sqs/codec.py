"""Envelopes as SQS bodies and attributes. What arrives may come from any producer."""

import base64
import re
import zlib
from contextlib import suppress

import msgspec
from msgspec import Struct

from postroad.backends.shared.records import Versioned, check_version
from postroad.backends.sqs import layout
from postroad.backends.sqs.aws import Record, size_of
from postroad.core.envelope import MAX_BODY_BYTES, Envelope, is_label, tid_in
from postroad.core.errors import InvalidPayload

NAME = "postroad-name"
"""An attribute of its own, for subscriptions to filter on."""
_META = "postroad"
_TRACE_HEADERS = ("traceparent", "tracestate")
"""Attributes of their own too, where tracing libraries look for them."""
_MOST_FOREIGN_HEADERS = 16_000
_ILLEGAL = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_GROUP_ID = re.compile("[!-~]{1,128}")


class Anchor(Struct, frozen=True):
    """The original of a keyed message, which stays hidden in its queue to keep its key waiting."""

    handle: str
    until: float
    """When SQS will hide it no longer."""


class Failure(Struct, frozen=True):
    error: str
    traceback: str
    attempts: int
    at: float


class Progress(Struct, frozen=True, omit_defaults=True):
    """What has become of a message. SQS cannot change one, so each change is a copy."""

    attempt: int = 1
    crashes: int = 0
    redelivered: bool = False
    due: float | None = None
    """For a delay that is longer than SQS's own."""
    wait: float = 0
    """For a ticket, since FIFO queues have no delays: the seconds from when it was sent."""
    anchor: Anchor | None = None
    failure: Failure | None = None


FRESH = Progress()


class _Meta(Versioned, omit_defaults=True):
    id: str
    tid: str
    published_at: float
    key: str | None = None
    parent_id: str | None = None
    headers: dict[str, str] | None = None
    packed: bool = False
    progress: Progress = FRESH


def to_entry(envelope: Envelope, progress: Progress = FRESH) -> Record:
    """For a queue. A copy that would not fit gives up its body's plain form, then its traceback."""
    text = _as_text(envelope.body)
    entry = _entry(envelope, progress, text)
    if size_of(entry) > layout.MAX_MESSAGE_BYTES:
        if progress.failure:
            failure = msgspec.structs.replace(
                progress.failure, traceback=progress.failure.traceback[-2_000:]
            )
            progress = msgspec.structs.replace(progress, failure=failure)
        entry = _entry(envelope, progress, None)
    return entry


def check_size(envelope: Envelope, entry: Record) -> None:
    """A new message must leave room for what its copies add."""
    size, limit = size_of(entry), layout.MAX_BODY_BYTES + 16 * 2**10
    if size > limit:
        raise InvalidPayload(
            f"The message {envelope.name} is {size:,} bytes with its attributes, over the limit of"
            f" {limit:,} on SQS. Set POSTROAD_BLOBS for larger ones."
        )


def group_of(key: str) -> str:
    return key if _GROUP_ID.fullmatch(key) else layout.digest(key)


def from_message(message: Record) -> tuple[Envelope, Progress]:
    attributes = {
        name: value["StringValue"]
        for name, value in message.get("MessageAttributes", {}).items()
        if "StringValue" in value
    }
    name, meta = attributes.pop(NAME, ""), _meta(attributes.pop(_META, ""), message["MessageId"])
    name = name if is_label(name) else ""
    body = message["Body"].encode()
    if meta is None:
        return _foreign(message, name, body, attributes), FRESH
    headers = (meta.headers or {}) | {n: attributes[n] for n in _TRACE_HEADERS if n in attributes}
    if meta.packed:
        with suppress(ValueError, zlib.error):  # Then it is invalid as it stands.
            body = zlib.decompressobj().decompress(base64.b85decode(body), MAX_BODY_BYTES)
    envelope = Envelope(
        meta.id, name, meta.key, meta.tid, meta.parent_id, meta.published_at, body, headers or None
    )
    return envelope, meta.progress


def moment(message: Record, attribute: str) -> float:
    """One of the message's timestamps, by SQS's clock."""
    return int(message["Attributes"][attribute]) / 1_000


def _entry(envelope: Envelope, progress: Progress, text: str | None) -> Record:
    headers = dict(envelope.headers or {})
    attributes = {
        name: headers.pop(name)
        for name in _TRACE_HEADERS
        if headers.get(name) and headers[name].isprintable()
    }
    if envelope.name:
        attributes[NAME] = envelope.name
    meta = _Meta(
        layout.VERSION,
        envelope.id,
        envelope.tid,
        envelope.published_at,
        envelope.key,
        envelope.parent_id,
        headers or None,
        packed=text is None,
        progress=progress,
    )
    attributes[_META] = _ILLEGAL.sub(_escape, msgspec.json.encode(meta).decode())
    return {
        "MessageBody": text or base64.b85encode(zlib.compress(envelope.body)).decode(),
        "MessageAttributes": {
            name: {"DataType": "String", "StringValue": value} for name, value in attributes.items()
        },
    }


def _as_text(body: bytes) -> str | None:
    """None unless SQS can carry it as it is."""
    try:
        text = body.decode()
    except UnicodeDecodeError:
        return None
    return text if text and not _ILLEGAL.search(text) else None


def _escape(character: re.Match[str]) -> str:
    return f"\\u{ord(character[0]):04x}"


def _meta(text: str, message_id: str) -> _Meta | None:
    try:
        version = msgspec.json.decode(text, type=Versioned).version
        meta = msgspec.json.decode(text, type=_Meta) if version <= layout.VERSION else None
    except (ValueError, RecursionError):
        return None
    check_version(f"The message {message_id}", version, layout.VERSION)
    return meta if meta and is_label(meta.id) and is_label(meta.tid) else None


def _foreign(message: Record, name: str, body: bytes, attributes: dict[str, str]) -> Envelope:
    message_id = message["MessageId"].replace("-", "")
    if size_of(attributes) > _MOST_FOREIGN_HEADERS:
        attributes = {n: attributes[n][:512] for n in _TRACE_HEADERS if n in attributes}
    return Envelope(
        id=message_id,
        name=name,
        key=message["Attributes"].get("MessageGroupId"),
        tid=tid_in(body) or message_id,
        parent_id=None,
        published_at=moment(message, "SentTimestamp"),
        body=body,
        headers=attributes or None,
    )
