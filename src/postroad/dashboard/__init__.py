"""The dashboard, as an ASGI app."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from postroad.core.errors import ConfigError
from postroad.core.urls import ConnectionURLs

if TYPE_CHECKING:
    from starlette.requests import Request
    from starlette.types import ASGIApp

__all__ = ["create_app"]


def create_app(
    *,
    token: str | None = None,
    authorize: "Callable[[Request], bool | Awaitable[bool]] | None" = None,
    broker: str | None = None,
    store: str | None = None,
    read_only: bool = False,
) -> "ASGIApp":
    """The dashboard, to mount in your own app. It does no I/O until its first request.

    Give either a `token` that people log in with, or `authorize`, which is asked about each
    request. The URLs default to `POSTROAD_BROKER` and `POSTROAD_STORE`.
    """
    _require_extra()
    from postroad.dashboard.access import ByCallback, ByToken
    from postroad.dashboard.routes import build

    if (token is None) == (authorize is None):
        raise ConfigError(
            "The dashboard shows payloads and deletes messages, so say who may use it. Give either"
            " token=, a secret to log in with, or authorize=, a function of the request."
        )
    access = ByToken(token or "") if authorize is None else ByCallback(authorize)
    return build(ConnectionURLs(broker, store), access, read_only)


def _require_extra() -> None:
    try:
        import jinja2  # noqa: F401
        import starlette  # noqa: F401
        import uvicorn  # noqa: F401
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"The dashboard needs the {error.name} package, which is not installed."
            " Install Postroad with its 'dashboard' extra: postroad[dashboard]."
        ) from None
