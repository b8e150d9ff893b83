"""What SQS's approximate counts say of a queue."""

from typing import NamedTuple

from postroad.backends.sqs.layout import Layout
from postroad.backends.sqs.queues import Queues
from postroad.core.specs import QueueSpec


class Tally(NamedTuple):
    ready: int
    unacked: int
    delayed: int
    may_be_held_back: bool = False
    """Whether all that is ready may be waiting behind a key's retry."""


async def tally(queues: Queues, names: Layout, queue: QueueSpec) -> Tally:
    if not queue.ordered:
        return Tally(*await queues.count(names.main(queue)))
    tickets = await queues.count(names.retry(queue))
    originals = await queues.count(names.main(queue))
    # A hidden ticket may be waiting or running. Each stands for a hidden original.
    return Tally(
        ready=originals.visible + tickets.visible,
        unacked=max(originals.hidden - tickets.visible - tickets.hidden, 0),
        delayed=tickets.hidden,
        may_be_held_back=tickets.hidden > 0 and not tickets.visible,
    )
