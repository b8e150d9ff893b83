"""What each form does."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

from starlette.responses import Response

from postroad.admin import dead_letters as dead
from postroad.admin import error_groups as survey
from postroad.admin import inject, queues
from postroad.admin.replay import replay_events
from postroad.core.durations import to_period
from postroad.core.errors import ConfigError, InvalidPayload
from postroad.core.specs import QueueSpec
from postroad.core.text import counted
from postroad.dashboard.pages import find_letter, render_letter, select_letter
from postroad.dashboard.visit import Visit
from postroad.runtime import io_thread

T = TypeVar("T")


async def set_paused(visit: Visit, *, paused: bool) -> Response:
    spec = await visit.queue()
    await _carry_out(visit, spec, queues.set_paused(visit.desk.connections, spec, paused))
    notice = f"{'Paused' if paused else 'Resumed'} {spec.name}."
    return visit.redirect(visit.url("queues", spec.name), notice)


async def replay(visit: Visit) -> Response:
    spec = await visit.queue()
    since, until = to_period(("Since", "until"), visit.value("since"), visit.value("until") or None)
    work = replay_events(visit.desk.connections, spec, since, until, _ignore)
    count = await _carry_out(visit, spec, work)
    return visit.redirect(visit.url("queues", spec.name), f"Replayed {counted(count, 'event')}.")


async def redrive(visit: Visit) -> Response:
    spec = await visit.queue()
    work = dead.redrive(visit.desk.connections.connection, spec, _selection(visit), _ignore)
    return _onward(visit, spec, "Redrove", await _carry_out(visit, spec, work))


async def redrive_edited(visit: Visit) -> Response:
    spec, payload = await visit.queue(), visit.value("payload").encode()
    work = inject.redrive_edited(visit.desk.connections, spec, select_letter(visit), payload)
    try:
        return _onward(visit, spec, "Edited and redrove", await _carry_out(visit, spec, work))
    except InvalidPayload as error:
        return render_letter(visit, spec, await find_letter(visit, spec), problem=str(error))


async def delete(visit: Visit) -> Response:
    spec = await visit.queue()
    work = dead.discard(visit.desk.connections.connection, spec, _selection(visit), _ignore)
    return _onward(visit, spec, "Deleted", await _carry_out(visit, spec, work))


def _selection(visit: Visit) -> dead.Selection:
    if visit.value("id"):
        return select_letter(visit)
    try:  # So that letters which failed after the page was drawn are left alone.
        until = float(visit.value("until"))
    except ValueError:
        raise ConfigError("The form names no dead letters. Reload the page.") from None
    return survey.select(search=visit.value("search"), group=visit.value("group"), until=until)


def _onward(visit: Visit, spec: QueueSpec, verb: str, count: int) -> Response:
    """To the flow's trace if the form names one, where its next attempt will show."""
    notice = f"{verb} {counted(count, 'dead letter')}."
    if count and visit.value("tid"):
        return visit.redirect(visit.url("trace", q=visit.value("tid")), notice)
    return visit.redirect(visit.url("dead", spec.name), notice)


async def _carry_out(visit: Visit, spec: QueueSpec, work: Coroutine[Any, Any, T]) -> T:
    """To its end even if the browser leaves, and so that the next page shows the result."""

    async def run() -> T:
        await visit.desk.surveyor.forget(spec.name)
        try:
            return await work
        finally:
            await visit.desk.surveyor.forget(spec.name)
            await visit.desk.watcher.refresh()

    return await asyncio.shield(io_thread.arun(run()))


def _ignore(_: int) -> None:
    """There is no progress bar."""
