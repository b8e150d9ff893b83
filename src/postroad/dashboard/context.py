"""What a page or an action is given: the request, and the state that requests share."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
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
from postroad.core.urls import ConnectionURLs
from postroad.dashboard.access import csrf_token, set_cookie, set_csrf_cookie
from postroad.dashboard.submissions import Submissions, Tone
from postroad.dashboard.templating import templates
from postroad.runtime import io_thread

_NOTICE = "postroad_notice"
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

    def render(self, template: str, status: int = 200, **values: Any) -> Response:
        csrf, notice = csrf_token(self.request), unquote(self.request.cookies.get(_NOTICE, ""))
        # A notice is shown once, so a background refresh must leave it for the next real page.
        notice = "" if "x-postroad-refresh" in self.request.headers else notice
        tone, _, notice = notice.partition(" ")
        page = templates.get_template(f"{template}.html").render(
            url=self.url,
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
            set_cookie(self.request, response, _NOTICE, "")
        return response

    def redirect(self, url: str, notice: str = "", tone: Tone = "good") -> Response:
        """Redirect to a page, which shows `notice` in a banner."""
        response = RedirectResponse(url, 303)
        if notice:
            set_cookie(
                self.request, response, _NOTICE, quote(f"{tone} {notice[:_MAX_NOTICE_LENGTH]}")
            )
        return response
