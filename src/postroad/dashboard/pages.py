"""The handlers of GET requests. Each gathers the data for one template."""

from collections import defaultdict

import msgspec
from starlette.exceptions import HTTPException
from starlette.responses import Response

from postroad.admin import dead_letters
from postroad.admin.service_map import read_roles
from postroad.admin.trace_lines import lines_of
from postroad.admin.trace_results import find_traces
from postroad.core.envelope import DeadLetter
from postroad.core.specs import QueueSpec
from postroad.core.text import to_json
from postroad.dashboard import charts, map_diagram
from postroad.dashboard.context import RequestContext
from postroad.runtime import io_thread
from postroad.telemetry.heartbeats import Totals

_MAX_SHOWN_BYTES = 256 * 2**10


async def overview(context: RequestContext) -> Response:
    assert context.live is not None
    series = context.live.series
    sparklines = {name: charts.sparkline(points) for name, points in series.items()}
    return context.render(
        "overview", charts=charts.queue_charts(series.get(None, ())), sparklines=sparklines
    )


async def queue(context: RequestContext) -> Response:
    assert context.live is not None
    spec = await context.queue()
    points = context.live.series.get(spec.name, ())
    activity = context.live.queues.get(spec.name)
    return context.render("queue", spec=spec, queue=activity, charts=charts.queue_charts(points))


async def doctor(context: RequestContext) -> Response:
    return context.render("doctor")


async def workers(context: RequestContext) -> Response:
    assert context.live is not None
    processes = defaultdict(list)
    for heartbeat in context.live.snapshot.heartbeats if context.live.snapshot else ():
        totals = Totals.of(queue.totals for queue in heartbeat.queues.values())
        processes[heartbeat.process].append((heartbeat, totals))
    return context.render("workers", processes=dict(sorted(processes.items())))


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


async def trace(context: RequestContext) -> Response:
    label, connections = context.value("q"), context.state.connections
    traces = (
        await io_thread.arun(find_traces(connections, label)) if label and connections.store else []
    )
    flows = [(each.flow, lines_of(each), charts.Timeline(each.flow)) for each in traces]
    return context.render("trace", label=label, flows=flows)


async def service_map(context: RequestContext) -> Response:
    found = await io_thread.arun(read_roles(context.state.connections))
    return context.render("map", roles=found, diagram=map_diagram.lay_out(found))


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
