"""Middleware for FastAPI, Starlette and any other ASGI app."""

import re
from collections.abc import Awaitable, Callable, Iterable, MutableMapping
from typing import Any

from postroad.core.envelope import MAX_LABEL_BYTES
from postroad.core.message import use_tid

__all__ = ["TIDMiddleware"]

_Event = MutableMapping[str, Any]
_Receive = Callable[[], Awaitable[Any]]
_Send = Callable[[Any], Awaitable[None]]

_HEADER = b"x-request-id"
_RESPONSE_STARTS = "http.response.start", "websocket.accept", "websocket.http.response.start"
# Only printable ASCII is accepted, because the id goes into a response header, brokers and logs.
_REQUEST_ID = re.compile(rb"[ -~]{1,%d}" % MAX_LABEL_BYTES)
_TRACEPARENT = re.compile(
    rb"(?!ff)[0-9a-f]{2}-(?!0{32})(?P<trace_id>[0-9a-f]{32})"
    rb"-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}(-.*)?"
)


class TIDMiddleware:
    """Gives every message that a request sends the same transaction id (TID).

    The TID is the request's `X-Request-ID`, or else the trace id of its `traceparent`, or else a
    new id. The response carries it as `X-Request-ID`.

    Args:
        app: The ASGI app to wrap. `api.add_middleware(TIDMiddleware)` passes it for you.
    """

    def __init__(self, app: Callable[..., Awaitable[None]]) -> None:
        self._app = app

    async def __call__(self, scope: Any, receive: _Receive, send: _Send) -> None:
        if scope["type"] not in ("http", "websocket"):
            return await self._app(scope, receive, send)

        async def send_with_tid(event: _Event) -> None:
            if event["type"] in _RESPONSE_STARTS:
                others = [pair for pair in event.get("headers", ()) if pair[0].lower() != _HEADER]
                event = {**event, "headers": [*others, (_HEADER, tid.encode())]}
            await send(event)

        with use_tid(_tid_in(scope["headers"])) as tid:
            return await self._app(scope, receive, send_with_tid)


def _tid_in(headers: Iterable[tuple[bytes, bytes]]) -> str | None:
    values = {name.lower(): value.strip() for name, value in headers}
    if given := _REQUEST_ID.fullmatch(values.get(_HEADER, b"")):
        return given[0].decode()
    parent = _TRACEPARENT.fullmatch(values.get(b"traceparent", b""))
    return parent["trace_id"].decode() if parent else None
