"""Storing queue and event specs in AWS tags, which serve as this backend's catalog.

A spec is split over numbered tags, because a tag's value is short. Each event has its own tags, so
processes that add different events cannot overwrite each other. In this module, `owner` is the name
of the tagged queue or topic, for error messages.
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
_MAX_VALUE_LENGTH = 256
_END = "."
"""Marks the end of a spec. A shorter spec leaves the last tags of a longer one behind."""


def of_queue(queue: QueueSpec) -> dict[str, str]:
    tags = _encode(_QUEUE, replace(queue, events=()))
    for event in queue.events:
        tags |= of_event(event)
    return tags


def of_event(event: EventSpec) -> dict[str, str]:
    return _encode(_EVENT + layout.digest(event.name)[:16], event)


def changed(wanted: Mapping[str, str], present: Mapping[str, str], owner: str) -> dict[str, str]:
    """Return the wanted tags that are absent or have another value."""
    _check_version(present, owner)
    return {key: value for key, value in wanted.items() if present.get(key) != value}


def missing(wanted: Mapping[str, str], present: Mapping[str, str], owner: str) -> dict[str, str]:
    """Return the wanted tags of the specs that are absent. A spec that differs is left as it is."""
    return {
        key: value
        for key, value in changed(wanted, present, owner).items()
        if f"{key.rpartition(':')[0]}:0" not in present
    }


def to_queue(tags: Mapping[str, str], owner: str) -> QueueSpec | None:
    """Decode a queue's spec, or return None if Postroad has never declared the queue."""
    events = tuple(to_events(tags, owner))
    if f"{_QUEUE}:0" not in tags:
        return None
    return replace(_decode(tags, _QUEUE, QueueSpec, owner), events=events)


def to_events(tags: Mapping[str, str], owner: str) -> list[EventSpec]:
    _check_version(tags, owner)
    prefixes = {key.rpartition(":")[0] for key in tags if key.startswith(_EVENT)}
    events = [_decode(tags, prefix, EventSpec, owner) for prefix in prefixes]
    return sorted(events, key=lambda event: event.name)


def _encode(prefix: str, spec: QueueSpec | EventSpec) -> dict[str, str]:
    # The JSON is encoded in base 64, because a tag cannot contain its punctuation.
    text = base64.b64encode(msgspec.json.encode(spec)).decode() + _END
    chunks = (text[i : i + _MAX_VALUE_LENGTH] for i in range(0, len(text), _MAX_VALUE_LENGTH))
    return {_VERSION: str(layout.VERSION)} | {
        f"{prefix}:{n}": each for n, each in enumerate(chunks)
    }


def _decode(tags: Mapping[str, str], prefix: str, kind: type[Spec], owner: str) -> Spec:
    text = "".join(takewhile(bool, (tags.get(f"{prefix}:{n}", "") for n in count())))
    try:
        return msgspec.json.decode(base64.b64decode(text.partition(_END)[0]), type=kind)
    except ValueError:
        raise ConfigError(
            f"The tags {prefix}:* of {owner} are not as Postroad wrote them. Delete them, and the"
            " next worker to start writes them again."
        ) from None


def _check_version(tags: Mapping[str, str], owner: str) -> None:
    version = tags.get(_VERSION, "")
    check_version(owner, int(version) if version.isdecimal() else 0, layout.VERSION)
