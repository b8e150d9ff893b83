"""The table of routes, and the steps that they share: access, forms, errors and headers."""

from collections.abc import Awaitable, Callable
from functools import partial
from urllib.parse import parse_qsl

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.staticfiles import StaticFiles

from postroad.core.errors import PostroadError
from postroad.core.log import log
from postroad.core.urls import ConnectionURLs
from postroad.dashboard import (
    actions,
    dead_letter_pages,
    letter_page,
    login,
    pages,
    queue_page,
    replay_page,
    result_actions,
    workflow_pages,
)
from postroad.dashboard.access import AccessPolicy, LoginRequired, TokenAccess, check_csrf
from postroad.dashboard.context import DashboardState, RequestContext
from postroad.dashboard.proxy import ForwardedPrefix
from postroad.runtime import io_thread

View = Callable[[RequestContext], Awaitable[Response]]

_PAGES: dict[str, View] = {
    "/": pages.overview,
    "/queues/{queue}": queue_page.queue,
    "/dead": dead_letter_pages.dead_queues,
    "/dead/{queue}": dead_letter_pages.dead_groups,
    "/dead/{queue}/letter": letter_page.letter,
    "/dead/{queue}/redrive": partial(dead_letter_pages.confirm, action="redrive"),
    "/dead/{queue}/delete": partial(dead_letter_pages.confirm, action="delete"),
    "/queues/{queue}/replay": replay_page.confirm,
    "/doctor": pages.doctor,
    "/workers": pages.workers,
    "/trace": pages.trace,
    "/search": pages.search,
    "/map": pages.service_map,
    "/schedules": pages.schedule_list,
    "/workflows": workflow_pages.open_workflows,
    "/workflows/{queue}": workflow_pages.workflow,
}
_ACTIONS: dict[str, View] = {
    "/queues/{queue}/pause": partial(actions.set_paused, paused=True),
    "/queues/{queue}/resume": partial(actions.set_paused, paused=False),
    "/queues/{queue}/replay": actions.replay,
    "/queues/{queue}/cancel": result_actions.cancel_message,
    "/workflows/{queue}/cancel": result_actions.cancel_workflow,
    "/workflows/{queue}/redrive": result_actions.redrive_workflow,
    "/dead/{queue}/redrive": actions.redrive,
    "/dead/{queue}/edit": actions.redrive_edited,
    "/dead/{queue}/delete": actions.delete,
}

_STATIC_FILES = StaticFiles(packages=[(__package__, "static")])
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
        route("/login", "GET", partial(login.show_form, access)),
        Route("/static/{name}", _static_file),
    ]
    if isinstance(access, TokenAccess):
        for path, view in (("/login", login.log_in), ("/logout", login.log_out)):
            routes.append(route(path, "POST", partial(_with_form, partial(view, access))))

    async def no_route(request: Request, error: Exception) -> Response:
        return await _respond(state, partial(_explain_no_route, access, error), request)

    return Starlette(
        routes=routes,
        middleware=[Middleware(ForwardedPrefix)],
        exception_handlers={404: no_route, 405: no_route},
    )


async def _static_file(request: Request) -> Response:
    """A `Mount` would change the root path, and so every link on the page for a missing file."""
    return await _STATIC_FILES.get_response(request.path_params["name"], request.scope)


async def _respond(state: DashboardState, view: View, request: Request) -> Response:
    """Run a view, turn its errors into pages, and add the security headers."""
    context = RequestContext(state, request)
    try:
        response = await view(context)
    except LoginRequired:
        response = login.ask_to_log_in(context)
    except HTTPException as error:
        response = context.render("error", error.status_code, text=str(error.detail))
        response.headers.update(error.headers or {})
    except PostroadError as error:
        status = 400 if isinstance(error, ValueError) else 503
        response = context.render("error", status, text=str(error))
    except Exception:
        log.exception("The dashboard failed at %s %r", request.method, request.url.path)
        text = "The dashboard met an error that it did not expect. Its log has the traceback."
        response = context.render("error", 500, text=text)
    response.headers.update(_HEADERS)
    return response


async def _authorize(access: AccessPolicy, view: View, context: RequestContext) -> Response:
    """Run a view if the request may use it. A POST must also pass the CSRF check."""
    if refusal := await access.check(context.request):
        return refusal
    context.can_log_out = isinstance(access, TokenAccess)
    if context.request.method == "POST":
        context.require_actions()
        await _read_form(context)
    context.live = await io_thread.arun(context.state.sampler.latest())
    return await view(context)


async def _explain_no_route(
    access: AccessPolicy, error: Exception, context: RequestContext
) -> Response:
    assert isinstance(error, HTTPException)
    texts = {
        404: "The dashboard has no page at this address.",
        405: f"This address takes no {context.request.method} request. Nothing was changed.",
    }

    async def explain(_: RequestContext) -> Response:
        raise HTTPException(error.status_code, texts[error.status_code], error.headers)

    is_page = context.request.method == "GET"
    return await (_authorize(access, explain, context) if is_page else explain(context))


async def _with_form(view: View, context: RequestContext) -> Response:
    await _read_form(context)
    return await view(context)


async def _read_form(context: RequestContext) -> None:
    body = b""
    async for chunk in context.request.stream():
        body += chunk
        if len(body) > _MAX_FORM_BYTES:
            raise HTTPException(413, "The form is over 2 MiB. Use `postroad enqueue --file`.")
    context.form = dict(parse_qsl(body.decode(errors="replace")))
    check_csrf(context.request, context.form.get("csrf", ""))
