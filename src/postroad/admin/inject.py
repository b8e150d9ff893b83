"""Sending JSON that an operator gives, without the app that knows its type."""

import time
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from postroad.admin.dead_letters import RECORD_FIELDS, Selection, apply, to_record
from postroad.admin.queues import Progress
from postroad.client.batch import Batch
from postroad.client.connections import Connections
from postroad.client.producer import Producer
from postroad.client.send_buffer import DEFAULT_SEND_TIMEOUT
from postroad.core.blob_refs import PREFIX, decode_fields
from postroad.core.envelope import (
    MAX_BODY_BYTES,
    DeadLetter,
    Envelope,
    Outgoing,
    check_body,
    check_label,
    new_id,
    tid_in,
    to_key,
)
from postroad.core.errors import ConfigError, InvalidPayload, did_you_mean
from postroad.core.names import check_name
from postroad.core.specs import Catalog, EventSpec, QueueSpec
from postroad.core.text import brief

_KEPT = "id", "tid", "name", "key", "parent_id"
"""What a dead letter that is fed back keeps."""


class Injector:
    """Turns JSON objects into messages for one queue or event."""

    def __init__(
        self, destination: QueueSpec | EventSpec, keys: dict[str, str | None], caveat: str | None
    ) -> None:
        self._destination = destination
        self._keys = keys
        """The key's field for each name that a message may have."""
        self.caveat = caveat

    @classmethod
    def for_queue(
        cls, catalog: Catalog, name: str, key: str | None, partitioned: bool
    ) -> "Injector":
        if "." not in check_name("a queue", name):
            raise ConfigError(
                f"{name!r} is not a queue's whole name, which is <app>.<task>."
                + did_you_mean(name, catalog.queues)
            )
        queue, caveat = catalog.queues.get(name), None
        if queue is None:
            queue = QueueSpec(name, key=key, ordered=key is not None)
            caveat = f"{name} is a new queue: its messages wait for a worker that has this task."
            caveat += did_you_mean(name, catalog.queues)
        if queue.events:
            return cls(queue, {event.name: key or event.key for event in queue.events}, caveat)
        if key and not queue.ordered:
            if partitioned:
                raise ConfigError(
                    f"--key {key} cannot order {name}, which was created without a key. Leave it"
                    " out, or give the task a key= and a new name."
                )
            queue = replace(queue, ordered=True)
        return cls(queue, {name.partition(".")[2]: key or queue.key}, caveat)

    @classmethod
    def for_event(cls, catalog: Catalog, name: str, key: str | None) -> "Injector":
        event = catalog.events.get(check_name("an event", name)) or EventSpec(name, name, key)
        heard = {event.name for queue in catalog.queues.values() for event in queue.events}
        caveat = f"No queue subscribes to {name} yet, so it is only logged."
        caveat += did_you_mean(name, heard)
        return cls(event, {name: key or event.key}, None if name in heard else caveat)

    def compose(self, document: bytes, limit: int = MAX_BODY_BYTES) -> Outgoing:
        """A message from a payload, or from a dead letter's record, which keeps its ids."""
        check_body(self._destination.name, document, limit)
        fields, record = _fields(document), {}
        if fields.keys() >= RECORD_FIELDS:
            document = bytes(fields["payload"])
            record = {name: _value(fields, name) for name in _KEPT}
            fields = _fields(document)
        name = self._name(record.get("name"))
        body = msgspec.json.format(document, indent=-1)
        is_blob = body.startswith(PREFIX)  # Its fields are out of sight.
        envelope = Envelope(
            id=_label(record, "id") or new_id(),
            name=name,
            key=to_key("key", record.get("key")) if is_blob else self._key(name, fields),
            tid=_label(record, "tid") or tid_in(document) or new_id(),
            parent_id=_label(record, "parent_id"),
            published_at=time.time(),
            body=body,
        )
        return Outgoing(self._destination, envelope)

    def _name(self, recorded: object) -> str:
        if len(self._keys) == 1:
            return next(iter(self._keys))
        if isinstance(recorded, str) and recorded in self._keys:
            return recorded
        raise InvalidPayload(
            f"{self._destination.name} takes {' and '.join(self._keys)}, and nothing says which"
            ' this is. Use `postroad publish`, or feed back whole dead letters with their "name".'
        )

    def _key(self, name: str, fields: dict[str, msgspec.Raw]) -> str | None:
        field = self._keys[name]
        if field is not None and field not in fields:
            raise InvalidPayload(
                f"There is no {field!r} field to take the key from. Add it, or name another with"
                f" --key.{did_you_mean(field, fields)}"
            )
        return field and to_key(field, _value(fields, field))


def send_all(connections: Connections, messages: Sequence[Outgoing], progress: Progress) -> None:
    """Blocks, so call it from any thread but the I/O thread."""
    producer = Producer(connections, DEFAULT_SEND_TIMEOUT, subscriptions=tuple)
    with Batch(lambda: producer.buffer):
        for message in messages:
            producer.send_sync(message)
            progress(1)


async def redrive_edited(
    connections: Connections, queue: QueueSpec, selection: Selection, payload: bytes
) -> int:
    """Send dead letters again under their ids, with this payload, and only then delete them."""
    broker = connections.connection.broker
    injector = Injector.for_queue(Catalog({queue.name: queue}, {}), queue.name, None, False)
    try:
        _fields(payload)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InvalidPayload(f"The payload was not sent: {error}. Mend it and try again.") from None

    async def resend(_: QueueSpec, letters: list[DeadLetter]) -> int:
        records = (
            to_record(queue.name, each) | {"payload": msgspec.Raw(payload)} for each in letters
        )
        limit = connections.features.max_body_bytes
        messages = [injector.compose(msgspec.json.encode(record), limit) for record in records]
        for message, letter in zip(messages, letters, strict=True):
            message.envelope.headers = letter.envelope.headers
        for error in (await broker.send(messages)).values():
            raise error
        return await broker.inspector.discard(queue, letters)

    return await apply(connections.connection, queue, selection, resend, lambda _: None)


def _fields(document: bytes) -> dict[str, msgspec.Raw]:
    try:
        return decode_fields(document)
    except msgspec.ValidationError:
        raise InvalidPayload(
            f"{brief(document.decode())} is not a JSON object. Give each payload as one, such as"
            ' {"order_id": 7}.'
        ) from None


def _value(fields: dict[str, msgspec.Raw], name: str) -> Any:
    return msgspec.json.decode(fields[name]) if name in fields else None


def _label(record: dict[str, Any], name: str) -> str | None:
    return None if record.get(name) is None else check_label(f"the {name}", record[name])
