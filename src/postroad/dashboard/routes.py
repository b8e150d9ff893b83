"""The table of routes, and the steps that they share: access, forms, errors and headers."""

from collections.abc import Awaitable, Callable
from functools import partial
from urllib.parse import parse_qsl

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from postroad.core.errors import PostroadError
from postroad.core.urls import ConnectionURLs
from postroad.dashboard import actions, dead_letter_pages, pages
from postroad.dashboard.access import AccessPolicy, TokenAccess, check_csrf
from postroad.dashboard.context import DashboardState, RequestContext
from postroad.runtime import io_thread

View = Callable[[RequestContext], Awaitable[Response]]

_PAGES: dict[str, View] = {
    "/": pages.overview,
    "/queues/{queue}": pages.queue,
    "/dead": dead_letter_pages.dead_queues,
    "/dead/{queue}": dead_letter_pages.dead_groups,
    "/dead/{queue}/letter": dead_letter_pages.letter,
    "/doctor": pages.doctor,
    "/workers": pages.workers,
    "/trace": pages.trace,
    "/map": pages.service_map,
}
_ACTIONS: dict[str, View] = {
    "/queues/{queue}/pause": partial(actions.set_paused, paused=True),
    "/queues/{queue}/resume": partial(actions.set_paused, paused=False),
    "/queues/{queue}/replay": actions.replay,
    "/dead/{queue}/redrive": actions.redrive,
    "/dead/{queue}/edit": actions.redrive_edited,
    "/dead/{queue}/delete": actions.delete,
}

_MAX_FORM_BYTES = 2 * 2**20
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self';"
        " connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def build(urls: ConnectionURLs, access: AccessPolicy, read_only: bool) -> Starlette:
    state = DashboardState(urls, read_only)

    def route(path: str, method: str, view: View) -> Route:
        return Route(path, partial(_respond, state, view), methods=[method])

    routes = [
        *(route(path, "GET", partial(_authorize, access, view)) for path, view in _PAGES.items()),
        *(
            route(path, "POST", partial(_authorize, access, view))
            for path, view in _ACTIONS.items()
        ),
        Mount("/static", StaticFiles(packages=[(__package__, "static")])),
    ]
    if isinstance(access, TokenAccess):
        routes.append(route("/login", "POST", partial(_log_in, access)))
    return Starlette(routes=routes)


async def _respond(state: DashboardState, view: View, request: Request) -> Response:
    """Run a view, turn its errors into pages, and add the security headers."""
    context = RequestContext(state, request)
    try:
        response = await view(context)
    except HTTPException as error:
        if error.status_code == 401:
            response = context.render("login", 401, is_wrong=False)
        else:
            response = context.render("error", error.status_code, text=error.detail)
    except PostroadError as error:
        status = 400 if isinstance(error, ValueError) else 503
        response = context.render("error", status, text=str(error))
    response.headers.update(_HEADERS)
    return response


async def _authorize(access: AccessPolicy, view: View, context: RequestContext) -> Response:
    """Run a view if the request may use it. A POST must also pass the CSRF check."""
    await access.check(context.request)
    if context.request.method == "POST":
        if context.state.read_only:
            raise HTTPException(403, "Nothing was changed, since this dashboard is read-only.")
        await _read_form(context)
    context.live = await io_thread.arun(context.state.sampler.latest())
    return await view(context)


async def _log_in(access: TokenAccess, context: RequestContext) -> Response:
    await _read_form(context)
    response = context.redirect(context.url())
    if access.log_in(context.request, context.value("token"), response):
        return response
    return context.render("login", 401, is_wrong=True)


async def _read_form(context: RequestContext) -> None:
    body = b""
    async for chunk in context.request.stream():
        body += chunk
        if len(body) > _MAX_FORM_BYTES:
            raise HTTPException(413, "The form is over 2 MiB. Use `postroad enqueue --file`.")
    context.form = dict(parse_qsl(body.decode(errors="replace")))
    check_csrf(context.request, context.form.get("csrf", ""))
