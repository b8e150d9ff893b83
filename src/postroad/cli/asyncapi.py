"""`asyncapi`."""

import sys
from contextlib import redirect_stdout
from typing import Annotated

import typer

from postroad.admin.asyncapi import describe
from postroad.cli.output import print_json
from postroad.core.text import to_json
from postroad.worker.loading import load_registry
from postroad.worker.process.launch import import_path


def asyncapi(
    app: Annotated[str, typer.Argument(metavar="MODULE:APP", help="Such as shop.billing:app.")],
) -> None:
    """Print an app's tasks and events as an AsyncAPI 3 document, in JSON."""
    sys.path[:] = import_path()
    with redirect_stdout(sys.stderr):  # What its modules print must not spoil the document.
        registry = load_registry(app)
    print_json(to_json(describe(registry, app.partition(":")[0])))
