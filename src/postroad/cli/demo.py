"""`postroad demo`: runs the scenario of `postroad.demo`, and prints its progress and checks."""

import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import typer
from rich.console import Group
from rich.live import Live
from rich.table import Column
from rich.text import Text

from postroad.cli.dashboard import DEFAULT_PORT, Port, open_dashboard
from postroad.cli.options import (
    URLs,
    flag,
)
from postroad.cli.output import console, print_stderr, print_stdout, table
from postroad.cli.queues import stats_table
from postroad.core.urls import ConnectionURLs

if TYPE_CHECKING:
    from postroad.demo.scenario import Scenario


def demo(
    dashboard: bool = flag("--dashboard", "Show it in the dashboard, and go on until Ctrl-C."),
    port: Port = DEFAULT_PORT,
    *,
    urls: URLs,
) -> None:
    """Watch an order checkout get through failures, on a temporary file or your broker."""
    from postroad.demo.scenario import Scenario

    if urls.store:
        print_stderr("Note: the demo does not use --store. Its shop has a temporary database.")
    # SIGTERM raises KeyboardInterrupt, so that leaving the block below stops the workers.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        TemporaryDirectory(prefix="postroad-demo-") as folder,
        Scenario(urls.broker, Path(folder)) as scenario,
    ):
        if dashboard:
            server = open_dashboard(ConnectionURLs(), port)
            threading.Thread(target=server.run, daemon=True).start()
        _narrate(scenario)
        _show_checks(scenario)
        if dashboard:
            with suppress(KeyboardInterrupt):
                print_stdout(f"Orders keep coming at {server.url} until you press Ctrl-C.")
                scenario.run_forever()


def _narrate(scenario: "Scenario") -> None:
    from postroad.demo import shop

    screen = console()
    screen.print(Text(f"An order checkout on {scenario.url}\nIts code is {shop.__file__}\n", "dim"))
    with Live(console=screen, auto_refresh=False) as live:
        for line in scenario.run():
            if line is not None:
                screen.print(Text.assemble((f"{scenario.elapsed:4.1f}s  ", "dim"), line))
            elif sys.stdout.isatty():
                live.update(Group("", stats_table(scenario.stats)), refresh=True)
        live.update("")
    screen.print(stats_table(scenario.stats))


def _show_checks(scenario: "Scenario") -> None:
    screen, checks = console(), scenario.results()
    rows = [
        (Text("ok", "green") if check.passed else Text("FAILED", "red"), check.name, check.result)
        for check in checks
    ]
    screen.print()
    screen.print(table([Column(""), Column("Tally"), Column("What the handlers did")], rows))
    if not all(check.passed for check in checks):
        print_stderr(f"\nThe demo failed. The end of the workers' log:\n{scenario.log_tail()}")
        raise typer.Exit(1)
    screen.print(Text(f"\nNothing was lost, in {scenario.elapsed:.1f} s.", "bold green"))
