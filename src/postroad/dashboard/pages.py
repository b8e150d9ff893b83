"""The handlers of GET requests. Each gathers the data for one template."""

from collections import defaultdict
from collections.abc import Callable

from starlette.responses import Response

from postroad.admin import schedules
from postroad.admin.existing import store_exists
from postroad.admin.global_search import MAX_HITS, search_everywhere
from postroad.admin.service_map import read_roles, routes_of
from postroad.admin.snapshots import QueueActivity
from postroad.admin.trace_lines import Line, lines_of
from postroad.admin.trace_results import Trace, find_traces
from postroad.dashboard import charts, map_diagram
from postroad.dashboard.context import RequestContext
from postroad.dashboard.paging import PAGE_SIZE
from postroad.runtime import io_thread
from postroad.telemetry.heartbeats import SUCCEEDED, Totals

_QUEUE_ORDERS: dict[str, Callable[[QueueActivity], float]] = {
    "name": lambda queue: 0,  # Queues that compare equal stay in the order of their names.
    "ready": lambda queue: queue.depth,
    "oldest": lambda queue: queue.status.oldest_age or 0,
    "dead": lambda queue: queue.status.dead or 0,
    "failed": lambda queue: queue.failure_rate,
}


async def overview(context: RequestContext) -> Response:
    assert context.live is not None
    series = context.live.series
    sparklines = {name: charts.sparkline(points) for name, points in series.items()}
    order = context.choice("sort", list(_QUEUE_ORDERS))
    return context.render(
        "overview",
        charts=charts.queue_charts(series.get(None, ())),
        sparklines=sparklines,
        orders=_QUEUE_ORDERS,
        order=order,
        queues=sorted(context.live.queues.values(), key=_QUEUE_ORDERS[order], reverse=True),
    )


async def doctor(context: RequestContext) -> Response:
    return context.render("doctor")


async def workers(context: RequestContext) -> Response:
    assert context.live is not None
    processes = defaultdict(list)
    for heartbeat in context.live.snapshot.heartbeats if context.live.snapshot else ():
        totals = Totals.of(queue.totals for queue in heartbeat.queues.values())
        processes[heartbeat.process].append((heartbeat, totals))
    return context.render("workers", processes=dict(sorted(processes.items())), succeeded=SUCCEEDED)


async def trace(context: RequestContext) -> Response:
    label, connections = context.value("q"), context.state.connections
    traces = []
    if await io_thread.arun(store_exists(connections)) and label:
        traces = await io_thread.arun(find_traces(connections, label))
    return context.render("trace", label=label, flows=_drawn(traces))


async def search(context: RequestContext) -> Response:
    label, connections = context.value("q"), context.state.connections
    found = await io_thread.arun(search_everywhere(connections, label)) if label else None
    flows = _drawn(found.traces if found else [])
    return context.render("search", label=label, found=found, flows=flows, max_hits=MAX_HITS)


def _drawn(traces: list[Trace]) -> list[tuple[Trace, list[Line], charts.Timeline]]:
    return [(each, lines_of(each), charts.Timeline(each.flow)) for each in traces]


async def service_map(context: RequestContext) -> Response:
    app, event = context.value("app"), context.value("event")
    roles = await io_thread.arun(read_roles(context.state.connections))
    routes = routes_of(roles, app, event)
    diagram = map_diagram.lay_out(routes)
    return context.render("map", app=app, event=event, roles=roles, routes=routes, diagram=diagram)


async def schedule_list(context: RequestContext) -> Response:
    connections, queue = context.state.connections, context.value("queue")
    after = context.value("after_queue"), context.value("after_name")
    found = None if connections.store is None else schedules.SchedulePage([], has_more=False)
    if await io_thread.arun(store_exists(connections)):
        work = schedules.read_page(connections, limit=PAGE_SIZE, queue=queue or None, after=after)
        found = await io_thread.arun(work)
    return context.render("schedules", found=found, queue=queue, is_first=not any(after))
