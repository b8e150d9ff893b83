"""`postroad peek`: lists the messages that wait in a queue."""

from datetime import UTC, datetime

from rich.table import Column

from postroad.admin import messages
from postroad.admin.message_details import WaitingMessage, describe_waiting, to_json_fields
from postroad.admin.messages import PEEK_LIMIT, MessageFilter
from postroad.admin.queues import find_queue, has_key
from postroad.cli.options import AsJson, Queue, URLs, flag, option
from postroad.cli.output import (
    console,
    id_column,
    print_json,
    print_no_key,
    print_stderr,
    print_stdout,
    shorten,
    table,
)
from postroad.client.connections import Connections
from postroad.core.options import to_count
from postroad.core.text import brief, span, to_json
from postroad.ports.broker import MessageState
from postroad.runtime import io_thread

_MAX_PAYLOAD_LENGTH = 200
_LABELS = "key", "priority", "tenant"
"""The fields that get a column only if some message has them."""


def peek(
    queue: Queue,
    delayed: bool = flag("--delayed", "List those that wait for a delay or a backoff instead."),
    key: str | None = option("--key KEY", "Only those with exactly this key."),
    limit: int = option("--limit N", "How many to list at most.", PEEK_LIMIT),
    *,
    urls: URLs,
    as_json: AsJson = False,
) -> None:
    """List the messages that wait in a queue, without disturbing them."""
    limit, connection = to_count("--limit", limit), Connections(urls).connection
    spec = io_thread.run(find_queue(connection, queue))
    state: MessageState = "delayed" if delayed else "waiting"
    which = MessageFilter(key=key)
    page = io_thread.run(messages.read_page(connection, spec, state, which, limit=limit))
    found = [describe_waiting(spec, message) for message in page.messages]
    if as_json:
        print_json(to_json(list(map(to_json_fields, found))))
    elif found:
        _print_table(found, delayed)
    else:
        with_key = "" if key is None else f" with the key {brief(key)}"
        hint = "" if delayed else " --delayed lists those that are not due yet."
        print_stdout(f"No {state} messages{with_key} in {queue}.{hint}")
    if page.has_more:
        or_key = ", or give --key" if key is None and has_key(spec) else ""
        print_stderr(f"Note: there are more than these {limit:,}. Raise --limit{or_key}.")
    if key is not None and not found and not has_key(spec):
        print_no_key(queue)


def _print_table(found: list[WaitingMessage], delayed: bool) -> None:
    now = datetime.now(UTC)
    labels = [name for name in _LABELS if any(getattr(each, name) is not None for each in found)]

    def row(message: WaitingMessage) -> list[str]:
        time = message.due - now if message.due else now - message.published_at
        # A character is at most 4 bytes, so this is enough of even a huge body.
        start = message.body[: 4 * _MAX_PAYLOAD_LENGTH + 4].decode(errors="backslashreplace")
        return [
            message.id,
            *(getattr(message, name) or "" for name in labels),
            span(max(time.total_seconds(), 0)),
            str(message.attempt),
            shorten(start, _MAX_PAYLOAD_LENGTH),
        ]

    columns = [
        id_column(message.id for message in found),
        *(Column(name.capitalize(), overflow="fold") for name in labels),
        Column("Due in" if delayed else "Age", justify="right", no_wrap=True),
        Column("Try", justify="right", no_wrap=True),
        Column("Payload", overflow="fold"),
    ]
    console().print(table(columns, map(row, found)))
