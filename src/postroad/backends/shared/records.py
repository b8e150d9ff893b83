"""Specs and headers as backends store them."""

import msgspec

from postroad.core.specs import EventSpec, QueueSpec

decode_queue = msgspec.json.Decoder(QueueSpec).decode
decode_event = msgspec.json.Decoder(EventSpec).decode
decode_headers = msgspec.json.Decoder(dict[str, str]).decode


def to_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def merged(known: QueueSpec, declared: QueueSpec) -> QueueSpec:
    """A redeclared queue keeps its events, or an old process could unsubscribe a new one."""
    events = {event.name: event for event in (*known.events, *declared.events)}
    return msgspec.structs.replace(declared, events=tuple(events.values()), start=known.start)
