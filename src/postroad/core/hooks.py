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

from postroad.core.codec.signatures import signature_of
from postroad.core.errors import ConfigError

Hook = Callable[..., AbstractContextManager[Any] | AbstractAsyncContextManager[Any]]


def to_hook(kind: str, function: Callable[..., Any], *parameters: str) -> Hook:
    """Check a user's generator, and turn it into a function that returns a context manager.

    `kind` is "lifespan" or "middleware". `parameters` names the arguments that it is called with.
    """
    name = getattr(function, "__name__", "wrap")
    try:
        signature_of(function).bind(*parameters)
    except TypeError:
        pass
    else:
        if inspect.isgeneratorfunction(function):
            manager = contextmanager(function)
            return lambda *args: _SyncHook(kind, name, manager(*args))
        if inspect.isasyncgenfunction(function):
            async_manager = asynccontextmanager(function)
            return lambda *args: _AsyncHook(kind, name, async_manager(*args))
    raise ConfigError(
        f"{name} cannot be a {kind}. Write it as `def {name}({', '.join(parameters)}):` or with"
        " `async def`, with one yield and no @contextmanager."
    )


class _CheckedHook:
    """Replaces contextlib's "generator didn't yield" with an error that names the generator."""

    def __init__(self, kind: str, name: str, manager: Any) -> None:
        self._kind = kind
        self._name = name
        self._manager = manager

    def _explain(self, error: RuntimeError) -> None:
        # The traceback has our frame and contextlib's. A third would be the user's own code.
        inner = error.__traceback__ and error.__traceback__.tb_next
        if inner is None or inner.tb_next or not str(error).startswith("generator didn't"):
            return
        fault = "returned before its yield" if "yield" in str(error) else "yielded twice"
        remedy = " To refuse a message, raise Reject." if self._kind == "middleware" else ""
        raise ConfigError(
            f"The {self._kind} {self._name} {fault}. It must yield exactly once.{remedy}"
        ) from None


class _SyncHook(_CheckedHook):
    def __enter__(self) -> None:
        try:
            self._manager.__enter__()
        except RuntimeError as error:
            self._explain(error)
            raise

    def __exit__(self, *exception: Any) -> bool:
        try:
            return bool(self._manager.__exit__(*exception))
        except RuntimeError as error:
            self._explain(error)
            raise


class _AsyncHook(_CheckedHook):
    async def __aenter__(self) -> None:
        try:
            await self._manager.__aenter__()
        except RuntimeError as error:
            self._explain(error)
            raise

    async def __aexit__(self, *exception: Any) -> bool:
        try:
            return bool(await self._manager.__aexit__(*exception))
        except RuntimeError as error:
            self._explain(error)
            raise
