"""The arguments that commands share."""

import re
from typing import Annotated

import typer

from postroad.core.errors import ConfigError

Queue = Annotated[str, typer.Argument(help="A queue's name, such as billing.card.charge.")]
Broker = Annotated[
    str | None,
    typer.Option(
        "--broker",
        metavar="URL",
        help="Defaults to POSTROAD_BROKER, and then to sqlite:///postroad.db.",
    ),
]
Store = Annotated[
    str | None,
    typer.Option("--store", metavar="URL", help="Defaults to POSTROAD_STORE, and then the broker."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
Yes = Annotated[bool, typer.Option("--yes", help="Do not ask first.")]


def to_address(option: str, text: str) -> tuple[str, int]:
    found = re.fullmatch(r"(?:(?:\[(.+)\]|([^:]+)):)?([0-9]{1,5})", text.strip())
    if found is None or not 0 < int(found[3]) < 2**16:
        raise ConfigError(
            f"{option} {text!r} is not an address. Give a port from 1 to 65535 for loopback, such"
            " as 9100, or HOST:PORT, such as 0.0.0.0:9100."
        )
    return found[1] or found[2] or "127.0.0.1", int(found[3])
