"""`dead list`, `show`, `redrive` and `purge`."""

from collections.abc import Callable
from datetime import datetime
from textwrap import indent
from typing import Annotated

import typer
from rich.table import Column

from postroad.admin import dead_letters as ops
from postroad.admin.dead_letters import Selection
from postroad.admin.queues import find_queue
from postroad.cli.connecting import connect
from postroad.cli.options import AsJson, Broker, Queue, Store, Yes
from postroad.cli.output import (
    complain,
    confirm,
    console,
    print_json,
    progress,
    report,
    say,
    table,
)
from postroad.cli.queues import look_up
from postroad.client.connections import BrokerConnection
from postroad.core.envelope import DeadLetter
from postroad.core.errors import ConfigError
from postroad.core.text import counted, one_line, to_json
from postroad.runtime import io_thread

dead = typer.Typer(no_args_is_help=True, help="Read, redrive or delete dead letters.")

Ids = Annotated[list[str] | None, typer.Argument(metavar="[ID]...", help="Those with these ids.")]
Error = Annotated[
    str | None, typer.Option("--error", metavar="TEXT", help="Those whose error contains this.")
]
All = Annotated[bool, typer.Option("--all", help="All of them.")]

_MOST_ROWS = 200


@dead.command("list")
def list_(
    queue: Queue,
    ids: Ids = None,
    error: Error = None,
    everything: All = False,
    broker: Broker = None,
    store: Store = None,
    as_json: AsJson = False,
) -> None:
    """List a queue's dead letters, oldest first."""
    selection = _select(ids, error, everything or not (ids or error))
    rows: list[tuple[str, ...]] = []
    count = _visit(
        connect(broker, store).connection,
        queue,
        selection,
        as_json,
        lambda letters: rows.extend(map(_row, letters[: _MOST_ROWS - len(rows)])),
    )
    if rows:
        columns = [Column("Id", no_wrap=True), Column("Failed at", no_wrap=True)]
        columns += [
            Column("Tries", justify="right", no_wrap=True),
            Column("Error", overflow="fold"),
        ]
        console().print(table(columns, rows))
        if count > len(rows):
            say(f"... and {count - len(rows):,} more. Narrow it with --error, or use --json.")
    _check_ids(selection, queue)


@dead.command()
def show(
    queue: Queue,
    ids: Ids = None,
    error: Error = None,
    everything: All = False,
    broker: Broker = None,
    store: Store = None,
    as_json: AsJson = False,
) -> None:
    """Show dead letters with their payload and traceback."""
    selection = _select(ids, error, everything)
    _visit(
        connect(broker, store).connection,
        queue,
        selection,
        as_json,
        lambda page: say("\n".join(map(_page, page))),
    )
    _check_ids(selection, queue)


@dead.command()
def redrive(
    queue: Queue,
    ids: Ids = None,
    error: Error = None,
    everything: All = False,
    broker: Broker = None,
    store: Store = None,
    as_json: AsJson = False,
) -> None:
    """Move dead letters back to their queue, with all their attempts."""
    selection, connection = _select(ids, error, everything), connect(broker, store).connection
    spec, stats = look_up(connection, queue)
    with progress("Redriving", stats.dead) as advance:
        count = io_thread.run(ops.redrive(connection, spec, selection, advance))
    report(as_json, queue, count, f"Redrove {counted(count, 'dead letter')} to {queue}.")
    _check_ids(selection, queue)


@dead.command()
def purge(
    queue: Queue,
    ids: Ids = None,
    error: Error = None,
    everything: All = False,
    yes: Yes = False,
    broker: Broker = None,
    store: Store = None,
    as_json: AsJson = False,
) -> None:
    """Delete dead letters."""
    selection, connection = _select(ids, error, everything), connect(broker, store).connection
    spec, stats = look_up(connection, queue)
    if not yes and (found := io_thread.run(ops.visit(connection, spec, selection, lambda _: None))):
        confirm(f"Delete {counted(found, 'dead letter')} of {queue}?", yes)
        yes = True
    with progress("Deleting", stats.dead) as advance:
        count = io_thread.run(ops.discard(connection, spec, selection, advance)) if yes else 0
    report(as_json, queue, count, f"Deleted {counted(count, 'dead letter')} of {queue}.")
    _check_ids(selection, queue)


def _select(ids: list[str] | None, error: str | None, everything: bool) -> Selection:
    if everything == bool(ids or error):
        raise ConfigError("Say which dead letters: give ids or --error TEXT, or else --all.")
    return Selection(ids or (), error)


def _visit(
    connection: BrokerConnection,
    queue: str,
    selection: Selection,
    as_json: bool,
    see: Callable[[list[DeadLetter]], None],
) -> int:
    """JSON is written page by page, so that its size is not bounded by memory."""
    spec = io_thread.run(find_queue(connection, queue))
    opening = "[\n"

    def write(letters: list[DeadLetter]) -> None:
        nonlocal opening
        records = (indent(to_json(ops.to_record(queue, letter)), "  ") for letter in letters)
        print_json(opening + ",\n".join(records), end="")
        opening = ",\n"

    count = io_thread.run(ops.visit(connection, spec, selection, write if as_json else see))
    if as_json:
        print_json("\n]" if count else "[]")
    elif not count and not selection.unseen_ids:
        say(f"No dead letters found in {queue}.")
    return count


def _check_ids(selection: Selection, queue: str) -> None:
    if selection.unseen_ids:
        missing = ", ".join(sorted(selection.unseen_ids))
        complain(f"Error: no such dead letter: {missing}. See `postroad dead list {queue}`.")
        raise typer.Exit(1)


def _row(letter: DeadLetter) -> tuple[str, ...]:
    error = letter.error if len(letter.error) <= 200 else f"{letter.error[:197]}..."
    return (
        letter.envelope.id,
        f"{_local(letter.failed_at):%m-%d %H:%M:%S}",
        str(letter.attempts),
        error,
    )


def _page(letter: DeadLetter) -> str:
    envelope = letter.envelope
    fields = {
        "Id": envelope.id,
        "Name": envelope.name,
        "Key": envelope.key,
        "TID": envelope.tid,
        "Parent": envelope.parent_id,
        "Published": _local(envelope.published_at).isoformat(" ", "seconds"),
        "Failed": _local(letter.failed_at).isoformat(" ", "seconds"),
        "Attempts": str(letter.attempts),
        "Error": letter.error,
        "Body": envelope.body.decode(errors="backslashreplace"),
    }
    lines = [f"{name + ':':<11}{one_line(value)}" for name, value in fields.items() if value]
    return "\n".join([*lines, "", indent(letter.traceback, "  ")])


def _local(timestamp: float) -> datetime:
    return datetime.fromtimestamp(timestamp).astimezone()
