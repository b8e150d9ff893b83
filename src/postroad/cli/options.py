"""Short ways to declare options and arguments, and those that several commands share.

A worker's supervisor loads this module and should stay small, so import little here.
"""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Annotated, Any

import typer

from postroad.core.errors import ConfigError
from postroad.core.urls import ConnectionURLs


def flag(name: str, help: str) -> Any:
    """Declare an option that takes no value, as in `burst: bool = flag("--burst", "...")`."""
    return typer.Option(False, name, help=help)


def option(usage: str, help: str, default: object = None, **settings: Any) -> Any:
    """Declare an option by its usage, such as "--grace TIME". A default of `...` requires it."""
    name, _, metavar = usage.partition(" ")
    return typer.Option(default, name, metavar=metavar or None, help=help, **settings)


def argument(metavar: str | None, help: str, default: object = ...) -> Any:
    """Declare a positional argument. It is required unless it has a default."""
    return typer.Argument(default, metavar=metavar, help=help)


@dataclass(frozen=True)
class OptionGroup:
    """Marks a command's parameter that stands for several options.

    The options are the parameters of `build`, and the command receives what `build` returns.
    """

    build: Callable[..., object]


def expand_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap a command so that Typer sees each `OptionGroup` as the options in it."""
    groups: dict[str, OptionGroup] = {}
    parameters: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        match getattr(parameter.annotation, "__metadata__", ()):
            case [OptionGroup() as group]:
                groups[name] = group
                parameters += inspect.signature(group.build).parameters.values()
            case _:
                parameters.append(parameter)

    @wraps(command)
    def run(**values: Any) -> None:
        for name, group in groups.items():
            members = inspect.signature(group.build).parameters
            values[name] = group.build(**{member: values.pop(member) for member in members})
        command(**values)

    run.__annotations__ = {each.name: each.annotation for each in parameters}
    run.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [each.replace(kind=each.KEYWORD_ONLY) for each in parameters]
    )
    return run


def _urls(
    broker: str | None = option(
        "--broker URL", "Defaults to POSTROAD_BROKER, and then to sqlite:///postroad.db."
    ),
    store: str | None = option("--store URL", "Defaults to POSTROAD_STORE, and then the broker."),
) -> ConnectionURLs:
    return ConnectionURLs(broker, store)


URLs = Annotated[ConnectionURLs, OptionGroup(_urls)]
"""`--broker` and `--store`. It has no default, so put it after a `*` if an option precedes it."""

Queue = Annotated[str, typer.Argument(help="A queue's name, such as billing.card.charge.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
Yes = Annotated[bool, typer.Option("--yes", help="Do not ask first.")]


def parse_address(option_name: str, text: str) -> tuple[str, int]:
    """Split `[HOST:]PORT` into a host and a port. The default host is loopback."""
    found = re.fullmatch(r"(?:(?:\[(.+)\]|([^:]+)):)?([0-9]{1,5})", text.strip())
    if found is None or not 0 < int(found[3]) < 2**16:
        raise ConfigError(
            f"{option_name} {text!r} is not an address. Give a port from 1 to 65535 for loopback,"
            " such as 9100, or HOST:PORT, such as 0.0.0.0:9100."
        )
    return found[1] or found[2] or "127.0.0.1", int(found[3])
