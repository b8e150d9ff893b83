"""`enqueue` and `publish`."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from postroad.admin.inject import Injector, send_all
from postroad.cli import documents
from postroad.cli.connecting import connect
from postroad.cli.options import AsJson, Broker, Queue, Store
from postroad.cli.output import complain, print_json, progress, say
from postroad.client.connections import Connections
from postroad.core.envelope import Outgoing
from postroad.core.errors import ConfigError, InvalidPayload
from postroad.core.text import counted, to_json
from postroad.runtime import io_thread

Payload = Annotated[
    str | None, typer.Argument(metavar="[JSON]", help="The payload, as a JSON object.")
]
File = Annotated[
    str | None,
    typer.Option(
        "--file", metavar="F", help="Payloads as JSON Lines or a JSON array; - is standard input."
    ),
]
Key = Annotated[
    str | None,
    typer.Option(
        "--key", metavar="FIELD", help="The field to order by. Defaults to the declared one."
    ),
]


def enqueue(
    queue: Queue,
    payload: Payload = None,
    file: File = None,
    key: Key = None,
    broker: Broker = None,
    store: Store = None,
    as_json: AsJson = False,
) -> None:
    """Send messages to one queue."""
    source, data = _read(payload, file)
    connections = connect(broker, store)
    catalog = io_thread.run(connections.connection.broker.inspector.catalog())
    injector = Injector.for_queue(
        catalog, queue, key, connections.connection.broker.features.partitioned
    )
    _send(
        connections,
        injector,
        _compose(injector, source, data, connections.body_limit),
        queue,
        as_json,
    )


def publish(
    event: Annotated[str, typer.Argument(help="An event's name, such as order.created.")],
    payload: Payload = None,
    file: File = None,
    key: Key = None,
    broker: Broker = None,
    store: Store = None,
    as_json: AsJson = False,
) -> None:
    """Publish events to every subscription."""
    source, data = _read(payload, file)
    connections = connect(broker, store)
    catalog = io_thread.run(connections.connection.broker.inspector.catalog())
    injector = Injector.for_event(catalog, event, key)
    _send(
        connections,
        injector,
        _compose(injector, source, data, connections.body_limit),
        event,
        as_json,
    )


def _read(payload: str | None, file: str | None) -> tuple[str, bytes]:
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


def _compose(injector: Injector, source: str, data: bytes, limit: int) -> list[Outgoing]:
    """All of it first, so that a broken file sends nothing."""
    messages = []
    try:
        with progress("Checking") as advance:
            for line, document in documents.split(documents.decode(data)):
                try:
                    messages.append(injector.compose(document.encode(), limit))
                except ValueError as error:
                    raise InvalidPayload(f"line {line}: {error}") from None
                advance(1)
    except InvalidPayload as error:
        raise InvalidPayload(f"{source}, {error} Nothing was sent.") from None
    return messages


def _send(
    connections: Connections, injector: Injector, messages: list[Outgoing], name: str, as_json: bool
) -> None:
    with progress("Sending", len(messages)) as advance:
        send_all(connections, messages, advance)
    if messages and injector.caveat:
        complain(f"Note: {injector.caveat}")
    receipts = [{"id": m.envelope.id, "tid": m.envelope.tid} for m in messages]
    if as_json:
        print_json(to_json(receipts))
    else:
        which = " (id {id}, TID {tid})".format_map(receipts[0]) if len(receipts) == 1 else ""
        say(f"Sent {counted(len(messages), 'message')} to {name}{which}.")
