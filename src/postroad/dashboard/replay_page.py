"""The page that shows what a replay would do, before it is done."""

import time
from datetime import UTC, datetime

from starlette.responses import Response

from postroad.admin.replay import preview_replay
from postroad.core.durations import to_period
from postroad.core.envelope import new_id
from postroad.core.errors import PostroadError
from postroad.core.specs import QueueSpec
from postroad.dashboard.context import RequestContext
from postroad.runtime import io_thread


async def confirm(context: RequestContext) -> Response:
    context.require_actions()
    spec = await context.queue()
    if not context.value("since"):
        return _render(context, spec, 200)
    try:
        # The period is fixed here, so that "2h" and "now" do not move before it is confirmed.
        since, until = (
            datetime.fromtimestamp(min(max(moment, 0), time.time()), UTC)
            for moment in period_of(context)
        )
        connections = context.state.connections
        tally = await io_thread.arun(
            preview_replay(connections, spec, since.timestamp(), until.timestamp())
        )
    except PostroadError as error:
        return render_refusal(context, spec, error)
    fields = {"since": since.isoformat(), "until": until.isoformat(), "submission": new_id()}
    return _render(context, spec, 200, tally=tally, since=since, until=until, fields=fields)


def period_of(context: RequestContext) -> tuple[float, float]:
    """The pages show times in UTC, so a time without a zone is read in UTC."""
    since, until = context.value("since"), context.value("until") or None
    return to_period(("Since", "until"), since, until, UTC)


def render_refusal(
    context: RequestContext, spec: QueueSpec, error: PostroadError, remark: str = ""
) -> Response:
    status = 400 if isinstance(error, ValueError) else 503
    return _render(context, spec, status, problem=f"{error}{remark}")


def _render(context: RequestContext, spec: QueueSpec, status: int, **values: object) -> Response:
    typed = {name: context.value(name) for name in ("since", "until")}
    return context.render("replay", status, spec=spec, typed=typed, **values)
