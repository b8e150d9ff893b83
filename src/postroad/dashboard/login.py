"""Logging in with the token, and logging out."""

import re
from urllib.parse import quote, urlsplit

from starlette.responses import Response

from postroad.dashboard.access import AccessPolicy, TokenAccess
from postroad.dashboard.context import RequestContext

_LOCAL_LINK = re.compile(r"(/[\w~-][\w%.~-]*)*/?(\?[!-~]*)?", re.ASCII)
"""A path and query that cannot lead to another site, or above the dashboard's own path."""


def ask_to_log_in(context: RequestContext) -> Response:
    """Show the form in place of the page that was asked for, and come back to that page."""
    request = context.request
    is_action = request.method == "POST"
    if is_action:  # An action is not repeated, so the user returns to the page with its form.
        _, _, path, query, _ = urlsplit(request.headers.get("referer", ""))
    else:
        path, query = quote(request.scope["path"]), request.url.query
    link = path.removeprefix(request.scope.get("root_path", "")) + f"?{query}" * bool(query)
    return _form(context, 401, link, "Nothing was changed. Log in, and try again." * is_action)


async def show_form(access: AccessPolicy, context: RequestContext) -> Response:
    if isinstance(access, TokenAccess) and not await access.has_session(context.request):
        return _form(context, 200, context.value("next"))
    return context.redirect(_destination(context))


async def log_in(access: TokenAccess, context: RequestContext) -> Response:
    response = context.redirect(_destination(context))
    if access.log_in(context.request, context.value("token"), response):
        return response
    return _form(context, 401, context.value("next"), "That is not the token.")


async def log_out(access: TokenAccess, context: RequestContext) -> Response:
    response = context.redirect(context.url("login"), "You have logged out.")
    await access.log_out(context.request, response)
    return response


def _form(context: RequestContext, status: int, link: str, problem: str = "") -> Response:
    response = context.render("login", status, next=link, problem=problem)
    if status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


def _destination(context: RequestContext) -> str:
    link = context.value("next")
    is_safe = link.startswith("/") and _LOCAL_LINK.fullmatch(link)
    return context.url() + (link[1:] if is_safe else "")
