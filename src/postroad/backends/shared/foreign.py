"""Reading foreign messages: those that a producer other than Postroad sent."""

from collections.abc import Iterable
from contextlib import suppress

import msgspec

from postroad.core.blob_refs import decode_fields
from postroad.core.fields import key_of
from postroad.core.specs import QueueSpec

_MAX_HEADER_BYTES = 32_000
"""A dead letter must have room for these headers beside its error and traceback."""


def key_in(body: bytes, queue: QueueSpec, name: str) -> str | None:
    """Read the key from the body field that the event or task declares as its key.

    `name` is the event's name, or empty if that is not known.
    """
    fields = {event.key for event in queue.events if name in ("", event.name)} or {queue.key}
    if len(fields) == 1 and (field := fields.pop()):
        # A malformed body gets no key here. The worker rejects it when it decodes the payload.
        with suppress(ValueError, RecursionError):
            values = decode_fields(body)
            return key_of(field, lambda name: msgspec.json.decode(values.get(name, b"null")))
    return None


def carried(headers: Iterable[tuple[str, str]]) -> dict[str, str] | None:
    """The headers that are carried over to retries and dead letters: as many as fit."""
    kept, bytes_left = {}, _MAX_HEADER_BYTES
    for name, value in headers:
        size = len(name.encode()) + len(value.encode()) + 6
        if size <= bytes_left:
            kept[name] = value
            bytes_left -= size
    return kept or None
