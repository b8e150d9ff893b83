"""Lifespans and middleware: users' generators that yield once, as context managers."""

import inspect
from collections.abc import Callable
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    asynccontextmanager,
    contextmanager,
)
from typing import Any

from postroad.core.errors import ConfigError

Hook = Callable[..., AbstractContextManager[Any] | AbstractAsyncContextManager[Any]]


def to_hook(kind: str, function: Callable[..., Any], *parameters: str) -> Hook:
    """`kind` is "lifespan" or "middleware", and `parameters` names what it is called with."""
    name = getattr(function, "__name__", "wrap")
    try:
        inspect.signature(function).bind(*parameters)
    except TypeError:
        pass
    else:
        if inspect.isgeneratorfunction(function):
            return contextmanager(function)
        if inspect.isasyncgenfunction(function):
            return asynccontextmanager(function)
    raise ConfigError(
        f"{name} cannot be a {kind}. Write it as `def {name}({', '.join(parameters)}):` or with"
        " `async def`, with one yield and no @contextmanager."
    )
