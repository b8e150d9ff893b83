"""`postroad schedules`: lists declared and stored schedules."""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime

from rich.table import Column
from rich.text import Text

from postroad.admin.schedules import OVERDUE_AFTER, ScheduleStatus, read_page, scan
from postroad.cli.options import AsJson, URLs
from postroad.cli.output import MAX_ROWS, console, json_list, print_stdout, table
from postroad.client.connections import Connections
from postroad.core.text import span
from postroad.runtime import io_thread


def schedules(urls: URLs, as_json: AsJson = False) -> None:
    """List the schedules, with their next and last ticks."""
    connections = Connections(urls)
    if as_json:
        with json_list() as write:
            io_thread.run(_visit(connections, write))
        return
    found, has_more = io_thread.run(read_page(connections, limit=MAX_ROWS))
    if not found:
        print_stdout("No schedules. A task's cron= or every= shows here once its worker has run.")
        return
    now, has_names = datetime.now(UTC), any(each.name for each in found)
    columns = [Column(heading, overflow="fold") for heading in ("Queue", *["Name"] * has_names)]
    columns.append(Column("When", overflow="fold"))
    columns += (Column(heading, justify="right", no_wrap=True) for heading in ("Next", "Last"))
    rows: list[list[str | Text]] = [
        [each.queue, *[each.name or ""] * has_names, each.when, _next(each, now), _last(each, now)]
        for each in found
    ]
    console().print(table(columns, rows))
    if has_more:
        print_stdout(f"... and more than these {MAX_ROWS}. --json lists them all.")


async def _visit(connections: Connections, write: Callable[[Sequence[object]], None]) -> None:
    async for page in scan(connections):
        write(page)


def _next(schedule: ScheduleStatus, now: datetime) -> Text:
    if (tick := schedule.next_tick) is None:
        return Text("unknown", "dim")
    if (now - tick).total_seconds() > OVERDUE_AFTER:
        return Text(f"{span((now - tick).total_seconds())} overdue", "red")
    return Text(f"in {span((tick - now).total_seconds())}" if tick > now else "now")


def _last(schedule: ScheduleStatus, now: datetime) -> Text:
    if (tick := schedule.last_tick) is None:
        return Text("none yet", "dim")
    return Text(f"{span(max((now - tick).total_seconds(), 0))} ago")
