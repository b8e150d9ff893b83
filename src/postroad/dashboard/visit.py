"""One request, with what pages and actions need to answer it."""

import time
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from typing import Any
from urllib.parse import quote, unquote, urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from postroad.admin.error_groups import Surveyor
from postroad.admin.queues import find_queue
from postroad.admin.watch import Picture, Watcher
from postroad.client.connections import Connections
from postroad.core.errors import ConfigError
from postroad.core.specs import QueueSpec
from postroad.core.text import counted, printable, span
from postroad.core.urls import ConnectionURLs
from postroad.dashboard.access import csrf_token, keep_csrf_token, set_cookie
from postroad.runtime import io_thread

_NOTICE = "postroad_notice"


@dataclass
class Desk:
    """What lasts between requests. It connects at the first, so after any fork."""

    addresses: ConnectionURLs
    read_only: bool

    @cached_property
    def connections(self) -> Connections:
        return Connections(self.addresses)

    @cached_property
    def watcher(self) -> Watcher:
        return Watcher(self.connections)

    @cached_property
    def surveyor(self) -> Surveyor:
        return Surveyor(self.connections.connection)


@dataclass
class Visit:
    desk: Desk
    request: Request
    form: dict[str, str] = field(default_factory=dict)
    picture: Picture | None = None
    """None until the visitor has been let in."""

    def value(self, name: str) -> str:
        """From the form, or else the query."""
        return self.form.get(name, self.request.query_params.get(name, "")).strip()

    async def queue(self) -> QueueSpec:
        name = self.request.path_params["queue"]
        try:
            return await io_thread.arun(find_queue(self.desk.connections.connection, name))
        except ConfigError as error:
            raise HTTPException(404, str(error)) from None

    def url(self, *parts: str, **query: object) -> str:
        path = "/".join(quote(part, safe="") for part in parts)
        given = urlencode({name: value for name, value in query.items() if value})
        return f"{self.request.scope.get('root_path', '')}/{path}{'?' * bool(given)}{given}"

    def render(self, template: str, status: int = 200, **context: Any) -> Response:
        csrf, notice = csrf_token(self.request), unquote(self.request.cookies.get(_NOTICE, ""))
        # A refresh of the figures must not swallow a notice that is meant for the next page.
        notice = "" if "x-postroad-refresh" in self.request.headers else notice
        page = _templates.get_template(f"{template}.html").render(
            url=self.url,
            csrf=csrf,
            notice=notice,
            picture=self.picture,
            read_only=self.desk.read_only,
            connections=self.picture and self.desk.connections,
            **context,
        )
        response = HTMLResponse(page, status)
        keep_csrf_token(self.request, response, csrf)
        if notice:
            set_cookie(self.request, response, _NOTICE, "")
        return response

    def redirect(self, url: str, notice: str = "") -> Response:
        response = RedirectResponse(url, 303)
        if notice:
            set_cookie(self.request, response, _NOTICE, quote(notice))
        return response


def _as_text(value: object) -> object:
    """Autoescape sees to markup. This spells out what would be invisible or reorder the line."""
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _figure(value: float | None) -> str:
    if value is None:
        return "?"
    return f"{value:,.0f}" if isinstance(value, int) or value >= 10 or not value else f"{value:.1f}"


def _utc(moment: float | datetime) -> str:
    if not isinstance(moment, datetime):
        moment = datetime.fromtimestamp(moment, UTC)
    return f"{moment:%Y-%m-%d %H:%M:%S} UTC"


def _ago(timestamp: float) -> str:
    seconds = time.time() - timestamp
    return "just now" if seconds < 2 else f"{span(seconds)} ago"


_templates = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    finalize=_as_text,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters |= {
    "span": span,
    "counted": counted,
    "figure": _figure,
    "utc": _utc,
    "ago": _ago,
}
