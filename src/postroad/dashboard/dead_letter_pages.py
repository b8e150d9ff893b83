"""The pages that list dead letters, and that ask before an action on several of them."""

import math
from dataclasses import replace

from starlette.responses import Response

from postroad.admin.error_groups import is_group_id
from postroad.admin.letter_summaries import LetterFilter
from postroad.core.envelope import new_id
from postroad.core.errors import ConfigError
from postroad.dashboard.context import RequestContext
from postroad.runtime import io_thread

_PAGE_SIZE = 50
_MAX_PAGES = 1_000


async def dead_queues(context: RequestContext) -> Response:
    assert context.live is not None
    queues = [queue for queue in context.live.queues.values() if queue.status.dead]
    errors = {queue.name: queue.last_failure.error for queue in queues if queue.last_failure}
    # Only running workers report their failures. Reading the letters instead costs more.
    unreported = [
        (queue.spec, queue.status.dead or 0) for queue in queues if not queue.last_failure
    ]
    errors = await io_thread.arun(context.state.letters.latest_errors(unreported)) | errors
    return context.render("dead_queues", queues=queues, errors=errors)


async def dead_groups(context: RequestContext) -> Response:
    spec, wanted = await context.queue(), replace(filter_of(context), until=math.inf)
    page = min(max(whole_number(context.value("page")) or 1, 1), _MAX_PAGES)
    summary = await io_thread.arun(context.state.letters.summary(spec, wanted, page * _PAGE_SIZE))
    pages = min(max(math.ceil(summary.count / _PAGE_SIZE), 1), _MAX_PAGES)
    page = min(page, pages)
    start = (page - 1) * _PAGE_SIZE
    rows = summary.rows[start : start + _PAGE_SIZE]
    values = {"rows": rows, "start": start, "page": page, "pages": pages}
    return context.render("dead_groups", 200, spec=spec, wanted=wanted, summary=summary, **values)


async def confirm(context: RequestContext, *, action: str) -> Response:
    """Count the letters again, and show their errors above the button that acts on them."""
    context.require_actions()
    spec, wanted = await context.queue(), filter_of(context)
    summary = await io_thread.arun(context.state.letters.summary(spec, wanted))
    values = {"action": action, "submission": new_id()}
    return context.render(
        "confirm_letters", 200, spec=spec, wanted=wanted, summary=summary, **values
    )


def filter_of(context: RequestContext) -> LetterFilter:
    try:
        until = float(context.value("until") or "inf")
    except ValueError:
        until = math.nan
    search, group = context.value("search"), context.value("group")
    # A browser may still show a page of an earlier release, whose group ids meant something else.
    if math.isnan(until) or (group and not is_group_id(group)):
        raise ConfigError("Nothing was changed, since that page is out of date. Reload it.")
    return LetterFilter(search, bool(search and context.value("exact")), group, until)


def whole_number(text: str) -> int | None:
    return int(text) if text.isdecimal() and len(text) < 20 else None
