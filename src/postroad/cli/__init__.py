"""The `postroad` command. It exits 0 on success, 1 if the work failed, and 2 on a wrong input."""

import gc
import sys
from collections.abc import Iterable
from importlib import import_module
from typing import Annotated

import typer

from postroad.cli.options import expand_groups
from postroad.core.errors import PostroadError, Unavailable

_MODULE_OF = {
    "worker": "worker",
    "demo": "demo",
    "enqueue": "send",
    "publish": "send",
    "queues": "queues",
    "peek": "peek",
    "dead": "dead_letters",
    "status": "statuses",
    "cancel": "statuses",
    "schedules": "schedules",
    "replay": "queues",
    "pause": "queues",
    "resume": "queues",
    "purge": "queues",
    "remove": "queues",
    "trace": "trace",
    "doctor": "doctor",
    "dashboard": "dashboard",
    "asyncapi": "apps",
    "migrate": "migrate",
}
"""The module that defines each command, in the order that `--help` lists them."""


def build(commands: Iterable[str] = _MODULE_OF) -> typer.Typer:
    """Make the Typer app, importing only the modules of these commands."""
    # Typer's own tracebacks would show local variables, and with them passwords.
    cli = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    cli.callback()(_postroad)
    for name in commands:
        command = getattr(import_module(f"postroad.cli.{_MODULE_OF[name]}"), name)
        if isinstance(command, typer.Typer):
            cli.add_typer(command, name=name)
        else:
            cli.command()(expand_groups(command))
    return cli


def _show_version(requested: bool) -> None:
    if requested:
        from importlib.metadata import version  # This is too slow to import for every command.

        print(f"postroad {version('postroad')}")
        raise typer.Exit


def _postroad(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Tasks and events between services."""
    # At exit, the garbage collector would spend a fifth of a short command on imported objects.
    gc.freeze()


def main(arguments: list[str] | None = None, name: str = "postroad") -> None:
    """Run the command line. `arguments` defaults to the process's own."""
    # Only the requested command is loaded, which keeps a worker's supervisor small.
    requested = _MODULE_OF.keys() & (sys.argv[1:] if arguments is None else arguments)[:1]
    try:
        build(requested or _MODULE_OF)(arguments, prog_name=name)
    except PostroadError as error:
        from postroad.cli.output import print_stderr  # Late, to keep rich out of supervisors.

        remedy = " Check the URL, and that its server is up." * isinstance(error, Unavailable)
        print_stderr(f"Error: {error}{remedy}")
        sys.exit(2 if isinstance(error, ValueError) else 1)
