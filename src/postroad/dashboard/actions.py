"""The handlers of POST requests: pause, resume, replay, redrive and delete."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

from starlette.responses import Response

from postroad.admin import dead_letters, queues
from postroad.admin.error_groups import select_letters
from postroad.admin.replay import replay_events
from postroad.core.durations import to_period
from postroad.core.errors import ConfigError, InvalidPayload
from postroad.core.specs import QueueSpec
from postroad.core.text import counted
from postroad.dashboard.context import RequestContext
from postroad.dashboard.dead_letter_pages import find_letter, render_letter, select_letter
from postroad.runtime import io_thread

T = TypeVar("T")


async def set_paused(context: RequestContext, *, paused: bool) -> Response:
    spec = await context.queue()
    await _run_action(context, spec, queues.set_paused(context.state.connections, spec, paused))
    notice = f"{'Paused' if paused else 'Resumed'} {spec.name}."
    return context.redirect(context.url("queues", spec.name), notice)


async def replay(context: RequestContext) -> Response:
    spec = await context.queue()
    since, until = to_period(
        ("Since", "until"), context.value("since"), context.value("until") or None
    )
    work = replay_events(context.state.connections, spec, since, until, queues.no_progress)
    count = await _run_action(context, spec, work)
    return context.redirect(
        context.url("queues", spec.name), f"Replayed {counted(count, 'event')}."
    )


async def redrive(context: RequestContext) -> Response:
    spec = await context.queue()
    work = dead_letters.redrive(
        context.state.connections, spec, _selection(context), queues.no_progress
    )
    count, refusals = await _run_action(context, spec, work)
    # The notice travels in a cookie, which has room for only one reason.
    remark = f" Refused {len(refusals):,}. {refusals[0]}" if refusals else ""
    return _redirect_after(context, spec, "Redrove", count, remark)


async def redrive_edited(context: RequestContext) -> Response:
    spec, payload = await context.queue(), context.value("payload").encode()
    work = dead_letters.redrive_edited(
        context.state.connections, spec, select_letter(context), payload
    )
    try:
        return _redirect_after(
            context, spec, "Edited and redrove", await _run_action(context, spec, work)
        )
    except InvalidPayload as error:
        return render_letter(context, spec, await find_letter(context, spec), problem=str(error))


async def delete(context: RequestContext) -> Response:
    spec = await context.queue()
    connections = context.state.connections
    work = dead_letters.discard(connections, spec, _selection(context), queues.no_progress)
    return _redirect_after(context, spec, "Deleted", await _run_action(context, spec, work))


def _selection(context: RequestContext) -> dead_letters.Selection:
    if context.value("id"):
        return select_letter(context)
    # `until` spares the letters that failed after the page was drawn.
    try:
        until = float(context.value("until"))
    except ValueError:
        raise ConfigError("The form names no dead letters. Reload the page.") from None
    return select_letters(search=context.value("search"), group=context.value("group"), until=until)


def _redirect_after(
    context: RequestContext, spec: QueueSpec, verb: str, count: int, remark: str = ""
) -> Response:
    """Go to the trace if the form has a TID, to show the next attempt. Otherwise go to the list."""
    notice = f"{verb} {counted(count, 'dead letter')}.{remark}"
    if count and context.value("tid"):
        return context.redirect(context.url("trace", q=context.value("tid")), notice)
    return context.redirect(context.url("dead", spec.name), notice)


async def _run_action(context: RequestContext, spec: QueueSpec, work: Coroutine[Any, Any, T]) -> T:
    """Run `work` to its end, even if the browser disconnects.

    Cached figures are refreshed afterwards, so that the next page shows the result.
    """

    async def run() -> T:
        await context.state.error_groups.invalidate(spec.name)
        try:
            return await work
        finally:
            await context.state.error_groups.invalidate(spec.name)
            await context.state.sampler.refresh()

    return await asyncio.shield(io_thread.arun(run()))
