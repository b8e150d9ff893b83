"""What each page shows."""

from collections import defaultdict

import msgspec
from starlette.exceptions import HTTPException
from starlette.responses import Response

from postroad.admin import dead_letters as dead
from postroad.admin.service_map import roles
from postroad.admin.trace import find_flows
from postroad.core.envelope import DeadLetter
from postroad.core.specs import QueueSpec
from postroad.core.text import to_json
from postroad.dashboard import charts, diagram
from postroad.dashboard.visit import Visit
from postroad.runtime import io_thread
from postroad.telemetry.heartbeats import Totals

_LARGEST_SHOWN = 256 * 2**10


async def overview(visit: Visit) -> Response:
    assert visit.picture is not None
    series = visit.picture.series
    sparks = {name: charts.sparkline(points) for name, points in series.items()}
    return visit.render("overview", charts=charts.all_four(series.get(None, ())), sparks=sparks)


async def queue(visit: Visit) -> Response:
    assert visit.picture is not None
    spec = await visit.queue()
    points = visit.picture.series.get(spec.name, ())
    activity = visit.picture.queues.get(spec.name)
    return visit.render("queue", spec=spec, queue=activity, charts=charts.all_four(points))


async def doctor(visit: Visit) -> Response:
    return visit.render("doctor")


async def workers(visit: Visit) -> Response:
    assert visit.picture is not None
    processes = defaultdict(list)
    for report in visit.picture.now.reports if visit.picture.now else ():
        totals = Totals.of(share.totals for share in report.queues.values())
        processes[report.process].append((report, totals))
    return visit.render("workers", processes=dict(sorted(processes.items())))


async def dead_queues(visit: Visit) -> Response:
    return visit.render("dead_queues")


async def dead_groups(visit: Visit) -> Response:
    spec, search = await visit.queue(), visit.value("search")
    survey = await io_thread.arun(visit.desk.surveyor.survey(spec, search))
    groups = sorted(survey.groups.values(), key=lambda group: -group.count)
    return visit.render("dead_groups", spec=spec, search=search, survey=survey, groups=groups)


async def letter(visit: Visit) -> Response:
    spec = await visit.queue()
    return render_letter(visit, spec, await find_letter(visit, spec))


async def trace(visit: Visit) -> Response:
    label, connections = visit.value("q"), visit.desk.connections
    flows = (
        await io_thread.arun(find_flows(connections, label)) if label and connections.store else []
    )
    return visit.render("trace", label=label, flows=[(f, charts.Timeline(f)) for f in flows])


async def landscape(visit: Visit) -> Response:
    found = await io_thread.arun(roles(visit.desk.connections))
    return visit.render("map", roles=found, diagram=diagram.draw(found))


def select_letter(visit: Visit) -> dead.Selection:
    """Duplicates share an id, so the time at which it failed tells them apart."""
    at = visit.value("at")
    return dead.Selection(
        [visit.value("id")], where=lambda each: at in ("", repr(each.failed_at)), first_only=True
    )


async def find_letter(visit: Visit, spec: QueueSpec) -> DeadLetter:
    found: list[DeadLetter] = []
    connection = visit.desk.connections.connection
    await io_thread.arun(dead.visit(connection, spec, select_letter(visit), found.extend))
    if not found:
        raise HTTPException(404, "This dead letter is gone. It has been redriven or deleted.")
    return found[0]


def render_letter(
    visit: Visit, spec: QueueSpec, found: DeadLetter, problem: str | None = None
) -> Response:
    """With a `problem`, it shows the edit that had it."""
    body = found.envelope.body
    is_cut = len(body) > _LARGEST_SHOWN
    text = body[:_LARGEST_SHOWN].decode(errors="backslashreplace")
    try:
        text = to_json(msgspec.Raw(text))
    except (ValueError, RecursionError):
        text = text.replace("\r\n", "\n")
    if problem:
        text = visit.form.get("payload", "").replace("\r\n", "\n").replace("\t", "  ")
    context = {"spec": spec, "letter": found, "payload": text, "is_cut": is_cut}
    return visit.render("letter", 400 if problem else 200, problem=problem, **context)
