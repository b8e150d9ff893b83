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
    """Create the dashboard as an ASGI app, to mount in your own web app.

    It does no I/O until its first request. It needs the extra `postroad[dashboard]`.

        api.mount("/queues", create_app(authorize=lambda request: request.user.is_staff))

    Args:
        token: A secret of at least 16 characters. People log in with it, and scripts send it as
            `Authorization: Bearer`. Give either this or `authorize`.
        authorize: A sync or async function that receives each Starlette `Request`, and returns
            whether it may use the dashboard. It may also raise an `HTTPException`, such as a
            redirect to your login page.
        broker: The broker's URL. Defaults to `POSTROAD_BROKER`, and then to
            `sqlite:///postroad.db`.
        store: The store's URL. Defaults to `POSTROAD_STORE`, and then to the broker.
        read_only: Refuse every action: redrive, delete, cancel, pause, resume and replay.

    Raises:
        ValueError: Both or neither of `token` and `authorize` are given, the token is too short,
            or the extra is not installed.
    """
    _require_extra()
    from postroad.dashboard.access import CallbackAccess, TokenAccess
    from postroad.dashboard.routes import build

    if (token is None) == (authorize is None):
        raise ConfigError(
            "The dashboard shows payloads and deletes messages, so say who may use it. Give either"
            " token=, a secret to log in with, or authorize=, a function of the request."
        )
    urls = ConnectionURLs(broker, store)
    access = TokenAccess(token or "", urls) if authorize is None else CallbackAccess(authorize)
    return build(urls, access, read_only)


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
