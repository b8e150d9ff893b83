"""The handlers of GET requests. Each gathers the data for one template."""

from collections import defaultdict

from starlette.responses import Response

from postroad.admin.service_map import read_roles
from postroad.admin.trace_lines import lines_of
from postroad.admin.trace_results import find_traces
from postroad.dashboard import charts, map_diagram
from postroad.dashboard.context import RequestContext
from postroad.runtime import io_thread
from postroad.telemetry.heartbeats import Totals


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
