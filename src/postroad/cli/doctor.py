"""`postroad doctor`: watches a deployment, and prints what `admin.doctor` finds."""

import typer
from rich.table import Table
from rich.text import Text

from postroad.admin.checkup import run_checkup
from postroad.cli.apps import connect_with_apps
from postroad.cli.options import (
    AsJson,
    URLs,
    argument,
    option,
)
from postroad.cli.output import console, print_json, progress
from postroad.core.durations import to_seconds
from postroad.core.text import counted, one_line, to_json
from postroad.ports.broker import Finding

_STYLES = {"problem": "bold red", "warning": "bold yellow", "note": "bold blue"}


def doctor(
    apps: list[str] | None = argument(
        "[MODULE:APP]...", "Use this app's broker and queues too.", None
    ),
    window: str = option("--window", "Private: lets tests shorten the wait.", "5s", hidden=True),
    *,
    urls: URLs,
    as_json: AsJson = False,
) -> None:
    """Say what is wrong, why, and what to do. Exits 1 if there is a real problem."""
    seconds = to_seconds("--window", window)
    connections, _, registries = connect_with_apps(apps or [], urls)
    with progress("Watching", 100) as advance:
        findings, later = run_checkup(connections, registries, seconds, advance)
    problems = sum(finding.severity == "problem" for finding in findings)
    if as_json:
        print_json(to_json(findings))
    else:
        for finding in findings:
            _print_finding(finding)
        where = f"{counted(len(later.queues), 'queue')} on {connections.connection.url}"
        verdict = counted(problems, "problem") if problems else "No problem"
        if warnings := sum(finding.severity == "warning" for finding in findings):
            verdict += f" {'and' if problems else 'but'} {counted(warnings, 'warning')}"
        colour = "red" if problems else "yellow" if warnings else "green"
        console().print(Text(one_line(f"{verdict} in {where}."), colour))
    if problems:
        raise typer.Exit(1)


def _print_finding(finding: Finding) -> None:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(justify="right", style="dim", no_wrap=True, min_width=8)
    grid.add_column(overflow="fold")
    subject = f"{finding.queue}: " if finding.queue else ""
    grid.add_row(
        Text(finding.severity.capitalize(), f"not dim {_STYLES[finding.severity]}"),
        Text(one_line(subject + finding.finding), "bold"),
    )
    grid.add_row("Evidence", Text(one_line(finding.evidence)))
    grid.add_row("Remedy", Text(one_line(finding.remedy)))
    console().print(grid, "")
