"""Decides who may use the dashboard, and protects its forms from cross-site requests (CSRF)."""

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
_MIN_TOKEN_LENGTH = 16
_SESSION_COOKIE, _CSRF_COOKIE = "postroad_session", "postroad_csrf"


class AccessPolicy(Protocol):
    """Decides whether a request may use the dashboard."""

    async def check(self, request: Request) -> None:
        """Raise an HTTP 401 to show the login form, or a 403 to refuse the request."""


class LoopbackAccess:
    """Admits requests whose Host header names loopback.

    Listening on loopback is not enough, because a web page can point its own domain at 127.0.0.1.
    But it cannot forge the Host header.
    """

    async def check(self, request: Request) -> None:
        if not _LOCAL_HOST.fullmatch(request.headers.get("host", "")):
            raise HTTPException(
                403,
                "Without a token, the dashboard answers only to localhost. To reach it by another"
                " name, set POSTROAD_DASHBOARD_TOKEN.",
            )


class TokenAccess:
    """Admits requests that carry the token, or the session cookie from logging in with it."""

    def __init__(self, token: str) -> None:
        self._token = token.strip()
        if len(self._token) < _MIN_TOKEN_LENGTH:
            raise ConfigError(
                f"The dashboard's token has {len(self._token)} characters, and needs at least"
                f" {_MIN_TOKEN_LENGTH}. Make one with `openssl rand -hex 16`."
            )
        self._session = hmac.new(self._token.encode(), b"session", "sha256").hexdigest()

    async def check(self, request: Request) -> None:
        bearer = request.headers.get("authorization", "").removeprefix("Bearer ")
        if not (
            _matches_secret(bearer, self._token)
            or _matches_secret(request.cookies.get(_SESSION_COOKIE), self._session)
        ):
            raise HTTPException(401)

    def log_in(self, request: Request, given: str, response: Response) -> bool:
        if is_right := _matches_secret(given.strip(), self._token):
            set_cookie(request, response, _SESSION_COOKIE, self._session)
        return is_right


class CallbackAccess:
    """Admits the requests for which the user's `authorize` function returns true."""

    def __init__(self, authorize: Callable[[Request], bool | Awaitable[bool]]) -> None:
        self._authorize = authorize

    async def check(self, request: Request) -> None:
        verdict = await run_in_threadpool(self._authorize, request)
        if not (await verdict if isawaitable(verdict) else verdict):
            raise HTTPException(403, "You may not use this dashboard.")


def csrf_token(request: Request) -> str:
    """Return the browser's CSRF token, or a new one for `set_csrf_cookie` to send."""
    return request.cookies.get(_CSRF_COOKIE) or secrets.token_hex(16)


def set_csrf_cookie(request: Request, response: Response, token: str) -> None:
    if request.cookies.get(_CSRF_COOKIE) != token:
        set_cookie(request, response, _CSRF_COOKIE, token)


def check_csrf(request: Request, given: str) -> None:
    """Refuse a form that did not come from the dashboard.

    The origin is checked as well as the token, because any other server on this host can set our
    cookies.
    """
    site, origin = request.headers.get("sec-fetch-site"), request.headers.get("origin")
    if site is not None:  # This header is reliable even behind a proxy that rewrites Host.
        is_foreign = site != "same-origin"
    else:
        host = request.headers.get("host")
        is_foreign = origin is not None and origin.partition("://")[2] != host
    if is_foreign or not given or not _matches_secret(request.cookies.get(_CSRF_COOKIE), given):
        raise HTTPException(
            403, "Nothing was changed, since the form did not come from this dashboard. Reload it."
        )


def set_cookie(request: Request, response: Response, name: str, value: str) -> None:
    """Set a cookie for the dashboard's path. An empty value deletes the cookie."""
    response.set_cookie(
        name,
        value,
        max_age=None if value else 0,
        path=request.scope.get("root_path") or "/",
        secure=request.scope["scheme"] == "https",
        httponly=True,
        samesite="lax",
    )


def _matches_secret(given: str | None, secret: str) -> bool:
    return hmac.compare_digest((given or "").encode(), secret.encode())
