"""The pages that show dead letters, and that ask before an action on several of them."""

import hashlib
import math
import time
from contextlib import suppress
from dataclasses import replace

import msgspec
from starlette.responses import Response

from postroad.admin import dead_letters
from postroad.admin.edits import ORIGINAL_HEADER, read_original
from postroad.admin.error_groups import is_group_id
from postroad.admin.letter_summaries import LetterFilter
from postroad.core.blob_refs import PREFIX
from postroad.core.envelope import DeadLetter, expires_at, new_id
from postroad.core.errors import ConfigError, PostroadError, Unavailable
from postroad.core.specs import QueueSpec
from postroad.core.text import printable, to_json
from postroad.dashboard.context import RequestContext
from postroad.runtime import io_thread

_MAX_SHOWN_BYTES = 256 * 2**10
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


async def letter(context: RequestContext) -> Response:
    return await render_letter(context, await context.queue())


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


def select_letter(context: RequestContext) -> dead_letters.Selection:
    """Select the letter that the request names. Duplicates share an id, but not a failure time."""
    at = context.value("at")
    return dead_letters.Selection(
        [context.value("id")], where=lambda each: at in ("", repr(each.failed_at)), first_only=True
    )


def whole_number(text: str) -> int | None:
    return int(text) if text.isdecimal() and len(text) < 20 else None


def fingerprint(payload: str) -> str:
    """Tells whether a text came back from the browser as it was shown."""
    return hashlib.sha256(payload.replace("\r\n", "\n").strip().encode()).hexdigest()[:32]


async def render_letter(
    context: RequestContext, spec: QueueSpec, refusal: PostroadError | None = None
) -> Response:
    """Show one letter. After an edit that was not sent, the page keeps what was typed."""
    typed = context.form.get("payload", "").replace("\r\n", "\n").replace("\t", "  ")
    values = {"spec": spec, "search": context.value("search"), "typed": typed, "refusal": refusal}
    status = 200 if refusal is None else 400 if isinstance(refusal, ValueError) else 503
    try:
        found = await _find_letter(context, spec)
    except Unavailable as error:
        if not typed:
            raise
        found, status, values["refusal"] = None, 503, refusal or error
    if found is None:
        status = status if values["refusal"] else 409 if typed else 404
        return context.render("letter_gone", status, id=context.value("id"), **values)
    envelope, original = found.envelope, None
    with suppress(Unavailable):
        original = await io_thread.arun(read_original(context.state.connections, envelope))
    payload = _as_text(envelope.body)
    headers = dict(envelope.headers or {})
    return context.render(
        "letter",
        status,
        letter=found,
        was_edited=headers.pop(ORIGINAL_HEADER, None) is not None,
        headers=headers,
        payload=payload,
        shown=fingerprint(printable(payload)),
        original=None if original is None else _as_text(original),
        is_cut=max(len(envelope.body), len(payload.encode())) > _MAX_SHOWN_BYTES,
        is_original_cut=len(original or b"") > _MAX_SHOWN_BYTES,
        is_blob=envelope.body.startswith(PREFIX),
        has_expired=expires_at(envelope, None) < time.time(),
        submission=new_id(),
        **values,
    )


async def _find_letter(context: RequestContext, spec: QueueSpec) -> DeadLetter | None:
    found: list[DeadLetter] = []
    connection = context.state.connections.connection
    await io_thread.arun(dead_letters.visit(connection, spec, select_letter(context), found.extend))
    return found[0] if found else None


def _as_text(body: bytes) -> str:
    text = body[:_MAX_SHOWN_BYTES].decode(errors="backslashreplace")
    try:
        return to_json(msgspec.Raw(text))
    except (ValueError, RecursionError):
        return text.replace("\r\n", "\n")
