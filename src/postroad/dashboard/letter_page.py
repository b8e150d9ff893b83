"""The page of one dead letter, on which its payload can be edited."""

import hashlib
import time
from contextlib import suppress

import msgspec
from starlette.responses import Response

from postroad.admin import dead_letters
from postroad.admin.edits import ORIGINAL_HEADER, read_original
from postroad.core.blob_refs import PREFIX
from postroad.core.envelope import StoredLetter, expires_at, new_id
from postroad.core.errors import PostroadError, Unavailable
from postroad.core.specs import QueueSpec
from postroad.core.text import printable, to_json
from postroad.dashboard.context import RequestContext
from postroad.runtime import io_thread

_MAX_SHOWN_BYTES = 256 * 2**10


async def letter(context: RequestContext) -> Response:
    return await render_letter(context, await context.queue())


def select_letter(context: RequestContext) -> dead_letters.Selection:
    """Select the letter that the request names. Duplicates share an id, but not a failure time."""
    at = context.value("at")
    return dead_letters.Selection(
        [context.value("id")], where=lambda each: at in ("", repr(each.failed_at)), first_only=True
    )


def fingerprint(payload: str) -> str:
    """Tells whether a text came back from the browser as it was shown."""
    return hashlib.sha256(payload.replace("\r\n", "\n").strip().encode()).hexdigest()[:32]


async def render_letter(
    context: RequestContext, spec: QueueSpec, refusal: PostroadError | None = None
) -> Response:
    """Show one letter. After an edit that was not sent, the page keeps what was typed."""
    typed = context.form.get("payload", "").replace("\r\n", "\n").replace("\t", "  ")
    values = {"spec": spec, "search": context.value("search"), "typed": typed, "refusal": refusal}
    status = 200
    if refusal is not None:
        status = 400 if isinstance(refusal, ValueError) else 503
    try:
        found = await _find_letter(context, spec)
    except Unavailable as error:
        if not typed:
            raise
        found, status, values["refusal"] = None, 503, refusal or error
    if found is None:
        if not values["refusal"]:
            status = 409 if typed else 404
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


async def _find_letter(context: RequestContext, spec: QueueSpec) -> StoredLetter | None:
    found: list[StoredLetter] = []
    connection = context.state.connections.connection
    await io_thread.arun(dead_letters.visit(connection, spec, select_letter(context), found.extend))
    return found[0] if found else None


def _as_text(body: bytes) -> str:
    text = body[:_MAX_SHOWN_BYTES].decode(errors="backslashreplace")
    try:
        return to_json(msgspec.Raw(text))
    except (ValueError, RecursionError):
        return text.replace("\r\n", "\n")
