"""Specs as the tags of their queues and topics, which is all the catalog that there is.

Each event has tags of its own, so processes that add different ones cannot undo each other.
"""

import base64
from collections.abc import Mapping
from itertools import count, takewhile
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from postroad.backends.shared.records import check_version
from postroad.backends.sqs import layout
from postroad.core.errors import ConfigError
from postroad.core.specs import EventSpec, QueueSpec

Spec = TypeVar("Spec", QueueSpec, EventSpec)

_VERSION = "postroad:version"
_QUEUE = "postroad:queue"
_EVENT = "postroad:event:"
_LONGEST_VALUE = 256
_END = "."
"""Ends a spec, since a longer one that it replaced leaves its last tags behind."""


def of_queue(queue: QueueSpec) -> dict[str, str]:
    tags = _spread(_QUEUE, replace(queue, events=()))
    for event in queue.events:
        tags |= of_event(event)
    return tags


def of_event(event: EventSpec) -> dict[str, str]:
    return _spread(_EVENT + layout.digest(event.name)[:16], event)


def missing(wanted: Mapping[str, str], present: Mapping[str, str], owner: str) -> dict[str, str]:
    _check_version(present, owner)
    return {key: value for key, value in wanted.items() if present.get(key) != value}


def to_queue(tags: Mapping[str, str], owner: str) -> QueueSpec | None:
    """None if Postroad has never declared it."""
    events = tuple(to_events(tags, owner))
    if f"{_QUEUE}:0" not in tags:
        return None
    return replace(_gather(tags, _QUEUE, QueueSpec, owner), events=events)


def to_events(tags: Mapping[str, str], owner: str) -> list[EventSpec]:
    _check_version(tags, owner)
    slots = {key.rpartition(":")[0] for key in tags if key.startswith(_EVENT)}
    events = [_gather(tags, slot, EventSpec, owner) for slot in slots]
    return sorted(events, key=lambda event: event.name)


def _spread(slot: str, spec: QueueSpec | EventSpec) -> dict[str, str]:
    # A tag cannot hold JSON's punctuation.
    text = base64.b64encode(msgspec.json.encode(spec)).decode() + _END
    pieces = (text[at : at + _LONGEST_VALUE] for at in range(0, len(text), _LONGEST_VALUE))
    return {_VERSION: str(layout.VERSION)} | {f"{slot}:{n}": each for n, each in enumerate(pieces)}


def _gather(tags: Mapping[str, str], slot: str, kind: type[Spec], owner: str) -> Spec:
    text = "".join(takewhile(bool, (tags.get(f"{slot}:{n}", "") for n in count())))
    try:
        return msgspec.json.decode(base64.b64decode(text.partition(_END)[0]), type=kind)
    except ValueError:
        raise ConfigError(
            f"The tags {slot}:* of {owner} are not as Postroad wrote them. Delete them, and the"
            " next worker to start writes them again."
        ) from None


def _check_version(tags: Mapping[str, str], owner: str) -> None:
    version = tags.get(_VERSION, "")
    check_version(owner, int(version) if version.isdecimal() else 0, layout.VERSION)
