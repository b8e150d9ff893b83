"""The JSON records that backends store: queue specs, event specs, headers and format versions."""

from collections.abc import Iterator, Sequence

import msgspec

from postroad.core.errors import ConfigError
from postroad.core.specs import EventSpec, QueueSpec
from postroad.ports.records import RecordWrite

_MAX_BATCH_WRITES = 1000

decode_queue = msgspec.json.Decoder(QueueSpec).decode
decode_event = msgspec.json.Decoder(EventSpec).decode
decode_headers = msgspec.json.Decoder(dict[str, str]).decode


def to_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def batches_by_size(
    writes: Sequence[RecordWrite], max_bytes: int
) -> Iterator[Sequence[RecordWrite]]:
    """Split writes into batches of bounded length. One also ends once it has `max_bytes`."""
    start = size = 0
    for end, write in enumerate(writes, 1):
        if write.record is not None:
            size += len(write.record.value)
        if size >= max_bytes or end in (start + _MAX_BATCH_WRITES, len(writes)):
            yield writes[start:end]
            start, size = end, 0


def merged(known: QueueSpec, declared: QueueSpec, *, by_sender: bool = False) -> QueueSpec:
    """The spec to store when a known queue is declared again.

    The queue keeps all its events. Otherwise a process that runs old code would unsubscribe the
    queue from an event that newer code has added. A sender only ever adds events.
    """
    if by_sender:
        known_names = {event.name for event in known.events}
        added = (event for event in declared.events if event.name not in known_names)
        return msgspec.structs.replace(known, events=(*known.events, *added))
    events = {event.name: event for event in (*known.events, *declared.events)}
    return msgspec.structs.replace(declared, events=tuple(events.values()), start=known.start)


class Versioned(msgspec.Struct):
    """The only field of a JSON record that is safe to read before its version has been checked."""

    version: int


def check_version(what: object, found: int, known: int) -> None:
    """Refuse data that a later release has stored, before it can be misread or changed."""
    if found > known:
        raise ConfigError(
            f"{what} has format version {found}, and this Postroad reads up to {known}."
            " Upgrade Postroad."
        )
