"""The list of open workflows, and the page of one."""

from collections import Counter

from starlette.exceptions import HTTPException
from starlette.responses import Response

from postroad.admin import workflows
from postroad.admin.existing import require_existing_store
from postroad.core.envelope import check_label
from postroad.core.text import brief
from postroad.dashboard.context import RequestContext
from postroad.dashboard.paging import ListPage
from postroad.dashboard.step_timeline import StepTimeline
from postroad.runtime import io_thread


async def open_workflows(context: RequestContext) -> Response:
    connections = context.state.connections
    if connections.store is None:
        return context.render("workflows", found=None)
    state, queue = context.value("state"), context.value("queue")
    found = await io_thread.arun(workflows.list_open(connections))
    return context.render(
        "workflows",
        found=found,
        state=state,
        queue=queue,
        counts=Counter(each.state for each in found.select("", queue)),
        page=ListPage.of(found.select(state, queue), context.page),
        describe_wait=workflows.describe_wait,
        max_listed=workflows.MAX_LISTED,
    )


async def workflow(context: RequestContext) -> Response:
    if not context.value("id"):
        return context.redirect(context.url("workflows", queue=(await context.queue()).name))
    found = await _find(context)
    state, task = context.value("state"), context.value("task")
    return context.render(
        "workflow",
        workflow=found,
        state=state,
        task=task,
        counts=Counter(step.state for step in found.select("", task)),
        page=ListPage.of(found.select(state, task), context.page),
        timeline=StepTimeline(found),
    )


async def _find(context: RequestContext) -> workflows.WorkflowDetails:
    queue, id = (await context.queue()).name, check_label("a workflow's id", context.value("id"))
    connections = context.state.connections
    await io_thread.arun(require_existing_store(connections))
    found = await io_thread.arun(workflows.read_workflow(connections, queue, id))
    if found is None:
        raise HTTPException(
            404,
            f"{queue} has no workflow {brief(id)}. One that has ended is kept for as long as its"
            " `keep_result` says.",
        )
    return found
