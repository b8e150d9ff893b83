"""The POST requests that change a result: cancelling a message, and redriving a workflow."""

from starlette.exceptions import HTTPException
from starlette.responses import Response

from postroad.admin import dead_letters, queues
from postroad.admin.results import QueueRecords
from postroad.core.envelope import check_label
from postroad.core.text import brief
from postroad.dashboard.actions import run_action
from postroad.dashboard.context import RequestContext


async def cancel_message(context: RequestContext) -> Response:
    notice, queue = await _cancel(context), context.request.path_params["queue"]
    query = {name: context.value(name) for name in ("state", "search", "partial", "page")}
    return context.redirect(context.url("queues", queue, **query), notice)


async def cancel_workflow(context: RequestContext) -> Response:
    return _to_workflow(context, await _cancel(context))


async def redrive_workflow(context: RequestContext) -> Response:
    spec, id = await context.queue(), check_label("a workflow's id", context.value("id"))
    selection = dead_letters.Selection([id])
    work = dead_letters.redrive(context.state.connections, spec, selection, queues.no_progress)
    redriven = await run_action(context, spec, work)
    if not redriven.moved:
        gone = f"{brief(id)} has no dead letter any more. Somebody has redriven or deleted it."
        raise HTTPException(409, redriven.refusals[0] if redriven.refusals else gone)
    return _to_workflow(context, "Redrove the workflow.")


async def _cancel(context: RequestContext) -> str:
    """Cancel the message that the form names, and return a notice. Raise if it is too late."""
    spec, id = await context.queue(), check_label("a message id", context.value("id"))
    record = await run_action(
        context, spec, QueueRecords(context.state.connections, spec).cancel(id)
    )
    if record is None:
        raise HTTPException(
            409, f"Nothing was cancelled, since {spec.name} keeps no result for {id}."
        )
    if record.state == "cancelled":
        return f"Cancelled {id}."
    if record.has_ended or not record.is_cancel_requested:
        end = record.state if record.has_ended else "done"
        raise HTTPException(409, f"It is too late to cancel {id}, which is {end}.")
    return f"Asked {id} to stop."


def _to_workflow(context: RequestContext, notice: str) -> Response:
    queue = context.request.path_params["queue"]
    return context.redirect(context.url("workflows", queue, id=context.value("id")), notice)
