"""The SQS implementation of the `Consumer` port."""

import asyncio
import math
import time
from collections.abc import Awaitable, Mapping, Sequence
from typing import TypeVar

from postroad.backends.sqs.errors import ResourceMissing
from postroad.backends.sqs.layout import SQSNames
from postroad.backends.sqs.poller import SQSPoller
from postroad.backends.sqs.queues import SQSQueues, measure_depth
from postroad.backends.sqs.received import ReceivedMessage
from postroad.backends.sqs.settler import SQSSettler
from postroad.core.envelope import Delivery
from postroad.core.errors import QueueMissing
from postroad.core.outcomes import Outcome, Release
from postroad.ports.broker import Consumer, ConsumerListener, ConsumerSpec, Credit

T = TypeVar("T")

_DEPTH_CHECK_INTERVAL = 0.25
"""AWS bills each request, so a queue that had work is not checked again for this long."""
_OWN_POLL_TIMEOUT = 0.25
"""The longest that our own long poll takes to receive a message that we have just released."""


class SQSConsumer(Consumer):
    """Splits each of the worker's calls by queue, and runs the parts concurrently."""

    def __init__(
        self,
        queues: SQSQueues,
        names: SQSNames,
        sources: Sequence[ConsumerSpec],
        listener: ConsumerListener,
    ) -> None:
        self._readers = {s.spec.name: SQSQueueReader(queues, names, s, listener) for s in sources}
        self._deferred_error: BaseException | None = None
        self._busy_until = 0.0

    async def settle_and_fetch(
        self, outcomes: Sequence[Outcome], credits: Sequence[Credit]
    ) -> list[Delivery]:
        by_queue: dict[str, list[Outcome]] = {}
        for outcome in outcomes:
            by_queue.setdefault(outcome.delivery.queue, []).append(outcome)
        await _run_all({queue: self._readers[queue].settle(own) for queue, own in by_queue.items()})
        if error := self._deferred_error:
            self._deferred_error = None
            raise error
        batches, error = await _gather({c.queue: self._readers[c.queue].fetch(c) for c in credits})
        deliveries = [delivery for batch in batches for delivery in batch]
        if error and not deliveries:
            raise error
        # Raising now would lose what the other queues delivered, so the next call raises instead.
        self._deferred_error = error
        return deliveries

    def has_more(self, queue: str) -> bool:
        return self._readers[queue].has_more()

    async def extend(self, deliveries: Sequence[Delivery]) -> None:
        by_queue: dict[str, list[Delivery]] = {}
        for delivery in deliveries:
            by_queue.setdefault(delivery.queue, []).append(delivery)
        await _run_all({queue: self._readers[queue].extend(own) for queue, own in by_queue.items()})

    async def is_drained(self, horizon: float) -> bool:
        if time.monotonic() < self._busy_until:
            return False
        for reader in self._readers.values():
            if not await reader.is_drained(horizon):
                self._busy_until = time.monotonic() + _DEPTH_CHECK_INTERVAL
                return False
        return True

    async def stop(self) -> None:
        for reader in self._readers.values():
            reader.stop()
        for reader in self._readers.values():
            await reader.wait_for_buffers()

    async def close(self) -> None:
        await self.stop()


