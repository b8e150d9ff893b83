"""Consuming a queue's sub-queues in turn, for a worker that sees one queue."""

import math
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import groupby

from msgspec.structs import replace

from postroad.backends.shared.timers import WakeTimer
from postroad.backends.sub_queues.layout import split_name
from postroad.backends.sub_queues.turns import Turns
from postroad.core.envelope import Delivery
from postroad.core.outcomes import Outcome
from postroad.core.specs import QueueSpec
from postroad.ports.broker import (
    Consumer,
    ConsumerFactory,
    ConsumerListener,
    ConsumerSpec,
    Credit,
)

_MAX_WAIT = 5.0
"""How long a sub-queue's turn is kept for messages that are said to be on their way."""
_WAIT_INTERVAL = 0.02
_DEEP_PREFETCH = 100
"""A worker that holds this many jobs does not ask an idle high level first, which would double its
requests. It asks for one message beside the others, and if one comes, that level goes first again.
"""
_LARGE_REPLY = 2**20
"""A backend may cut a reply of this many bytes short, although it has more messages."""


class SubQueueConsumer(Consumer):
    """Divides each credit among sub-queues, and gives their deliveries the queue's name."""

    def __init__(
        self,
        backend: ConsumerFactory,
        sources: Mapping[ConsumerSpec, Sequence[QueueSpec]],
        listener: ConsumerListener,
    ) -> None:
        """`sources` maps each queue to its sub-queues, highest level first."""
        self._listener = listener
        own = [replace(source, spec=spec) for source, specs in sources.items() for spec in specs]
        self._backend = backend.consumer(own, self)
        self._queues = {
            source.spec.name: _SplitQueue(specs, self._backend, backend.features.reads_ahead)
            for source, specs in sources.items()
            if len(specs) > 1
        }
        self._timer = WakeTimer(listener.wake)
        self._queue_of = {
            spec.name: source.spec.name
            for source, specs in sources.items()
            for spec in specs
            if spec.name != source.spec.name
        }
        self._originals: dict[Delivery, Delivery] = {}
        """The worker gets a copy of a sub-queue's delivery, with the queue's name. This has the
        original of each copy that is not settled yet."""

    async def settle_and_fetch(
        self, outcomes: Sequence[Outcome], credits: Sequence[Credit]
    ) -> list[Delivery]:
        by_queue = {credit.queue: credit for credit in credits}
        divided = [credit for credit in credits if credit.queue not in self._queues]
        for name, queue in self._queues.items():
            divided += queue.divide(by_queue.get(name))
        deliveries = await self._backend.settle_and_fetch(self._to_backend(outcomes), divided)
        for outcome in outcomes:
            self._originals.pop(outcome.delivery, None)
        delay = min([queue.record(deliveries) for queue in self._queues.values()])
        if delay == 0:
            self._listener.wake()
        elif delay < math.inf:
            self._timer.set(delay)
        return self._to_worker(deliveries)

    async def extend(self, deliveries: Sequence[Delivery]) -> None:
        await self._backend.extend([self._originals.get(each, each) for each in deliveries])

    async def is_drained(self, horizon: float) -> bool:
        return await self._backend.is_drained(horizon)

    async def stop(self) -> None:
        await self._backend.stop()

    async def close(self) -> None:
        self._timer.cancel()
        await self._backend.close()

    def wake(self) -> None:
        self._listener.wake()

    def lost(self, deliveries: Sequence[Delivery]) -> None:
        copies = {original: copy for copy, original in self._originals.items()}
        held = (copies.get(each, each) for each in deliveries)
        self._listener.lost([each for each in held if each.queue not in self._queue_of])

    def _to_worker(self, deliveries: Sequence[Delivery]) -> list[Delivery]:
        renamed = list(deliveries)
        for at, original in enumerate(deliveries):
            if queue := self._queue_of.get(original.queue):
                renamed[at] = copy = replace(original, queue=queue)
                self._originals[copy] = original
        return renamed

    def _to_backend(self, outcomes: Sequence[Outcome]) -> list[Outcome]:
        original_of = self._originals.get
        return [
            replace(each, delivery=original) if (original := original_of(each.delivery)) else each
            for each in outcomes
        ]


class _SplitQueue:
    """The credits of one queue's sub-queues, and what their answers say about them."""

    def __init__(self, specs: Sequence[QueueSpec], backend: Consumer, reads_ahead: bool) -> None:
        self._names = names = [spec.name for spec in specs]
        levels = groupby(names, lambda name: split_name(name)[1].level)
        self._turns = Turns([list(own) for _, own in levels])
        self._backend = backend
        self._reads_ahead = reads_ahead
        self._asked: dict[str, int] = {}
        self._credit = Credit("", 0, 0, 0)
        """The latest credit, as far as it is the same for each sub-queue."""
        self._freed_tenants = frozenset[str]()
        """Tenants that the worker no longer skips, but that wait for the next round. Otherwise a
        low level would serve them before the higher ones are asked again."""
        self._waiting_since: dict[str, float] = {}

    def divide(self, credit: Credit | None) -> list[Credit]:
        if credit is None:
            self._asked = {}
            self._turns.start_round()  # Messages may arrive while the worker is busy.
            return []
        freed = self._credit.skip_tenants - credit.skip_tenants
        if freed and self._turns.are_all_empty:
            self._turns.start_round()
        self._freed_tenants = freed if self._turns.empty else frozenset()
        self._credit = replace(
            credit,
            bytes=max(credit.bytes // len(self._names), 1),
            skip_tenants=credit.skip_tenants | self._freed_tenants,
        )
        if credit.depth >= _DEEP_PREFETCH and credit.per_tenant is None:
            self._turns.assume_still_empty()
        self._asked = self._turns.divide(credit.count)
        # A backend watches only the queues that have credit, so an empty one keeps a credit of 1.
        # If several then deliver at once, the worker gets a few more than it asked for.
        counts = dict.fromkeys(self._names if self._reads_ahead else (), 0)
        counts |= dict.fromkeys(self._turns.empty, 1) | self._asked
        return [
            replace(self._credit, queue=name, count=counts[name])
            for name in self._names
            if name in counts
        ]

    def record(self, deliveries: Sequence[Delivery]) -> float:
        """Learn from the backend's answer. Returns the seconds after which to ask again."""
        taken = Counter([each.queue for each in deliveries])
        own = {name: taken[name] for name in self._names if name in taken}
        for name in own:
            self._waiting_since.pop(name, None)
        # A reply that has reached one of the credit's other limits may have left messages behind.
        large, per_tenant = min(self._credit.bytes, _LARGE_REPLY), self._credit.per_tenant
        short = [
            name
            for name, count in self._asked.items()
            if taken[name] < min(count, per_tenant or count)
            and sum([len(each.envelope.body) for each in deliveries if each.queue == name]) < large
        ]
        empty = [name for name in short if not self._is_worth_waiting_for(name)]
        self._turns.record(own, empty, has_skipped=bool(self._credit.skip_tenants))
        if empty:
            return math.inf if self._turns.are_all_empty and not self._freed_tenants else 0
        return _WAIT_INTERVAL if short else math.inf

    def _is_worth_waiting_for(self, name: str) -> bool:
        if not self._backend.has_more(name):
            self._waiting_since.pop(name, None)
            return False
        now = time.monotonic()
        return now - self._waiting_since.setdefault(name, now) < _MAX_WAIT
