"""The page of one queue: its figures, its tenants and its messages."""

from typing import get_args

from starlette.responses import Response

from postroad.admin.message_list import MessageList, list_messages
from postroad.admin.messages import peek_refusal
from postroad.admin.search import Match, Search
from postroad.core.fields import split_fields
from postroad.core.priorities import level_of
from postroad.core.specs import QueueSpec
from postroad.dashboard import charts
from postroad.dashboard.context import RequestContext
from postroad.dashboard.paging import PAGE_SIZE, ListPage
from postroad.ports.broker import MessageState
from postroad.runtime import io_thread

_MAX_TENANTS = 10
_STATES: tuple[MessageState, ...] = get_args(MessageState)


async def queue(context: RequestContext) -> Response:
    assert context.live is not None
    spec, state = await context.queue(), context.choice("state", _STATES)
    connection = context.state.connections.connection
    tenants = []
    if spec.tenant:
        tenants = await io_thread.arun(connection.broker.inspector.tenants(spec, _MAX_TENANTS))
    # The list of messages is not live, because a row must not move while somebody cancels it.
    refusal = peek_refusal(connection)
    listed = None if refusal or context.is_refresh else await _list(context, spec, state)
    return context.render(
        "queue",
        spec=spec,
        queue=context.live.queues.get(spec.name),
        charts=charts.queue_charts(context.live.series.get(spec.name, ())),
        tenants=tenants,
        tenant_fields=split_fields(spec.tenant or ""),
        level_of=level_of,
        state=state,
        search=context.value("search"),
        refusal=refusal,
        listed=listed,
        page=listed and ListPage(listed.messages, context.page, listed.has_more),
    )


async def _list(context: RequestContext, spec: QueueSpec, state: MessageState) -> MessageList:
    work = list_messages(
        context.state.connections,
        spec,
        state,
        Search(context.value("search")),
        Match.PARTIAL if context.value("partial") else Match.EXACT,
        limit=PAGE_SIZE,
        offset=(context.page - 1) * PAGE_SIZE,
    )
    return await io_thread.arun(work)
