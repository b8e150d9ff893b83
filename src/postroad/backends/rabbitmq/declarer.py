"""Declaring the queues, exchanges and bindings that layout.py names. Every step is idempotent."""

import asyncio
import math
from collections.abc import Sequence
from typing import Any

from postroad.backends.rabbitmq import layout
from postroad.backends.rabbitmq.channel import PRECONDITION_FAILED, AMQPRefusal
from postroad.backends.rabbitmq.connection import AMQPConnector
from postroad.core.errors import ConfigError
from postroad.core.log import log
from postroad.core.specs import EventSpec, QueueSpec

Arguments = dict[str, Any]

_UNLIMITED = 2**31 - 1
QUORUM: Arguments = {
    "x-queue-type": "quorum",
    # The default limit of 20 drops messages. Turning the limit off is no remedy, because a requeued
    # message then goes to the back of the queue.
    "x-delivery-limit": _UNLIMITED,
    # This is in milliseconds. Handlers have their own timeout, and a keyed retry stays unacked
    # while it waits.
    "x-consumer-timeout": _UNLIMITED,
    # Without this, a queue at the length limit of a policy deletes its oldest messages. RabbitMQ
    # also needs it for at-least-once dead-lettering, and silently uses at-most-once otherwise.
    "x-overflow": "reject-publish",
}
_HANDOVER_BYTES = 2**20
_SEGMENT_BYTES = 32 * 2**20


def _dead_lettering(exchange: str) -> Arguments:
    return QUORUM | {
        "x-dead-letter-exchange": exchange,
        "x-dead-letter-strategy": "at-least-once",
    }


def _stream(segment_bytes: int) -> Arguments:
    return {"x-queue-type": "stream", "x-stream-max-segment-size-bytes": segment_bytes}


