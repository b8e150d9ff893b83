"""Replay: appends a period of the event log to a subscription's queue."""

from contextlib import aclosing

from postroad.admin.queues import Progress
from postroad.client.connections import Connections
from postroad.core.blob_refs import PREFIX
from postroad.core.envelope import Outgoing
from postroad.core.errors import ConfigError
from postroad.core.specs import QueueSpec
from postroad.runtime.threads import run_blocking


async def replay_events(
    connections: Connections, queue: QueueSpec, since: float, until: float, progress: Progress
) -> int:
    """Replay the events from `since` up to but not including `until`, and return their number."""
    if not queue.events:
        raise ConfigError(
            f"{queue.name} is a task's queue, and only events are logged. Name a subscription's"
            " queue, or use `postroad dead redrive` for tasks that failed."
        )
    connections.require_log("Replay")
    broker = connections.connection.broker
    total = 0
    async with aclosing(broker.inspector.read_log(queue, since, until)) as pages:
        async for page in pages:
            for body in (envelope.body for envelope in page if envelope.body.startswith(PREFIX)):
                await _keep_blob(connections, body, queue)
            refused = await broker.send([Outgoing(queue, envelope) for envelope in page])
            for error in refused.values():
                raise error
            total += len(page)
            progress(len(page))
    return total


async def _keep_blob(connections: Connections, reference: bytes, queue: QueueSpec) -> None:
    """Mark a blob as not handled by this queue, so that it is not deleted before the replay."""
    if connections.blobs is None:
        raise ConfigError(
            "The log holds events whose bodies are blobs, which must be kept until they have been"
            " handled again. Set POSTROAD_BLOBS as for the workers, and replay again."
        )
    await run_blocking(connections.blobs.forget_handled, reference, queue.name)
