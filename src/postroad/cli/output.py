"""Printing. Results go to stdout, and notes, errors and progress go to stderr.

Text that came from users is never read as markup, and its control characters are escaped.
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime

import typer
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as ProgressBar
from rich.table import Column, Table
from rich.text import Text

from postroad.admin.queues import Progress
from postroad.core.text import one_line, printable, to_json

_UUID_LENGTH = 36
MAX_ROWS = 200
"""Where a table stops. `--json` has no limit."""


def console() -> Console:
    # A pipe has no width, and a script would not want its lines cut.
    return Console(width=None if sys.stdout.isatty() else 1_000, highlight=False)


def print_stdout(text: str) -> None:
    print(printable(text))


def print_stderr(text: str) -> None:
    print(printable(text), file=sys.stderr)


def print_json(text: str, end: str = "\n") -> None:
    """Write JSON as UTF-8, whatever the terminal's encoding is."""
    sys.stdout.buffer.write(f"{text}{end}".encode())
    sys.stdout.buffer.flush()


@contextmanager
def json_list() -> Iterator[Callable[[Sequence[object]], None]]:
    """Print one JSON list page by page, so that it may be larger than memory.

    Yields the function that prints a page. After an error the list stays unclosed, so that no
    script takes it for complete.
    """
    separator = "[\n"

    def write(items: Sequence[object]) -> None:
        nonlocal separator
        if items:
            print_json(separator + to_json(items).removeprefix("[\n").removesuffix("\n]"), end="")
            separator = ",\n"

    yield write
    print_json("[]" if separator == "[\n" else "\n]")


def print_no_key(queue: str) -> None:
    print_stderr(
        f"Note: {queue} has no key, and --key does not look into payloads."
        " Filter the --json output, or search in the dashboard."
    )


def print_count(as_json: bool, queue: str, count: int, sentence: str) -> None:
    """Print how many messages a command acted on, as JSON or as the sentence."""
    if as_json:
        print_json(to_json({"queue": queue, "count": count}))
    else:
        print_stdout(sentence)


def table(columns: Sequence[Column], rows: Iterable[Sequence[str | Text]]) -> Table:
    result = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for row in rows:
        result.add_row(*(cell if isinstance(cell, Text) else Text(one_line(cell)) for cell in row))
    return result


def id_column(ids: Iterable[str]) -> Column:
    """An id stays on one line, so that it can be copied, unless it is longer than a UUID."""
    # With `min_width` instead, Rich would cut the last column off at the terminal's edge.
    width = min(max(map(len, ids)), _UUID_LENGTH) if console().is_terminal else None
    return Column("Id", overflow="fold", width=width)


def print_fields(fields: dict[str, str | None]) -> None:
    """Print a line for each field that has a value."""
    for name, value in fields.items():
        if value:
            print_stdout(f"{name + ':':<11}{one_line(value)}")


def local_time(moment: datetime) -> str:
    return moment.astimezone().isoformat(" ", "seconds")


def shorten(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length - 3]}..."


@contextmanager
def progress(label: str, total: int | None = None) -> Iterator[Progress]:
    """Show a progress bar if stderr is a terminal. Yields the function that advances it."""
    columns = TextColumn(label), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    shown = sys.stderr.isatty()
    with ProgressBar(
        *columns, console=Console(stderr=True), transient=True, disable=not shown
    ) as bar:
        task = bar.add_task(label, total=total)
        yield lambda count: bar.advance(task, count)


def confirm(question: str, yes: bool) -> None:
    """Ask before deleting, unless `yes` is set. Exits with 1 if the user declines."""
    try:
        agreed = yes or typer.confirm(one_line(question), err=True)
    except typer.Abort:
        agreed = False
        print_stderr("")
    if not agreed:
        print_stderr("Nothing was deleted. Pass --yes to go ahead without being asked.")
        raise typer.Exit(1)
