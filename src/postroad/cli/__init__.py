"""The `postroad` command. It exits 0 on success, 1 if the work failed, and 2 on a wrong input."""

import gc
import sys
from collections.abc import Iterable
from importlib import import_module
from typing import Annotated

import typer

from postroad.core.errors import PostroadError, Unavailable

_MODULE_OF = {
    "worker": "worker",
    "demo": "demo",
    "enqueue": "send",
    "publish": "send",
    "queues": "queues",
    "dead": "dead",
    "replay": "queues",
    "pause": "queues",
    "resume": "queues",
    "purge": "queues",
    "remove": "queues",
    "trace": "trace",
    "doctor": "doctor",
    "dashboard": "dashboard",
    "asyncapi": "asyncapi",
    "migrate": "migrate",
}


def build(commands: Iterable[str] = _MODULE_OF) -> typer.Typer:
    # Typer's own tracebacks would show local variables, and with them passwords.
    cli = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    cli.callback()(_postroad)
    for name in commands:
        command = getattr(import_module(f"postroad.cli.{_MODULE_OF[name]}"), name)
        if isinstance(command, typer.Typer):
            cli.add_typer(command, name=name)
        else:
            cli.command()(command)
    return cli


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version  # Too slow to load for every command.

        print(f"postroad {version('postroad')}")
        raise typer.Exit


def _postroad(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Tasks and events between services."""
    gc.freeze()  # Walking all that was imported, at exit, would be a fifth of a short command.


def main(arguments: list[str] | None = None, name: str = "postroad") -> None:
    # Only the command asked for is loaded, which keeps a worker's supervisor small.
    asked = _MODULE_OF.keys() & (sys.argv[1:] if arguments is None else arguments)[:1]
    try:
        build(asked or _MODULE_OF)(arguments, prog_name=name)
    except PostroadError as error:
        from postroad.cli.output import complain  # It brings rich, which a supervisor can spare.

        remedy = " Check the URL, and that its server is up." * isinstance(error, Unavailable)
        complain(f"Error: {error}{remedy}")
        sys.exit(2 if isinstance(error, ValueError) else 1)
