"""`postroad status` and `postroad cancel`, for messages that keep a result."""

from typing import Annotated

import msgspec
import typer

from postroad.admin import statuses
from postroad.admin.queues import find_queue
from postroad.cli.options import AsJson, Queue, URLs
from postroad.cli.output import (
    local_time,
    print_fields,
    print_json,
    print_stderr,
    print_stdout,
    shorten,
)
from postroad.client.connections import Connections
from postroad.core.results.status import Progress, Status
from postroad.core.text import brief, one_line, to_json
from postroad.runtime import io_thread

Id = Annotated[str, typer.Argument(metavar="ID", help="The message's id, as on its receipt.")]

_MAX_RESULT_LENGTH = 2_000


def status(queue: Queue, message_id: Id, urls: URLs, as_json: AsJson = False) -> None:
    """Show how far a message that keeps a result has come."""
    connections, message_id = Connections(urls), message_id.strip()
    found = io_thread.run(statuses.read_status(connections, queue, message_id))
    if as_json:
        print_json(to_json(found))
    elif found.state != "unknown":
        _print_status(found)
    _fail_if_unknown(connections, queue, message_id, found)


def cancel(queue: Queue, message_id: Id, urls: URLs, as_json: AsJson = False) -> None:
    """Drop a waiting message that keeps a result, or ask a running one to stop."""
    connections, message_id = Connections(urls), message_id.strip()
    after = io_thread.run(statuses.cancel(connections, queue, message_id))
    if as_json:
        print_json(to_json(after))
    elif after.state == "cancelled":
        print_stdout(f"{one_line(message_id)} is cancelled.")
    elif after.finished_at:
        print_stdout(f"{one_line(message_id)} has ended already, and stays {after.state}.")
    elif after.state != "unknown":
        print_stdout(f"Asked {one_line(message_id)} to stop. `postroad status` shows when it has.")
    _fail_if_unknown(connections, queue, message_id, after)


def _fail_if_unknown(
    connections: Connections, queue: str, message_id: str, found: Status[msgspec.Raw]
) -> None:
    if found.state == "unknown":
        io_thread.run(find_queue(connections.connection, queue))  # The queue may be mistyped.
        print_stderr(
            f"Error: {queue} has no status for {brief(message_id)}. It was never sent, or is no"
            " longer kept, or its task lacks keep_result=. Check that --store is the apps' own."
        )
        raise typer.Exit(1)


def _print_status(found: Status[msgspec.Raw]) -> None:
    times = {"Enqueued": found.enqueued_at, "Started": found.started_at, "Ended": found.finished_at}
    result = None if found.result is None else bytes(found.result).decode()
    print_fields(
        {
            "State": found.state,
            "Attempt": str(found.attempt) if found.attempt else None,
            "Progress": _describe(found.progress) if found.progress else None,
            **{name: local_time(at) for name, at in times.items() if at},
            "Error": found.error,
            "Result": result and shorten(result, _MAX_RESULT_LENGTH),
        }
    )


def _describe(progress: Progress) -> str | None:
    if progress.done == progress.total == 0:  # A workflow that has sent no step yet.
        return progress.note
    total = "" if progress.total is None else f" of {progress.total:,.12g}"
    return f"{progress.done:,.12g}{total}" + (f", {progress.note}" if progress.note else "")
