"""The handlers of POST requests: pause, resume, replay, redrive and delete."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, TypeVar

from starlette.responses import Response

from postroad.admin import dead_letters, queues
from postroad.admin.replay import ReplayTally, replay_events
from postroad.core.errors import ConfigError, PostroadError
from postroad.core.specs import QueueSpec
from postroad.core.text import counted
from postroad.dashboard import replay_page
from postroad.dashboard.context import RequestContext
from postroad.dashboard.dead_letter_pages import filter_of, whole_number
from postroad.dashboard.letter_page import fingerprint, render_letter, select_letter
from postroad.dashboard.submissions import ActionReport
from postroad.runtime import io_thread

T = TypeVar("T")


class _LetterGone(Exception):
    """The letter that was edited is no longer there."""


async def set_paused(context: RequestContext, *, paused: bool) -> Response:
    spec = await context.queue()
    page = context.url("queues", spec.name)

    async def act() -> ActionReport:
        await queues.set_paused(context.state.connections, spec, paused)
        return ActionReport(page, f"{'Paused' if paused else 'Resumed'} {spec.name}.")

    return await submit(context, spec, act, page)


async def replay(context: RequestContext) -> Response:
    spec, tally = await context.queue(), ReplayTally()
    page, sent = context.url("queues", spec.name), list[int]()

    async def act() -> ActionReport:
        since, until = replay_page.period_of(context)
        await replay_events(context.state.connections, spec, since, until, sent.append, tally)
        if not tally.count:
            return ActionReport(
                page, "Nothing was replayed: the log has no event in that period.", "warn"
            )
        remarks = [tally.warning, _pause_remark(context, spec)]
        return _with_remarks(page, f"Replayed {counted(tally.count, 'event')}.", remarks)

    try:
        return await submit(context, spec, act, page)
    except PostroadError as error:
        remark = f" At least {counted(sum(sent), 'event')} went out before that." * bool(sent)
        return replay_page.render_refusal(context, spec, error, remark)


async def redrive(context: RequestContext) -> Response:
    spec, selection = await context.queue(), _selection(context)

    async def act() -> ActionReport:
        connections = context.state.connections
        count, refused = await dead_letters.redrive(
            connections, spec, selection, queues.no_progress
        )
        return _report(context, spec, "Redrove", count, refused)

    return await submit(context, spec, act, _list_url(context, spec))


async def redrive_edited(context: RequestContext) -> Response:
    """Redrive a letter with the payload that its page shows, which may be unchanged."""
    spec, payload = await context.queue(), context.value("payload")
    if fingerprint(payload) == context.value("shown"):
        return await redrive(context)

    async def act() -> ActionReport:
        connections, letter = context.state.connections, select_letter(context)
        if not await dead_letters.redrive_edited(connections, spec, letter, payload.encode()):
            raise _LetterGone
        return _report(context, spec, "Edited and redrove", 1)

    try:
        return await submit(context, spec, act, _list_url(context, spec))
    except _LetterGone:
        return await render_letter(context, spec)
    except PostroadError as error:
        return await render_letter(context, spec, error)


async def delete(context: RequestContext) -> Response:
    spec, selection = await context.queue(), _selection(context)

    async def act() -> ActionReport:
        connections = context.state.connections
        count = await dead_letters.discard(connections, spec, selection, queues.no_progress)
        return _report(context, spec, "Deleted", count, is_queued=False)

    return await submit(context, spec, act, _list_url(context, spec))


def _selection(context: RequestContext) -> dead_letters.Selection:
    if context.value("id"):
        return select_letter(context)
    if not context.value("until"):
        raise ConfigError("The form names no dead letters. Reload the page.")
    # A worker's clock may be behind, so the time alone would not spare every later letter.
    return filter_of(context).selection(limit=whole_number(context.value("count")))


def _report(
    context: RequestContext,
    spec: QueueSpec,
    verb: str,
    count: int,
    refusals: Sequence[str] = (),
    *,
    is_queued: bool = True,
) -> ActionReport:
    """Say what became of the letters that the page showed, and choose the page that comes next."""
    page, shown = _list_url(context, spec), whole_number(context.value("count")) or 1
    # The notice travels in a cookie, which has room for only one reason.
    remarks = [f"Refused {len(refusals):,}. {refusals[0]}"] if refusals else []
    if not count:
        gone = "those dead letters had" if shown > 1 else "that dead letter had"
        reason = remarks[0] if remarks else f"By then, {gone} been redriven or deleted."
        return ActionReport(page, f"Nothing was changed. {reason}", "warn")
    if (missing := shown - count - len(refusals)) > 0:
        remarks.append(f"Another {missing:,} had been redriven or deleted by then.")
    if is_queued:
        remarks.append(_pause_remark(context, spec))
        if context.value("tid") and not context.value("search"):  # The trace shows the new attempt.
            page = context.url("trace", q=context.value("tid"))
    return _with_remarks(page, f"{verb} {counted(count, 'dead letter')}.", remarks)


def _with_remarks(page: str, done: str, remarks: list[str]) -> ActionReport:
    notice = " ".join(filter(None, [done, *remarks]))
    return ActionReport(page, notice, "warn" if any(remarks) else "good")


def _pause_remark(context: RequestContext, spec: QueueSpec) -> str:
    queue = context.live.queues.get(spec.name) if context.live else None
    return "Nothing runs until the queue is resumed." if queue and queue.status.paused else ""


def _list_url(context: RequestContext, spec: QueueSpec) -> str:
    return context.url("dead", spec.name, search=context.value("search"))


async def submit(
    context: RequestContext, spec: QueueSpec, act: Callable[[], Awaitable[ActionReport]], back: str
) -> Response:
    """Call `act` unless this form has acted already, and go to the page that tells its outcome."""
    work = context.state.submissions.run_once(context.request.url.path, context.form, act, back)
    return context.redirect(*await _run_action(context, spec, work))


async def _run_action(context: RequestContext, spec: QueueSpec, work: Coroutine[Any, Any, T]) -> T:
    """Run `work` to its end, even if the browser disconnects.

    Cached figures are refreshed afterwards, so that the next page shows the result.
    """

    async def run() -> T:
        await context.state.letters.invalidate(spec.name)
        try:
            return await work
        finally:
            await context.state.letters.invalidate(spec.name)
            await context.state.sampler.refresh()

    return await asyncio.shield(io_thread.arun(run()))
