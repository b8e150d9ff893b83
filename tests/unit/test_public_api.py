"""What is released can never be taken back. Only add to the pinned file."""

import inspect
from importlib import import_module
from pathlib import Path

import typer

from postroad.admin.api import Selectors
from postroad.cli import build
from postroad.core.options import SubscriptionOptions, TaskOptions
from postroad.dashboard import routes

PINNED = Path(__file__).with_name("public_api.txt")
MODULES = [
    "postroad",
    "postroad.dashboard",
    "postroad.testing",
    "postroad.integrations.asgi",
    "postroad.admin",
]
MADE_BY_US = {
    "postroad.Task",
    "postroad.Message",
    "postroad.Receipt",
    "postroad.Status",
    "postroad.TaskFailed",
    "postroad.testing.DeadLetter",
}


def describe(name, thing):
    if inspect.isclass(thing):
        yield name
        for member, value in vars(thing).items():
            if not member.startswith("_") or (member == "__init__" and name not in MADE_BY_US):
                yield from describe(f"{name}.{member}", value)
    elif inspect.isfunction(thing):
        yield name
        for position, p in enumerate(inspect.signature(thing).parameters.values()):
            if p.name != "self":
                place = "" if p.kind in (p.KEYWORD_ONLY, p.VAR_KEYWORD) else f"{position}: "
                yield f"{name}({place}{p.replace(annotation=p.empty)})"
    else:
        yield name


def commands(name, command):
    yield name
    shown = [p for p in command.params if not getattr(p, "hidden", False)]
    yield from (f"{name} {flag}" for p in shown for flag in p.opts)
    for word, each in getattr(command, "commands", {}).items():
        yield from commands(f"{name} {word}", each)


def public_api():
    for module in map(import_module, MODULES):
        for name in module.__all__:
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    yield from (
        f"option {name}"
        for name in sorted({*TaskOptions.__annotations__, *SubscriptionOptions.__annotations__})
    )
    yield from (f"selector {name}" for name in Selectors.__annotations__)
    yield from commands("$ postroad", typer.main.get_command(build()))
    yield from (f"GET {path}" for path in routes._PAGES)
    yield from (f"POST {path}" for path in routes._ACTIONS)


def test_the_public_api_is_as_pinned():
    assert set(public_api()) == set(PINNED.read_text().splitlines())
