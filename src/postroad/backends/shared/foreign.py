"""What to make of a message from another producer, on brokers that carry headers."""

from collections.abc import Iterable
from contextlib import suppress

import msgspec

from postroad.core.blob_refs import decode_fields
from postroad.core.envelope import to_key
from postroad.core.specs import QueueSpec

_MOST_CARRIED = 32_000
"""Bytes. A dead letter must have room for them beside its error and traceback."""


def key_in(body: bytes, queue: QueueSpec, name: str) -> str | None:
    """From the field that the event or task declares. `name` is empty if it is not known."""
    fields = {event.key for event in queue.events if name in ("", event.name)} or {queue.key}
    if len(fields) == 1 and (field := fields.pop()):
        with suppress(KeyError, ValueError, RecursionError):  # That is for its handler to refuse.
            return to_key(field, msgspec.json.decode(decode_fields(body)[field]))
    return None


def carried(headers: Iterable[tuple[str, str]]) -> dict[str, str] | None:
    """As many as retries and dead letters can keep."""
    kept, room = {}, _MOST_CARRIED
    for name, value in headers:
        size = len(name.encode()) + len(value.encode()) + 6
        if size <= room:
            kept[name] = value
            room -= size
    return kept or None
