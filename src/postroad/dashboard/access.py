"""Who may look, and which requests may act."""

import hmac
import re
import secrets
from collections.abc import Awaitable, Callable
from inspect import isawaitable
from typing import Protocol

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from postroad.core.errors import ConfigError

LOOPBACK = "localhost", "127.0.0.1", "::1"

_LOCAL_HOST = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:[0-9]+)?", re.IGNORECASE)
_SHORTEST_TOKEN = 16
_SESSION, _CSRF = "postroad_session", "postroad_csrf"


class Access(Protocol):
    async def check(self, request: Request) -> None:
        """Raise 401 to ask for the token, or 403."""


class ByLoopback:
    """A web page can point its own name at loopback, but it cannot forge the Host header."""

    async def check(self, request: Request) -> None:
        if not _LOCAL_HOST.fullmatch(request.headers.get("host", "")):
            raise HTTPException(
                403,
                "Without a token, the dashboard answers only to localhost. To reach it by another"
                " name, set POSTROAD_DASHBOARD_TOKEN.",
            )


class ByToken:
    def __init__(self, token: str) -> None:
        self._token = token.strip()
        if len(self._token) < _SHORTEST_TOKEN:
            raise ConfigError(
                f"The dashboard's token has {len(self._token)} characters, and needs at least"
                f" {_SHORTEST_TOKEN}. Make one with `openssl rand -hex 16`."
            )
        self._session = hmac.new(self._token.encode(), b"session", "sha256").hexdigest()

    async def check(self, request: Request) -> None:
        bearer = request.headers.get("authorization", "").removeprefix("Bearer ")
        if not (_same(bearer, self._token) or _same(request.cookies.get(_SESSION), self._session)):
            raise HTTPException(401)

    def log_in(self, request: Request, given: str, response: Response) -> bool:
        if is_right := _same(given.strip(), self._token):
            set_cookie(request, response, _SESSION, self._session)
        return is_right


class ByCallback:
    def __init__(self, authorize: Callable[[Request], bool | Awaitable[bool]]) -> None:
        self._authorize = authorize

    async def check(self, request: Request) -> None:
        verdict = await run_in_threadpool(self._authorize, request)
        if not (await verdict if isawaitable(verdict) else verdict):
            raise HTTPException(403, "You may not use this dashboard.")


def csrf_token(request: Request) -> str:
    """The browser's, or a new one that `keep_csrf_token` must give it."""
    return request.cookies.get(_CSRF) or secrets.token_hex(16)


def keep_csrf_token(request: Request, response: Response, token: str) -> None:
    if request.cookies.get(_CSRF) != token:
        set_cookie(request, response, _CSRF, token)


def check_csrf(request: Request, given: str) -> None:
    """The origin too, since any other server on this host can set our cookies."""
    site, origin = request.headers.get("sec-fetch-site"), request.headers.get("origin")
    if site is not None:  # It stays true behind a proxy that rewrites Host.
        is_foreign = site != "same-origin"
    else:
        host = request.headers.get("host")
        is_foreign = origin is not None and origin.partition("://")[2] != host
    if is_foreign or not given or not _same(request.cookies.get(_CSRF), given):
        raise HTTPException(
            403, "Nothing was changed, since the form did not come from this dashboard. Reload it."
        )


def set_cookie(request: Request, response: Response, name: str, value: str) -> None:
    """An empty value deletes it."""
    response.set_cookie(
        name,
        value,
        max_age=None if value else 0,
        path=request.scope.get("root_path") or "/",
        secure=request.scope["scheme"] == "https",
        httponly=True,
        samesite="lax",
    )


def _same(given: str | None, secret: str) -> bool:
    return hmac.compare_digest((given or "").encode(), secret.encode())
