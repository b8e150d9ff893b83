"""Releases the blobs of messages that an operator deletes, so that workers can delete them too.

A failure here is only logged, because its only effect is that the blobs are kept for longer.
"""

from collections.abc import Collection

from postroad.client.blobs import Blobs
from postroad.core.errors import InvalidMessage
from postroad.core.log import log
from postroad.core.specs import QueueSpec
from postroad.core.text import summarise
from postroad.runtime.threads import run_blocking


async def unhandled_blobs(blobs: Blobs | None, queue: QueueSpec) -> list[str]:
    """The addresses of the blobs that this queue has not handled."""
    if blobs is None:
        return []
    try:
        found = await run_blocking(lambda: list(blobs.list()))
    except Exception as error:
        _warn(queue, error)
        return []
    return [b.address for b in found if b.is_for(queue) and queue.name not in b.handled_at]


async def release_blobs(blobs: Blobs | None, queue: QueueSpec, addresses: Collection[str]) -> None:
    if blobs is None:
        return
    for address in addresses:
        try:
            await run_blocking(blobs.mark_released, address, queue.name)
        except InvalidMessage:  # A dead letter's reference can be anything.
            continue
        except Exception as error:
            _warn(queue, error)
            return


def _warn(queue: QueueSpec, error: Exception) -> None:
    log.warning("The blobs of %s stay until the queue is empty: %s", queue.name, summarise(error))
