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
from postroad.core.urls import ConnectionURLs
from postroad.dashboard.sessions import Sessions

LOOPBACK = "localhost", "127.0.0.1", "::1"

_LOCAL_HOST = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:[0-9]+)?", re.IGNORECASE)
_MIN_TOKEN_LENGTH = 16
_CSRF_COOKIE = "postroad_csrf"


class LoginRequired(Exception):
    """The request needs a session, so it gets the login form."""


class AccessPolicy(Protocol):
    """Decides whether a request may use the dashboard."""

    async def check(self, request: Request) -> Response | None:
        """Admit the request with None. Refuse it by raising, or with the response that it gets."""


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

    def __init__(self, token: str, urls: ConnectionURLs) -> None:
        self._token = token.strip()
        if len(self._token) < _MIN_TOKEN_LENGTH:
            raise ConfigError(
                f"The dashboard's token has {len(self._token)} characters, and needs at least"
                f" {_MIN_TOKEN_LENGTH}. Make one with `openssl rand -hex 16`."
            )
        self._sessions = Sessions(self._token, urls)

    async def check(self, request: Request) -> None:
        bearer = re.sub(r"(?i)^bearer +", "", request.headers.get("authorization", ""))
        if not (_matches_secret(bearer, self._token) or await self.has_session(request)):
            raise LoginRequired

    async def has_session(self, request: Request) -> bool:
        return await self._sessions.is_open(request.cookies.get(self._cookie(request), ""))

    def log_in(self, request: Request, given: str, response: Response) -> bool:
        if is_right := _matches_secret(given.strip(), self._token):
            set_cookie(request, response, self._cookie(request), self._sessions.open())
        return is_right

    async def log_out(self, request: Request, response: Response) -> None:
        await self._sessions.close(request.cookies.get(self._cookie(request), ""))
        set_cookie(request, response, self._cookie(request), "")

    def _cookie(self, request: Request) -> str:
        """Browsers share cookies between the ports of a host, so each dashboard names its own."""
        root = request.scope.get("root_path", "")
        return f"postroad_session_{self._sessions.sign(f'cookie {root}')[:8]}"


class CallbackAccess:
    """Admits the requests for which the user's `authorize` function returns true."""

    def __init__(self, authorize: Callable[[Request], bool | Awaitable[bool]]) -> None:
        self._authorize = authorize

    async def check(self, request: Request) -> Response | None:
        verdict: object = await run_in_threadpool(self._authorize, request)
        verdict = await verdict if isawaitable(verdict) else verdict
        # A response, such as a redirect to a login page, is truthy but must admit nobody.
        if isinstance(verdict, Response):
            return verdict
        if not verdict:
            raise HTTPException(403, "You may not use this dashboard.")
        return None


def csrf_token(request: Request) -> str:
    """Return the browser's CSRF token, or a new one for `set_csrf_cookie` to send."""
    return request.cookies.get(_CSRF_COOKIE) or secrets.token_hex(16)


def set_csrf_cookie(request: Request, response: Response, token: str) -> None:
    """All dashboards on a host share this cookie, so that none of them replaces another's."""
    if request.cookies.get(_CSRF_COOKIE) != token:
        set_cookie(request, response, _CSRF_COOKIE, token, path="/")


def check_csrf(request: Request, given: str) -> None:
    """Refuse a form that did not come from the dashboard.

    The origin is checked as well as the token, because any other server on this host can set our
    cookies.
    """
    site, origin = request.headers.get("sec-fetch-site"), request.headers.get("origin")
    if site is not None:  # This header is reliable even behind a proxy that rewrites Host.
        is_foreign = site != "same-origin"
    else:
        hosts = request.headers.get("host"), request.headers.get("x-forwarded-host")
        is_foreign = origin is not None and origin.partition("://")[2] not in hosts
    if is_foreign or not given or not _matches_secret(request.cookies.get(_CSRF_COOKIE), given):
        raise HTTPException(
            403, "Nothing was changed, since the form did not come from this dashboard. Reload it."
        )


def set_cookie(request: Request, response: Response, name: str, value: str, path: str = "") -> None:
    """Set a cookie for the dashboard's path. An empty value deletes the cookie."""
    response.set_cookie(
        name,
        value,
        max_age=None if value else 0,
        path=path or request.scope.get("root_path") or "/",
        secure="https" in (request.scope["scheme"], request.headers.get("x-forwarded-proto")),
        httponly=True,
        samesite="lax",
    )


def _matches_secret(given: str | None, secret: str) -> bool:
    return hmac.compare_digest((given or "").encode(), secret.encode())
