"""Reads and cancels a message that keeps a result, without the code of its task."""

from collections.abc import Collection

import msgspec

from postroad.admin.existing import read_catalog, require_existing_store
from postroad.client.connections import Connections
from postroad.client.results.tracker import ResultTracker
from postroad.client.results.values import is_in_blob, load_value
from postroad.client.send_buffer import DEFAULT_SEND_TIMEOUT, SendBuffer
from postroad.core.envelope import check_label, is_label
from postroad.core.results import transitions
from postroad.core.results.record import Result, record_name
from postroad.core.results.status import Status, status_of
from postroad.runtime.threads import run_blocking


async def read_status(connections: Connections, queue: str, message_id: str) -> Status[msgspec.Raw]:
    """The message's status, with its result as JSON."""
    tracker = await _tracker_of(connections)
    record = await _read(tracker, queue, message_id)
    result = None
    if record and record.value:
        if is_in_blob(record.value):
            result = msgspec.Raw(await run_blocking(load_value, connections.blobs, record.value))
        else:
            result = msgspec.Raw(record.value.body)
    return status_of(record, tracker.store.now(), result)


async def cancel(connections: Connections, queue: str, message_id: str) -> Status[msgspec.Raw]:
    """Cancel the message as its receipt would, and return its status after that."""
    tracker = await _tracker_of(connections)
    if await _read(tracker, queue, message_id):
        await tracker.update([(record_name(queue, message_id), transitions.cancel)])
    return await read_status(connections, queue, message_id)


async def find_records(connections: Connections, ids: Collection[str]) -> list[Result]:
    """The records of the messages with these ids, in whichever queue."""
    if not (ids := list(filter(is_label, ids))):
        return []
    queues = (await read_catalog(connections.connection)).queues.values()
    names = {record_name(queue.name, id) for queue in queues if not queue.events for id in ids}
    tracker = await _tracker_of(connections)
    return [record for record in await tracker.read(sorted(names)) if record]


async def _read(tracker: ResultTracker, queue: str, message_id: str) -> Result | None:
    # Other kinds of records have names that start with a word without a dot, such as "schedule".
    if "." not in queue or " " in queue:
        return None
    name = record_name(check_label("a queue", queue), check_label("an id", message_id))
    (record,) = await tracker.read([name])
    # A step's record is named by its id alone, so it may belong to another queue.
    return record if record and record.queue == queue else None


async def _tracker_of(connections: Connections) -> ResultTracker:
    connections.require_store("A message's status")
    await require_existing_store(connections)
    buffer = SendBuffer(connections.connection, DEFAULT_SEND_TIMEOUT, tuple, None)
    return ResultTracker(connections, buffer)
