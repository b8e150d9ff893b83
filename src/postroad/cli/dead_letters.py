"""`postroad dead`, with its subcommands `list`, `show`, `redrive` and `purge`."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from textwrap import indent
from typing import Annotated

import typer
from rich.table import Column

from postroad.admin import dead_letters
from postroad.admin.dead_letters import Selection
from postroad.admin.message_details import describe_dead
from postroad.admin.queues import find_queue, has_key
from postroad.cli.options import (
    AsJson,
    OptionGroup,
    Queue,
    URLs,
    Yes,
    argument,
    expand_groups,
    flag,
    option,
)
from postroad.cli.output import (
    MAX_ROWS,
    confirm,
    console,
    id_column,
    json_list,
    local_time,
    print_count,
    print_fields,
    print_no_key,
    print_stderr,
    print_stdout,
    progress,
    shorten,
    table,
)
from postroad.cli.queues import find_with_stats
from postroad.client.connections import BrokerConnection, Connections
from postroad.core.envelope import StoredLetter
from postroad.core.errors import ConfigError
from postroad.core.specs import QueueSpec
from postroad.core.text import counted, one_line
from postroad.runtime import io_thread

dead = typer.Typer(no_args_is_help=True, help="Read, redrive or delete dead letters.")


@dataclass
class FilterOptions:
    """The options that say which dead letters a command acts on."""

    ids: list[str] | None = argument("[ID]...", "Those with these ids.", None)
    error: str | None = option("--error TEXT", "Those whose error contains this.")
    key: str | None = option("--key KEY", "Those with exactly this key.")
    everything: bool = flag("--all", "All of them.")

    def selection(self, *, all_by_default: bool = False) -> Selection:
        is_narrowed = bool(self.ids or self.error) or self.key is not None
        wants_all = self.everything or (all_by_default and not is_narrowed)
        if wants_all == is_narrowed:
            raise ConfigError(
                "Say which dead letters: give ids, --key KEY or --error TEXT, or else --all."
            )
        return Selection(self.ids or (), self.error, key=self.key)


Filter = Annotated[FilterOptions, OptionGroup(FilterOptions)]


@dead.command("list")
@expand_groups
def list_(queue: Queue, which: Filter, urls: URLs, as_json: AsJson = False) -> None:
    """List a queue's dead letters, oldest first."""
    selection = which.selection(all_by_default=True)
    connection = Connections(urls).connection
    spec = io_thread.run(find_queue(connection, queue))
    rows: list[tuple[str, ...]] = []

    def add_rows(letters: list[StoredLetter]) -> None:
        rows.extend(map(_row, letters[: MAX_ROWS - len(rows)]))

    count = _print_letters(connection, spec, selection, as_json, add_rows)
    if rows:
        columns = [id_column(row[0] for row in rows), Column("Failed at", no_wrap=True)]
        columns += [
            Column("Tries", justify="right", no_wrap=True),
            Column("Error", overflow="fold"),
        ]
        console().print(table(columns, rows))
        if count > len(rows):
            options = "--error or --key" if has_key(spec) else "--error"
            print_stdout(f"... and {count - len(rows):,} more. Give {options}, or use --json.")
    _fail_on_unknown_ids(selection, queue)


@dead.command()
@expand_groups
def show(queue: Queue, which: Filter, urls: URLs, as_json: AsJson = False) -> None:
    """Show dead letters with their payload and traceback."""
    selection, connection = which.selection(), Connections(urls).connection
    spec = io_thread.run(find_queue(connection, queue))
    _print_letters(connection, spec, selection, as_json, partial(_print_details, spec))
    _fail_on_unknown_ids(selection, queue)


@dead.command()
@expand_groups
def redrive(queue: Queue, which: Filter, urls: URLs, as_json: AsJson = False) -> None:
    """Move dead letters back to their queue, with all their attempts."""
    selection, connections = which.selection(), Connections(urls)
    spec, stats = find_with_stats(connections.connection, queue)
    with progress("Redriving", stats.dead) as advance:
        count, refusals = io_thread.run(dead_letters.redrive(connections, spec, selection, advance))
    print_count(as_json, queue, count, f"Redrove {counted(count, 'dead letter')} to {queue}.")
    for refusal in refusals:
        print_stderr(f"Error: {one_line(refusal)}")
    _fail_on_unknown_ids(selection, queue)
    if refusals:
        raise typer.Exit(1)


@dead.command()
@expand_groups
def purge(
    queue: Queue, which: Filter, yes: Yes = False, *, urls: URLs, as_json: AsJson = False
) -> None:
    """Delete dead letters."""
    selection, connections = which.selection(), Connections(urls)
    connection = connections.connection
    spec, stats = find_with_stats(connection, queue)
    if not yes and (
        found := io_thread.run(dead_letters.visit(connection, spec, selection, lambda _: None))
    ):
        confirm(f"Delete {counted(found, 'dead letter')} of {queue}?", yes)
        yes = True
    with progress("Deleting", stats.dead) as advance:
        # If nothing matched, nobody was asked, so a letter that has arrived since must stay.
        count = (
            io_thread.run(dead_letters.discard(connections, spec, selection, advance)) if yes else 0
        )
    print_count(as_json, queue, count, f"Deleted {counted(count, 'dead letter')} of {queue}.")
    _fail_on_unknown_ids(selection, queue)


def _print_letters(
    connection: BrokerConnection,
    queue: QueueSpec,
    selection: Selection,
    as_json: bool,
    on_page: Callable[[list[StoredLetter]], None],
) -> int:
    """Print the selected letters as JSON, or else pass them to `on_page`. Return their number."""
    visit = partial(dead_letters.visit, connection, queue, selection)
    if as_json:
        to_record = partial(dead_letters.to_record, queue)
        with json_list() as write:
            count = io_thread.run(visit(lambda letters: write(list(map(to_record, letters)))))
    else:
        count = io_thread.run(visit(on_page))
        if not count and not selection.unseen_ids:
            print_stdout(f"No dead letters found in {queue.name}.")
    if selection.key is not None and not count and not has_key(queue):
        print_no_key(queue.name)
    return count


def _fail_on_unknown_ids(selection: Selection, queue: str) -> None:
    if selection.unseen_ids:
        missing = ", ".join(sorted(selection.unseen_ids))
        print_stderr(f"Error: no such dead letter: {missing}. See `postroad dead list {queue}`.")
        raise typer.Exit(1)


def _row(letter: StoredLetter) -> tuple[str, ...]:
    return (
        letter.envelope.id,
        f"{datetime.fromtimestamp(letter.failed_at, UTC).astimezone():%m-%d %H:%M:%S}",
        str(letter.attempts),
        shorten(letter.error, 200),
    )


def _print_details(queue: QueueSpec, letters: list[StoredLetter]) -> None:
    for letter in (describe_dead(queue, each) for each in letters):
        print_fields(
            {
                "Id": letter.id,
                "Name": letter.name,
                "Key": letter.key,
                "Priority": letter.priority,
                "TID": letter.tid,
                "Parent": letter.parent_id,
                "Published": local_time(letter.published_at),
                "Failed": local_time(letter.failed_at),
                "Attempts": str(letter.attempts),
                "Error": letter.error,
                "Body": letter.body.decode(errors="backslashreplace"),
            }
        )
        print_stdout("\n" + indent(letter.traceback, "  "))
