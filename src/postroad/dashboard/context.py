"""What a page or an action is given: the request, and the state that requests share."""

import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar
from urllib.parse import quote, unquote, urlencode

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from postroad.admin.letter_summaries import LetterSummaries
from postroad.admin.queues import find_queue
from postroad.admin.sampler import LiveState, Sampler
from postroad.client.connections import Connections
from postroad.core.errors import ConfigError
from postroad.core.specs import QueueSpec
from postroad.core.text import brief
from postroad.core.urls import ConnectionURLs
from postroad.dashboard.access import csrf_token, set_cookie, set_csrf_cookie
from postroad.dashboard.submissions import Submissions, Tone
from postroad.dashboard.templating import templates
from postroad.runtime import io_thread

S = TypeVar("S", bound=str)

_MAX_NOTICE_LENGTH = 600


@dataclass
class DashboardState:
    """The state that requests share. It connects at the first request, which is after any fork."""

    urls: ConnectionURLs
    read_only: bool

    @cached_property
    def connections(self) -> Connections:
        return Connections(self.urls)

    @cached_property
    def sampler(self) -> Sampler:
        return Sampler(self.connections)

    @cached_property
    def letters(self) -> LetterSummaries:
        return LetterSummaries(self.connections.connection)

    @cached_property
    def submissions(self) -> Submissions:
        return Submissions(self.connections)


@dataclass
class RequestContext:
    """One request, with the means to read its input and to build its response."""

    state: DashboardState
    request: Request
    form: dict[str, str] = field(default_factory=dict)
    live: LiveState | None = None
    """None until the request has passed the access check."""
    can_log_out: bool = False

    def value(self, name: str) -> str:
        """Return a field of the form or else of the query string, or "" if neither has it."""
        return self.form.get(name, self.request.query_params.get(name, "")).strip()

    def require_actions(self) -> None:
        if self.state.read_only:
            raise HTTPException(403, "Nothing was changed, since this dashboard is read-only.")

    def choice(self, name: str, allowed: Sequence[S]) -> S:
        """Return a value that must be one of `allowed`. The first of them is the default."""
        text = self.value(name) or allowed[0]
        for each in allowed:
            if each == text:
                return each
        raise ConfigError(f"{name}={brief(text)} is not allowed. Give one of {', '.join(allowed)}.")

    @property
    def page(self) -> int:
        """The number of the page of a list that is asked for, from 1."""
        text = self.value("page") or "1"
        if not re.fullmatch("[1-9][0-9]{0,8}", text):
            raise ConfigError(f"page={brief(text)} is not a page. Give a whole number from 1.")
        return int(text)

    @property
    def is_refresh(self) -> bool:
        """Whether the browser asks only in order to update the page's live parts."""
        return "x-postroad-refresh" in self.request.headers

    async def queue(self) -> QueueSpec:
        """Return the queue that the path names, or respond with 404."""
        name = self.request.path_params["queue"]
        try:
            return await io_thread.arun(find_queue(self.state.connections.connection, name))
        except ConfigError as error:
            raise HTTPException(404, str(error)) from None

    def url(self, *parts: str, **query: object) -> str:
        """Build a link below the path where the dashboard is mounted."""
        path = "/".join(quote(part, safe="") for part in parts)
        given = urlencode({name: value for name, value in query.items() if value})
        return f"{self.request.scope.get('root_path', '')}/{path}{'?' * bool(given)}{given}"

    def here(self, **changes: object) -> str:
        """Link to this page with other query parameters. The link drops `page` unless given."""
        query = dict(self.request.query_params) | {"page": None} | changes
        return "?" + urlencode({name: value for name, value in query.items() if value})

    def render(self, template: str, status: int = 200, **values: Any) -> Response:
        csrf, cookie = csrf_token(self.request), self._notice_cookie(self.request.scope["path"])
        notice = unquote(self.request.cookies.get(cookie, ""))
        # A notice is shown once, so a background refresh must leave it for the next real page.
        notice = "" if self.is_refresh else notice
        tone, _, notice = notice.partition(" ")
        page = templates.get_template(f"{template}.html").render(
            url=self.url,
            here=self.here,
            request=self.request,
            status=status,
            has_store=self._has_store(),
            csrf=csrf,
            notice=notice,
            notice_tone="good" if tone == "good" else "warn",
            can_log_out=self.can_log_out,
            live=self.live,
            read_only=self.state.read_only,
            connections=self.live and self.state.connections,
            **values,
        )
        response = HTMLResponse(page, status)
        set_csrf_cookie(self.request, response, csrf)
        if notice:
            set_cookie(self.request, response, cookie, "")
        return response

    def _has_store(self) -> bool:
        """Whether there is a store, and it could be read at the latest sample."""
        snapshot = self.live and self.live.snapshot
        return bool(snapshot and self.state.connections.store and not snapshot.store_error)

    def redirect(self, url: str, notice: str = "", tone: Tone = "good") -> Response:
        """Redirect to a page, which shows `notice` in a banner."""
        response = RedirectResponse(url, 303)
        if notice:
            cookie = self._notice_cookie(unquote(url.partition("?")[0]))
            set_cookie(
                self.request, response, cookie, quote(f"{tone} {notice[:_MAX_NOTICE_LENGTH]}")
            )
        return response

    def _notice_cookie(self, path: str) -> str:
        """Each page has its own cookie, so that one tab never shows another tab's notice."""
        page = path.removeprefix(self.request.scope.get("root_path", ""))
        return f"postroad_notice_{zlib.crc32(page.encode()):x}"
