"""`manage.py postroad`: the command line, on the project's app."""

import os
from argparse import REMAINDER, ArgumentParser
from typing import Any

from django.core.management.base import BaseCommand, CommandError

from postroad.cli import main
from postroad.core.errors import ConfigError
from postroad.integrations.django._settings import project_app

__all__: list[str] = []

_APP = "postroad.integrations.django._project:app"
_APP_ARGUMENTS = {
    "worker": [_APP],
    "doctor": [_APP],
    "asyncapi": [_APP],
    "queues": ["--app", _APP],
}


class Command(BaseCommand):  # type: ignore[misc]
    help = "Run a Postroad command, such as worker or queues, on the app that POSTROAD_APP names."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "arguments", nargs=REMAINDER, help="The command and its options. None lists them."
        )

    def handle(self, arguments: list[str], **_: Any) -> None:
        command, *options = arguments or ["--help"]
        if command not in (*_APP_ARGUMENTS, "demo"):
            _default_to_the_apps_urls()
        try:
            main([command, *_APP_ARGUMENTS.get(command, []), *options], "manage.py postroad")
        except SystemExit as ending:
            if ending.code:  # Otherwise return, for the sake of `call_command`.
                raise


def _default_to_the_apps_urls() -> None:
    try:
        urls = project_app()._registry.connections().urls
    except ConfigError as error:
        raise CommandError(error, returncode=2) from None
    for role, url in vars(urls).items():
        if url:
            os.environ[f"POSTROAD_{role.upper()}"] = url
