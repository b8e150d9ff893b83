"""Declaring the queues, exchanges and bindings of the layout. Every step can be repeated."""

import math
from typing import Any

from postroad.backends.rabbitmq import layout
from postroad.backends.rabbitmq.channel import PRECONDITION_FAILED, Refused
from postroad.backends.rabbitmq.link import Line
from postroad.core.errors import ConfigError
from postroad.core.log import log
from postroad.core.specs import EventSpec, QueueSpec

Arguments = dict[str, Any]

_NEVER = 2**31 - 1
_QUORUM: Arguments = {
    "x-queue-type": "quorum",
    # The default of 20 drops messages, and with no limit a returned one goes to the back.
    "x-delivery-limit": _NEVER,
    # In milliseconds. Handlers have a timeout of their own, and keyed retries wait unacked.
    "x-consumer-timeout": _NEVER,
}
_HANDOVER_BYTES = 2**20
_SEGMENT_BYTES = 32 * 2**20


def _dead_lettering(exchange: str) -> Arguments:
    return _QUORUM | {
        "x-dead-letter-exchange": exchange,
        "x-dead-letter-strategy": "at-least-once",
        # Without this, the strategy silently falls back to at-most-once.
        "x-overflow": "reject-publish",
    }


def _stream(segment_bytes: int) -> Arguments:
    return {"x-queue-type": "stream", "x-stream-max-segment-size-bytes": segment_bytes}


class Builder:
    """For one round of declarations."""

    def __init__(self, line: Line) -> None:
        self._line = line
        self.created = False
        """Whether any queue did not exist before."""

    async def catalog(self) -> None:
        await self._own_queue(layout.CATALOG, _stream(_SEGMENT_BYTES))

    async def event(self, event: EventSpec) -> None:
        stream, age = layout.log(event.topic), f"{math.ceil(event.retention)}s"
        if difference := await self._queue(stream, _stream(_SEGMENT_BYTES) | {"x-max-age": age}):
            log.warning(
                "The log %s keeps events as long as it was first told to, not for the %s of %s"
                " (%s). To change that, give it a policy with max-age.",
                *(stream, age, event.name, difference),
            )
        await self._exchange(event.name, "fanout")
        await self._line.ask("queue_bind", stream, event.name, "")

    async def queue(self, queue: QueueSpec) -> None:
        """Each part comes before whatever leads to it, so that no message takes a wrong turn."""
        await self._own_queue(layout.dead(queue.name), _QUORUM)
        arguments = _dead_lettering("") | {"x-dead-letter-routing-key": layout.dead(queue.name)}
        if queue.ordered:
            arguments["x-single-active-consumer"] = True
            notes = _stream(_HANDOVER_BYTES // 4) | {"x-max-length-bytes": _HANDOVER_BYTES}
            await self._own_queue(layout.handovers(queue.name), notes)
        if difference := await self._queue(queue.name, arguments):
            await self._adopt(queue, difference)
        for partition in layout.partitions(queue):
            await self._own_queue(partition, arguments)
        await self._end_of_delays()
        pattern = layout.arrival_pattern(queue.name)
        await self._line.ask("queue_bind", queue.name, layout.DELAYS_END, pattern)
        if queue.ordered and queue.events:
            await self._sorter(queue)
        for event in queue.events:
            if queue.ordered:
                await self._line.ask("exchange_bind", layout.sorter(queue.name), event.name, "")
            else:
                await self._line.ask("queue_bind", queue.name, event.name, "")

    async def histories(self, queue: QueueSpec) -> None:
        """Empty ones, whatever an earlier try has left."""
        for history in layout.histories(queue):
            await self._line.ask("queue_delete", history)
            await self._own_queue(history, _QUORUM | {"x-single-active-consumer": True})

    async def tiers(self, count: int) -> None:
        await self._end_of_delays()
        await self._own_queue(layout.UNROUTED, _QUORUM)
        await self._exchange(layout.UNROUTED, "fanout")
        await self._line.ask("queue_bind", layout.UNROUTED, layout.UNROUTED, "")
        below = layout.DELAYS_END
        for level in range(count):
            tier, lifetime = layout.tier(level), int(layout.TICK * 1000) << level
            await self._own_queue(tier, _dead_lettering(below) | {"x-message-ttl": lifetime})
            await self._exchange(tier, "topic")
            await self._line.ask("queue_bind", tier, tier, layout.tier_pattern(level, 1))
            await self._line.ask("exchange_bind", below, tier, layout.tier_pattern(level, 0))
            below = tier

    async def _end_of_delays(self) -> None:
        await self._exchange(layout.DELAYS_END, "topic", {"alternate-exchange": layout.UNROUTED})

    async def _sorter(self, queue: QueueSpec) -> None:
        sorter, unsorted = layout.sorter(queue.name), layout.unsorted(queue.name)
        await self._exchange(unsorted, "fanout")
        await self._line.ask("queue_bind", queue.name, unsorted, "")
        await self._exchange(sorter, "topic", {"alternate-exchange": unsorted})
        for number, partition in enumerate(layout.partitions(queue)):
            for pattern in layout.bucket_patterns(number, queue.partitions):
                await self._line.ask("queue_bind", partition, sorter, pattern)

    async def _adopt(self, queue: QueueSpec, difference: str) -> None:
        """Use a queue that someone else declared, if the guarantees can stand on it."""
        is_stream = "'stream'" in (await self._declare(queue.name, _QUORUM) or "")
        if queue.ordered or is_stream or "'durable'" in difference or "'auto_delete'" in difference:
            needs = "keep key order" if queue.ordered else "keep messages until they are handled"
            raise ConfigError(
                f"The queue {queue.name} already exists on {self._line.address}, in a form that"
                f" cannot {needs} ({difference}). Empty and delete it, so that Postroad can declare"
                " it, or give the handler another name."
            )
        log.warning(
            "The queue %s already exists with other arguments (%s), and is used as it is. Its own"
            " delivery limit, TTL, length limit and consumer timeout may drop or repeat messages;"
            " a classic queue also has no replicas and cannot tell a message that kills workers."
            " To end this, empty and delete it, so that Postroad can declare it.",
            *(queue.name, difference),
        )

    async def _own_queue(self, name: str, arguments: Arguments) -> None:
        if await self._line.look_up(name) is None:
            self.created = True
            await self._line.ask("queue_declare", name, durable=True, arguments=arguments)

    async def _queue(self, name: str, arguments: Arguments) -> str | None:
        """Say how it differs, if it exists with other arguments."""
        self.created |= await self._line.look_up(name) is None
        return await self._declare(name, arguments)

    async def _declare(self, name: str, arguments: Arguments) -> str | None:
        try:
            await self._line.ask("queue_declare", name, durable=True, arguments=arguments)
        except Refused as refusal:
            return _difference(refusal)
        return None

    async def _exchange(self, name: str, kind: str, arguments: Arguments | None = None) -> None:
        try:
            await self._line.ask("exchange_declare", name, kind, durable=True, arguments=arguments)
        except Refused as refusal:
            difference = _difference(refusal)
            if "'alternate-exchange'" not in difference:
                raise ConfigError(
                    f"The exchange {name} already exists on {self._line.address}, and is not a"
                    f" durable {kind} exchange ({difference}). Delete it, or give the event another"
                    " name."
                ) from None


def _difference(refusal: Refused) -> str:
    if refusal.code != PRECONDITION_FAILED:
        raise refusal
    text = refusal.text.removeprefix("PRECONDITION_FAILED - ")
    if "inequivalent" not in text:
        raise ConfigError(f"RabbitMQ refused a declaration: {text}. Check its limits and policies.")
    return text
