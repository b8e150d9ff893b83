"""Sends JSON that an operator supplies, without loading the app that defines its type."""

import time
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from postroad.admin.queues import Progress
from postroad.admin.results import QueueRecords
from postroad.client.batch import Batch
from postroad.client.connections import Connections
from postroad.client.producer import Producer
from postroad.client.send_buffer import DEFAULT_SEND_TIMEOUT
from postroad.core import app_headers
from postroad.core.blob_refs import PREFIX, decode_fields, is_owned_by_record
from postroad.core.envelope import (
    MAX_BODY_BYTES,
    Envelope,
    Outgoing,
    check_body,
    check_label,
    new_id,
    tid_in,
    to_key,
)
from postroad.core.errors import ConfigError, InvalidPayload, did_you_mean
from postroad.core.fields import key_of, split_fields
from postroad.core.names import check_name
from postroad.core.priorities import LEVELS, PRIORITY
from postroad.core.specs import Catalog, EventSpec, QueueSpec
from postroad.core.text import brief

_RECORD_FIELDS = frozenset({"id", "tid", "payload", "error", "attempts", "failed_at"})
"""An object with all these fields is a dead letter's record, not a payload."""
_KEPT_FIELDS = "id", "tid", "name", "key", "parent_id", "headers", "priority"
"""The fields that a message keeps when it is rebuilt from such a record."""