class SQSQueueReader:
    """Consumes one Postroad queue. It fetches through pollers, and settles through a settler."""

    def __init__(
        self, queues: SQSQueues, names: SQSNames, source: ConsumerSpec, listener: ConsumerListener
    ) -> None:
        self._queues = queues
        self._names = names
        self._source = source
        self._listener = listener
        self._settler = settler = SQSSettler(queues, names, source)
        self._pollers = [
            SQSPoller(queues, name, source, settler.visibility, listener.wake, self._give_back)
            for name in names.consumed(source.spec)
        ]
        self._in_flight: dict[Delivery, ReceivedMessage] = {}
        self._expected_size = 1
        self._settled_at = time.monotonic()
        self._is_stopped = False

    async def fetch(self, credit: Credit) -> list[Delivery]:
        # SQS cannot limit a receive by bytes, so the limit is estimated from the latest messages.
        limit = min(credit.count, math.ceil(credit.bytes / self._expected_size))
        messages = await self._poll(limit)
        if not messages:
            return []
        # No long poll is running to wake the worker, so it must ask again even if it gets nothing.
        self._listener.wake()
        self._expected_size = max(1, *(len(m.delivery.envelope.body) for m in messages))
        await self._settler.postpone([m for m in messages if m.due_in > 0])
        messages = await self._claim([m for m in messages if m.due_in <= 0])
        self._in_flight |= {m.delivery: m for m in messages}
        return [m.delivery for m in messages]

    def has_more(self) -> bool:
        return any(poller.has_more for poller in self._pollers)

    async def settle(self, outcomes: Sequence[Outcome]) -> None:
        ours = {self._in_flight[o.delivery]: o for o in outcomes if o.delivery in self._in_flight}
        await self._settler.settle(ours)
        for message in ours:
            del self._in_flight[message.delivery]
        self._settled_at = time.monotonic()
        if self._is_stopped and any(isinstance(o, Release) and not o.delay for o in outcomes):
            # Our own long poll may receive what was just released. Give that back before the
            # process exits, or it would count as a crash.
            if polls := [poller.long_poll for poller in self._pollers if poller.long_poll]:
                await asyncio.wait(polls, timeout=_OWN_POLL_TIMEOUT)
            await self.wait_for_buffers()

    async def extend(self, deliveries: Sequence[Delivery]) -> None:
        messages = [self._in_flight[d] for d in deliveries if d in self._in_flight and d.receipt]
        try:
            await self._settler.renew(messages)
        finally:
            if lost := [m.delivery for m in messages if not m.is_ours]:
                self._listener.lost(lost)

    async def is_drained(self, horizon: float) -> bool:
        if any(poller.buffer_tasks for poller in self._pollers):
            return False
        depth = await measure_depth(self._queues, self._names, self._source.spec)
        if depth.unacked or (depth.ready and not depth.may_be_blocked):
            return False
        # SQS does not say when a delay ends. If nothing has run for a whole horizon, the remaining
        # delays are taken to be long ones.
        return not depth.delayed or time.monotonic() - self._settled_at > horizon

    def stop(self) -> None:
        self._is_stopped = True
        for poller in self._pollers:
            poller.stop()

    async def wait_for_buffers(self) -> None:
        """Wait until the buffered messages are given back. Later ones go back in the background."""
        if tasks := [task for poller in self._pollers for task in poller.buffer_tasks]:
            await asyncio.wait(tasks)

    async def _poll(self, limit: int) -> list[ReceivedMessage]:
        messages: list[ReceivedMessage] = []
        for poller in self._pollers:
            try:
                if len(messages) < limit:
                    messages += await poller.fetch(limit - len(messages))
            except Exception:
                # Do not lose what was received. If the error lasts, the next fetch raises it.
                if not messages:
                    raise
        return messages

    async def _claim(self, messages: list[ReceivedMessage]) -> list[ReceivedMessage]:
        """Return the messages that are sure to stay ours for a full lease, renewing as needed."""
        if self._source.ack_first:
            # SQS confirms a delete with an expired receipt, and the message would then run twice.
            await self._settler.renew([m for m in messages if m.is_estimate])
            return await self._settler.ack_first([m for m in messages if m.is_ours])
        lease_end = time.monotonic() + self._source.lease
        # A retry copy is always renewed, because that checks that its original is still hidden.
        await self._settler.renew(
            [m for m in messages if m.original or m.is_estimate or m.visible_at < lease_end]
        )
        return [m for m in messages if m.is_ours]

    async def _give_back(self, messages: list[ReceivedMessage]) -> None:
        await self._settler.settle(dict.fromkeys(messages))


async def _gather(steps: Mapping[str, Awaitable[T]]) -> tuple[list[T], BaseException | None]:
    """Run each queue's step to its end. Return the results, and an error if any step failed."""
    values: list[T] = []
    error: BaseException | None = None
    results = await asyncio.gather(*steps.values(), return_exceptions=True)
    for queue, result in zip(steps, results, strict=True):
        if isinstance(result, ResourceMissing):
            error = QueueMissing(queue)
        elif isinstance(result, BaseException):
            error = error or result
        else:
            values.append(result)
    return values, error


async def _run_all(steps: Mapping[str, Awaitable[None]]) -> None:
    _, error = await _gather(steps)
    if error:
        raise error
