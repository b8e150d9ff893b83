"""The POST requests that change a result: cancelling a message, and redriving a workflow."""

from starlette.responses import Response

from postroad.admin import dead_letters, queues, statuses
from postroad.core.envelope import check_label
from postroad.dashboard.actions import submit
from postroad.dashboard.context import RequestContext
from postroad.dashboard.submissions import ActionReport


async def cancel_message(context: RequestContext) -> Response:
    query = {name: context.value(name) for name in ("state", "search", "partial", "page")}
    return await _cancel(context, context.url("queues", (await context.queue()).name, **query))


async def cancel_workflow(context: RequestContext) -> Response:
    return await _cancel(context, _workflow_url(context))


async def redrive_workflow(context: RequestContext) -> Response:
    spec, page = await context.queue(), _workflow_url(context)
    selection = dead_letters.Selection([check_label("an id", context.value("id"))])

    async def act() -> ActionReport:
        connections = context.state.connections
        done = await dead_letters.redrive(connections, spec, selection, queues.no_progress)
        if done.moved:
            return ActionReport(page, "Redrove the workflow.")
        gone = "By then, its dead letter had been redriven or deleted."
        return ActionReport(page, f"Nothing was changed. {(done.refusals or [gone])[0]}", "warn")

    return await submit(context, spec, act, page)


async def _cancel(context: RequestContext, page: str) -> Response:
    spec, id = await context.queue(), check_label("an id", context.value("id"))

    async def act() -> ActionReport:
        after = await statuses.cancel(context.state.connections, spec.name, id)
        if after.state == "cancelled":
            return ActionReport(page, f"Cancelled {id}.")
        if after.state == "unknown":
            return ActionReport(page, f"Nothing was cancelled: no result is kept for {id}.", "warn")
        if after.finished_at:
            return ActionReport(
                page, f"It is too late to cancel {id}, which is {after.state}.", "warn"
            )
        return ActionReport(page, f"Asked {id} to stop.")

    return await submit(context, spec, act, page)


def _workflow_url(context: RequestContext) -> str:
    return context.url("workflows", context.request.path_params["queue"], id=context.value("id"))
