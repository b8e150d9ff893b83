"""Serving behind a reverse proxy that takes a prefix off each path."""

import re

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

_PREFIX = re.compile(r"(/[\w~-][\w.~-]*)+", re.ASCII)


class ForwardedPrefix:
    """Puts back the prefix that `X-Forwarded-Prefix` names, so that links and cookies have it."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        root = scope.get("root_path", "")
        # A server with a root path of its own has been told of the prefix already.
        if scope["type"] == "http" and not scope.get("app_root_path", root):
            prefix = Headers(scope=scope).get("x-forwarded-prefix", "").rstrip("/")
            if _PREFIX.fullmatch(prefix):
                scope = {**scope, "root_path": prefix + root, "path": prefix + scope["path"]}
        await self._app(scope, receive, send)
