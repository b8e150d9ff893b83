"""The routes, and what every request passes on its way to one."""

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
from postroad.dashboard import actions, pages
from postroad.dashboard.access import Access, ByToken, check_csrf
from postroad.dashboard.visit import Desk, Visit
from postroad.runtime import io_thread

View = Callable[[Visit], Awaitable[Response]]

_PAGES: dict[str, View] = {
    "/": pages.overview,
    "/queues/{queue}": pages.queue,
    "/dead": pages.dead_queues,
    "/dead/{queue}": pages.dead_groups,
    "/dead/{queue}/letter": pages.letter,
    "/doctor": pages.doctor,
    "/workers": pages.workers,
    "/trace": pages.trace,
    "/map": pages.landscape,
}
_ACTIONS: dict[str, View] = {
    "/queues/{queue}/pause": partial(actions.set_paused, paused=True),
    "/queues/{queue}/resume": partial(actions.set_paused, paused=False),
    "/queues/{queue}/replay": actions.replay,
    "/dead/{queue}/redrive": actions.redrive,
    "/dead/{queue}/edit": actions.redrive_edited,
    "/dead/{queue}/delete": actions.delete,
}

_LARGEST_FORM = 2 * 2**20
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self';"
        " connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


def build(addresses: ConnectionURLs, access: Access, read_only: bool) -> Starlette:
    desk = Desk(addresses, read_only)

    def route(path: str, method: str, view: View) -> Route:
        return Route(path, partial(_answer, desk, view), methods=[method])

    routes = [
        *(route(path, "GET", partial(_admit, access, view)) for path, view in _PAGES.items()),
        *(route(path, "POST", partial(_admit, access, view)) for path, view in _ACTIONS.items()),
        Mount("/static", StaticFiles(packages=[(__package__, "static")])),
    ]
    if isinstance(access, ByToken):
        routes.append(route("/login", "POST", partial(_log_in, access)))
    return Starlette(routes=routes)


async def _answer(desk: Desk, view: View, request: Request) -> Response:
    visit = Visit(desk, request)
    try:
        response = await view(visit)
    except HTTPException as error:
        if error.status_code == 401:
            response = visit.render("login", 401, is_wrong=False)
        else:
            response = visit.render("error", error.status_code, text=error.detail)
    except PostroadError as error:
        status = 400 if isinstance(error, ValueError) else 503
        response = visit.render("error", status, text=str(error))
    response.headers.update(_HEADERS)
    return response


async def _admit(access: Access, view: View, visit: Visit) -> Response:
    await access.check(visit.request)
    if visit.request.method == "POST":
        if visit.desk.read_only:
            raise HTTPException(403, "Nothing was changed, since this dashboard is read-only.")
        await _read_form(visit)
    visit.picture = await io_thread.arun(visit.desk.watcher.picture())
    return await view(visit)


async def _log_in(access: ByToken, visit: Visit) -> Response:
    await _read_form(visit)
    response = visit.redirect(visit.url())
    if access.log_in(visit.request, visit.value("token"), response):
        return response
    return visit.render("login", 401, is_wrong=True)


async def _read_form(visit: Visit) -> None:
    body = b""
    async for chunk in visit.request.stream():
        body += chunk
        if len(body) > _LARGEST_FORM:
            raise HTTPException(413, "The form is over 2 MiB. Use `postroad enqueue --file`.")
    visit.form = dict(parse_qsl(body.decode(errors="replace")))
    check_csrf(visit.request, visit.form.get("csrf", ""))
