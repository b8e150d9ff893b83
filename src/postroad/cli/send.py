"""`postroad enqueue` and `postroad publish`: send JSON from an argument or a file."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from postroad.admin.send_json import MessageBuilder, send_all
from postroad.cli import json_input
from postroad.cli.options import (
    AsJson,
    OptionGroup,
    Queue,
    URLs,
    argument,
    option,
)
from postroad.cli.output import print_json, print_stderr, print_stdout, progress
from postroad.client.connections import Connections
from postroad.core.envelope import Outgoing
from postroad.core.errors import ConfigError, InvalidPayload
from postroad.core.fields import join_fields
from postroad.core.text import counted, to_json
from postroad.runtime import io_thread


@dataclass
class SendOptions:
    """Where the payloads come from, and which of their fields is the key."""

    payload: str | None = argument("[JSON]", "The payload, as a JSON object.", None)
    file: str | None = option(
        "--file F", "Payloads as JSON Lines or a JSON array; - is standard input."
    )
    key: list[str] | None = option(
        "--key FIELD", "The field to order by, repeated for several. Defaults to the declared key."
    )

    @property
    def fields(self) -> str | None:
        return join_fields("--key", self.key) if self.key else None


Input = Annotated[SendOptions, OptionGroup(SendOptions)]


def enqueue(queue: Queue, given: Input, urls: URLs, as_json: AsJson = False) -> None:
    """Send messages to one queue."""
    source, data = _read(given.payload, given.file)
    connections = Connections(urls)
    broker = connections.connection.broker
    catalog = io_thread.run(broker.inspector.catalog())
    builder = MessageBuilder.for_queue(catalog, queue, given.fields, broker.features.partitioned)
    messages = _compose(builder, source, data, connections.body_limit)
    _send(connections, builder, messages, queue, as_json)


def publish(
    event: str = argument(None, "An event's name, such as order.created."),
    *,
    given: Input,
    urls: URLs,
    as_json: AsJson = False,
) -> None:
    """Publish events to every subscription."""
    source, data = _read(given.payload, given.file)
    connections = Connections(urls)
    catalog = io_thread.run(connections.connection.broker.inspector.catalog())
    builder = MessageBuilder.for_event(catalog, event, given.fields)
    messages = _compose(builder, source, data, connections.body_limit)
    _send(connections, builder, messages, event, as_json)


def _read(payload: str | None, file: str | None) -> tuple[str, bytes]:
    """Return the input's name, for use in errors, and its bytes."""
    if file is None:
        if payload is not None and not payload.strip():
            raise ConfigError("The JSON argument is empty. Give an object, such as '{}'.")
        return "The JSON argument", os.fsencode(payload or "{}")
    if payload is not None:
        raise ConfigError("Both a JSON argument and --file were given. Give one of them.")
    if file == "-":
        return "Standard input", sys.stdin.buffer.read()
    try:
        return file, Path(file).read_bytes()
    except OSError as error:
        raise ConfigError(f"Cannot read {file}: {error.strerror}. Check the path.") from None


def _compose(builder: MessageBuilder, source: str, data: bytes, limit: int) -> list[Outgoing]:
    """Build every message before any is sent, so that a broken file sends nothing."""
    messages = []
    try:
        with progress("Checking") as advance:
            for line, document in json_input.split(json_input.decode(data)):
                try:
                    messages.append(builder.compose(document.encode(), limit))
                except ValueError as error:
                    raise InvalidPayload(f"line {line}: {error}") from None
                advance(1)
    except InvalidPayload as error:
        raise InvalidPayload(f"{source}, {error} Nothing was sent.") from None
    return messages


def _send(
    connections: Connections,
    builder: MessageBuilder,
    messages: list[Outgoing],
    name: str,
    as_json: bool,
) -> None:
    try:
        io_thread.run(builder.update_records(connections))
    except InvalidPayload as error:
        raise InvalidPayload(f"{error} Nothing was sent.") from None
    with progress("Sending", len(messages)) as advance:
        send_all(connections, messages, advance)
    if messages and builder.warning:
        print_stderr(f"Note: {builder.warning}")
    receipts = [{"id": m.envelope.id, "tid": m.envelope.tid} for m in messages]
    if as_json:
        print_json(to_json(receipts))
    else:
        which = " (id {id}, TID {tid})".format_map(receipts[0]) if len(receipts) == 1 else ""
        print_stdout(f"Sent {counted(len(messages), 'message')} to {name}{which}.")