class MessageBuilder:
    """Turns JSON objects into messages for one queue or event."""

    def __init__(
        self,
        destination: QueueSpec | EventSpec,
        key_fields: dict[str, str | None],
        warning: str | None,
    ) -> None:
        self._destination = destination
        self._key_fields = key_fields
        """The field that holds the key, for each task or event that the destination accepts."""
        self.warning = warning
        """A note for the operator, such as that the queue does not exist yet."""
        self._from_letters: list[Envelope] = []

    @classmethod
    def for_queue(
        cls, catalog: Catalog, name: str, key: str | None, partitioned: bool
    ) -> "MessageBuilder":
        """`key` names the field to order by, in place of the one that the queue declares."""
        if "." not in check_name("a queue", name):
            raise ConfigError(
                f"{name!r} is not a queue's whole name, which is <app>.<task>."
                + did_you_mean(name, catalog.queues)
            )
        queue, warning = catalog.queues.get(name), None
        if queue is None:
            queue = QueueSpec(name, key=key, ordered=key is not None)
            warning = f"{name} is a new queue: its messages wait for a worker that has this task."
            warning += did_you_mean(name, catalog.queues)
        if queue.events:
            return cls(queue, {event.name: key or event.key for event in queue.events}, warning)
        if key and not queue.ordered:
            if partitioned:
                raise ConfigError(
                    f"--key {' --key '.join(split_fields(key))} cannot order {name}, which was"
                    " created without a key. Leave it out,"
                    " or give the task a key= and a new name."
                )
            queue = replace(queue, ordered=True)
        return cls(queue, {name.partition(".")[2]: key or queue.key}, warning)

    @classmethod
    def for_event(cls, catalog: Catalog, name: str, key: str | None) -> "MessageBuilder":
        event = catalog.events.get(check_name("an event", name)) or EventSpec(name, name, key)
        subscribed = {event.name for queue in catalog.queues.values() for event in queue.events}
        warning = f"No queue subscribes to {name} yet, so it is only logged."
        warning += did_you_mean(name, subscribed)
        return cls(event, {name: key or event.key}, None if name in subscribed else warning)

    def compose(self, document: bytes, limit: int = MAX_BODY_BYTES) -> Outgoing:
        """Build a message from a payload, or from a dead letter's record, whose ids it keeps."""
        check_body(self._destination.name, document, limit)
        fields, record = object_fields(document), {}
        if fields.keys() >= _RECORD_FIELDS:
            document = bytes(fields["payload"])
            record = {name: _value(fields, name) for name in _KEPT_FIELDS}
            fields = object_fields(document)
        name = self._name(record.get("name"))
        body = msgspec.json.format(document, indent=-1)
        is_blob = body.startswith(PREFIX)  # The key's field is in the blob, which is not read.
        envelope = Envelope(
            id=_label(record, "id") or new_id(),
            name=name,
            key=to_key("key", record.get("key")) if is_blob else self._key(name, fields),
            tid=_label(record, "tid") or tid_in(document) or new_id(),
            parent_id=_label(record, "parent_id"),
            published_at=time.time(),
            body=body,
            headers=self._headers(record) or None,
        )
        if record:
            self._from_letters.append(envelope)
        return Outgoing(self._destination, envelope)

    async def update_records(self, connections: Connections) -> None:
        """Tell the results of the exported letters composed so far that they are sent again."""
        if not self._from_letters or isinstance(self._destination, EventSpec):
            return
        for envelope in self._from_letters:
            if is_owned_by_record(envelope.body):
                raise InvalidPayload(
                    f"The payload of the workflow {envelope.id} is a blob that goes when that"
                    " workflow does. Use `postroad dead redrive`, or send a new payload."
                )
        await QueueRecords(connections, self._destination).resend(self._from_letters)

    def _headers(self, record: dict[str, Any]) -> dict[str, str]:
        """The headers that carry a letter's `@app.headers` and its priority."""
        own, level = record.get("headers"), record.get("priority")
        if not isinstance(own, dict | None):
            raise InvalidPayload('"headers" is not an object. Give one such as {"locale": "fr"}.')
        if level not in (None, *LEVELS):
            raise InvalidPayload(
                f"priority={brief(level)} is not a level. Give one of {', '.join(LEVELS)}."
            )
        headers = app_headers.to_wire(app_headers.checked('"headers" has', own)) if own else {}
        if level and isinstance(self._destination, QueueSpec) and self._destination.priority:
            headers[PRIORITY] = level
        return headers

    def _name(self, recorded: object) -> str:
        if len(self._key_fields) == 1:
            return next(iter(self._key_fields))
        if isinstance(recorded, str) and recorded in self._key_fields:
            return recorded
        raise InvalidPayload(
            f"{self._destination.name} takes {' and '.join(self._key_fields)}, and nothing says"
            " which this is. Use `postroad publish`, or feed back whole dead letters with their"
            ' "name".'
        )

    def _key(self, name: str, fields: dict[str, msgspec.Raw]) -> str | None:
        def value_of(field: str) -> object:
            if field not in fields:
                raise InvalidPayload(
                    f"There is no {field!r} field to take the key from. Add it. On the command"
                    f" line, --key can name another.{did_you_mean(field, fields)}"
                )
            return _value(fields, field)

        key_fields = self._key_fields[name]
        return key_fields and key_of(key_fields, value_of)


def send_all(connections: Connections, messages: Sequence[Outgoing], progress: Progress) -> None:
    """Send the messages as one batch. This blocks, so do not call it on the I/O thread."""
    producer = Producer("postroad", connections, DEFAULT_SEND_TIMEOUT, subscriptions=tuple)
    with Batch(lambda: producer.buffer):
        for message in messages:
            producer.send_sync(message)
            progress(1)


def object_fields(document: bytes) -> dict[str, msgspec.Raw]:
    """Return the fields of a JSON object, with their values still encoded."""
    try:
        return decode_fields(document)
    except msgspec.ValidationError:
        raise InvalidPayload(
            f"{brief(document.decode())} is not a JSON object. Give each payload as one, such as"
            ' {"order_id": 7}.'
        ) from None


def _value(fields: dict[str, msgspec.Raw], name: str) -> Any:
    try:
        return msgspec.json.decode(fields[name]) if name in fields else None
    except (ValueError, RecursionError) as error:
        text = bytes(fields[name]).decode(errors="replace")
        raise InvalidPayload(
            f"{name}={brief(text)} cannot be read: {error}. Give a number of ordinary size, or"
            " valid text."
        ) from None


def _label(record: dict[str, Any], name: str) -> str | None:
    return None if record.get(name) is None else check_label(f"the {name}", record[name])
