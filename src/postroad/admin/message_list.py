"""The dashboard's list of a queue's messages: a page of a search, with each message's record."""

from typing import NamedTuple

from postroad.admin.messages import EVERY_MESSAGE, MessageFilter, MessagePage, read_page
from postroad.admin.results import QueueRecords
from postroad.admin.search import Match, Search
from postroad.client.connections import Connections
from postroad.core.envelope import Envelope
from postroad.core.handler import send_in
from postroad.core.results.record import Result
from postroad.core.specs import QueueSpec
from postroad.ports.broker import MessageState, QueuedMessage

_TIMEOUT = 5.0


class ListedMessage(NamedTuple):
    """A message in a queue. It has a record if it keeps a result, or is a workflow or a step."""

    message: QueuedMessage
    record: Result | None
    is_cancelled: bool
    """A cancelled message stays in the broker until a worker drops it."""

    @property
    def can_cancel(self) -> bool:
        record = self.record
        return bool(record and not (self.is_cancelled or record.has_ended))


class MessageList(NamedTuple):
    """A page of messages. `match` is the kind of match that was enough to be listed."""

    messages: list[ListedMessage]
    has_more: bool
    timed_out: bool
    match: Match


async def list_messages(
    connections: Connections,
    queue: QueueSpec,
    state: MessageState,
    search: Search,
    match: Match,
    *,
    limit: int,
    offset: int,
) -> MessageList:
    """List the messages that match at least as well as `match`. If none does, list partial ones."""

    async def read(which: MessageFilter) -> MessagePage:
        connection = connections.connection
        return await read_page(
            connection, queue, state, which, limit=limit, offset=offset, timeout=_TIMEOUT
        )

    by_content = MessageFilter(where=lambda envelope: search.match(envelope) >= match)
    page = await read(by_content if search.text else EVERY_MESSAGE)
    if search.text and not page.messages and page.timed_out:
        # The broker finds an id or a key much faster than payloads can be searched here.
        page = (await read(MessageFilter(label=search.text)))._replace(timed_out=True)
    elif search.text and not page.messages and not offset and match is Match.EXACT:
        return await list_messages(
            connections, queue, state, search, Match.PARTIAL, limit=limit, offset=0
        )
    records = await QueueRecords(connections, queue).read([m.envelope for m in page.messages])
    listed = [
        ListedMessage(message, record, is_cancelled(queue, message.envelope, record))
        for message, record in zip(page.messages, records, strict=True)
    ]
    return MessageList(listed, page.has_more, page.timed_out, match)


def is_cancelled(queue: QueueSpec, envelope: Envelope, record: Result | None) -> bool:
    if record is None:
        return False
    token = send_in(queue.name, envelope).token
    is_asked_to_stop = record.is_cancel_requested and record.send == token
    return is_asked_to_stop or token in record.cancelled_sends
