"""The pages that show dead letters."""

import msgspec
from starlette.exceptions import HTTPException
from starlette.responses import Response

from postroad.admin import dead_letters
from postroad.core.envelope import DeadLetter
from postroad.core.specs import QueueSpec
from postroad.core.text import to_json
from postroad.dashboard.context import RequestContext
from postroad.runtime import io_thread

_MAX_SHOWN_BYTES = 256 * 2**10


async def dead_queues(context: RequestContext) -> Response:
    return context.render("dead_queues")


async def dead_groups(context: RequestContext) -> Response:
    spec, search = await context.queue(), context.value("search")
    summary = await io_thread.arun(context.state.error_groups.summary(spec, search))
    groups = sorted(summary.groups.values(), key=lambda group: -group.count)
    return context.render("dead_groups", spec=spec, search=search, summary=summary, groups=groups)


async def letter(context: RequestContext) -> Response:
    spec = await context.queue()
    return render_letter(context, spec, await find_letter(context, spec))


def select_letter(context: RequestContext) -> dead_letters.Selection:
    """Select the letter that the request names. Duplicates share an id, but not a failure time."""
    at = context.value("at")
    return dead_letters.Selection(
        [context.value("id")], where=lambda each: at in ("", repr(each.failed_at)), first_only=True
    )


async def find_letter(context: RequestContext, spec: QueueSpec) -> DeadLetter:
    found: list[DeadLetter] = []
    connection = context.state.connections.connection
    await io_thread.arun(dead_letters.visit(connection, spec, select_letter(context), found.extend))
    if not found:
        raise HTTPException(404, "This dead letter is gone. It has been redriven or deleted.")
    return found[0]


def render_letter(
    context: RequestContext, spec: QueueSpec, found: DeadLetter, problem: str | None = None
) -> Response:
    """Show one letter. With a `problem`, show the rejected edit in place of its payload."""
    body = found.envelope.body
    is_cut = len(body) > _MAX_SHOWN_BYTES
    text = body[:_MAX_SHOWN_BYTES].decode(errors="backslashreplace")
    try:
        text = to_json(msgspec.Raw(text))
    except (ValueError, RecursionError):
        text = text.replace("\r\n", "\n")
    if problem:
        text = context.form.get("payload", "").replace("\r\n", "\n").replace("\t", "  ")
    values = {"spec": spec, "letter": found, "payload": text, "is_cut": is_cut}
    return context.render("letter", 400 if problem else 200, problem=problem, **values)