class Declarer:
    """Makes one round of declarations, and records whether it created a queue."""

    def __init__(self, connector: AMQPConnector) -> None:
        self._connector = connector
        self.created = False
        """Whether any queue did not exist before."""

    async def catalog(self) -> None:
        await self._ensure_queue(layout.CATALOG, _stream(_SEGMENT_BYTES))

    async def event(self, event: EventSpec) -> None:
        """Declare an event's exchange, and bind its topic's log to it."""
        stream, age = layout.log(event.topic), f"{math.ceil(event.retention)}s"
        if difference := await self._queue_or_difference(
            stream, _stream(_SEGMENT_BYTES) | {"x-max-age": age}
        ):
            log.warning(
                "The log %s keeps events as long as it was first told to, not for the %s of %s"
                " (%s). To change that, give it a policy with max-age.",
                *(stream, age, event.name, difference),
            )
        await self._exchange(event.name, "fanout")
        await self._connector.call("queue_bind", stream, event.name, "")

    async def queues(self, queues: Sequence[QueueSpec]) -> None:
        """Declare queues side by side, since each takes several round trips even if it exists."""
        if queues:
            await self._delay_exit()
        try:
            async with asyncio.TaskGroup() as group:
                for queue in queues:
                    group.create_task(self._queue(queue))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _queue(self, queue: QueueSpec) -> None:
        """Declare a queue and all its parts.

        Each part is declared before anything that routes to it, so that no message is misrouted.
        """
        await self._ensure_queue(layout.dead(queue.name), QUORUM)
        arguments = _dead_lettering("") | {"x-dead-letter-routing-key": layout.dead(queue.name)}
        if queue.ordered:
            arguments["x-single-active-consumer"] = True
            notes = _stream(_HANDOVER_BYTES // 4) | {"x-max-length-bytes": _HANDOVER_BYTES}
            await self._ensure_queue(layout.handovers(queue.name), notes)
        if difference := await self._queue_or_difference(queue.name, arguments):
            await self._adopt(queue, difference)
        for partition in layout.partitions(queue):
            await self._ensure_queue(partition, arguments)
        pattern = layout.arrival_pattern(queue.name)
        await self._connector.call("queue_bind", queue.name, layout.DELAYS_END, pattern)
        if queue.ordered and queue.events:
            await self._sorter(queue)
        for event in queue.events:
            if queue.ordered:
                await self._connector.call(
                    "exchange_bind", layout.sorter(queue.name), event.name, ""
                )
            else:
                await self._connector.call("queue_bind", queue.name, event.name, "")

    async def histories(self, queue: QueueSpec) -> None:
        """Declare empty history queues, dropping whatever an interrupted copy left in them."""
        for history in layout.histories(queue):
            await self._connector.call("queue_delete", history)
            await self._ensure_queue(history, QUORUM | {"x-single-active-consumer": True})

    async def tiers(self, count: int) -> None:
        """Declare the lowest `count` delay tiers."""
        await self._delay_exit()
        await self._ensure_queue(layout.UNROUTED, QUORUM)
        await self._exchange(layout.UNROUTED, "fanout")
        await self._connector.call("queue_bind", layout.UNROUTED, layout.UNROUTED, "")
        below = layout.DELAYS_END
        for level in range(count):
            tier, lifetime = layout.tier(level), int(layout.TICK * 1000) << level
            await self._ensure_queue(tier, _dead_lettering(below) | {"x-message-ttl": lifetime})
            await self._exchange(tier, "topic")
            await self._connector.call("queue_bind", tier, tier, layout.tier_pattern(level, 1))
            await self._connector.call("exchange_bind", below, tier, layout.tier_pattern(level, 0))
            below = tier

    async def _delay_exit(self) -> None:
        await self._exchange(layout.DELAYS_END, "topic", {"alternate-exchange": layout.UNROUTED})

    async def _sorter(self, queue: QueueSpec) -> None:
        sorter, unsorted = layout.sorter(queue.name), layout.unsorted(queue.name)
        await self._exchange(unsorted, "fanout")
        await self._connector.call("queue_bind", queue.name, unsorted, "")
        await self._exchange(sorter, "topic", {"alternate-exchange": unsorted})
        for number, partition in enumerate(layout.partitions(queue)):
            for pattern in layout.bucket_patterns(number, queue.partitions):
                await self._connector.call("queue_bind", partition, sorter, pattern)

    async def _adopt(self, queue: QueueSpec, difference: str) -> None:
        """Accept a queue that someone else declared, unless it cannot keep the guarantees."""
        is_stream = "'stream'" in (await self._declare(queue.name, QUORUM) or "")
        if queue.ordered or is_stream or "'durable'" in difference or "'auto_delete'" in difference:
            needs = "keep key order" if queue.ordered else "keep messages until they are handled"
            raise ConfigError(
                f"The queue {queue.name} already exists on {self._connector.address}, in a form"
                f" that cannot {needs} ({difference}). Empty and delete it, so that Postroad can"
                " declare it, or give the handler another name."
            )
        log.warning(
            "The queue %s already exists with other arguments (%s), and is used as it is. Its own"
            " delivery limit, TTL, length limit and consumer timeout may drop or repeat messages;"
            " a classic queue also has no replicas and cannot tell a message that kills workers."
            " To end this, empty and delete it, so that Postroad can declare it.",
            *(queue.name, difference),
        )

    async def _ensure_queue(self, name: str, arguments: Arguments) -> None:
        """Declare a queue if it is missing, without checking an existing one's arguments."""
        if await self._connector.find_queue(name) is None:
            self.created = True
            await self._connector.call("queue_declare", name, durable=True, arguments=arguments)

    async def _queue_or_difference(self, name: str, arguments: Arguments) -> str | None:
        """Declare a queue. If it exists with other arguments, return how they differ."""
        if await self._connector.find_queue(name) is None:
            self.created = True
        return await self._declare(name, arguments)

    async def _declare(self, name: str, arguments: Arguments) -> str | None:
        try:
            await self._connector.call("queue_declare", name, durable=True, arguments=arguments)
        except AMQPRefusal as refusal:
            return _difference(refusal)
        return None

    async def _exchange(self, name: str, kind: str, arguments: Arguments | None = None) -> None:
        try:
            await self._connector.call(
                "exchange_declare", name, kind, durable=True, arguments=arguments
            )
        except AMQPRefusal as refusal:
            difference = _difference(refusal)
            if "'alternate-exchange'" not in difference:
                raise ConfigError(
                    f"The exchange {name} already exists on {self._connector.address}, and is not a"
                    f" durable {kind} exchange ({difference}). Delete it, or give the event another"
                    " name."
                ) from None


def _difference(refusal: AMQPRefusal) -> str:
    """RabbitMQ's description of mismatched arguments. Any other refusal is raised."""
    if refusal.code != PRECONDITION_FAILED:
        raise refusal
    text = refusal.text.removeprefix("PRECONDITION_FAILED - ")
    if "inequivalent" not in text:
        raise ConfigError(f"RabbitMQ refused a declaration: {text}. Check its limits and policies.")
    return text
