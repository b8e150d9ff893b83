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

_MAX_TURN_WAIT = 5.0
"""How long a sub-queue keeps its turn while the backend says that messages are on their way."""
_WAIT_INTERVAL = 0.02
_DEEP_PREFETCH = 100
"""From this prefetch depth on, idle sub-queues get no fetch of their own, because that would double
the worker's requests. Each is asked for one message along with the busy ones, and gets its turns
back once it delivers."""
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
        self._dividers = {
            source.spec.name: _CreditDivider(specs, self._backend, backend.features.reads_ahead)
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
        divided = [credit for credit in credits if credit.queue not in self._dividers]
        for name, divider in self._dividers.items():
            divided += divider.divide(by_queue.get(name))
        deliveries = await self._backend.settle_and_fetch(self._to_backend(outcomes), divided)
        for outcome in outcomes:
            self._originals.pop(outcome.delivery, None)
        delay = min([divider.record(deliveries) for divider in self._dividers.values()])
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


class _CreditDivider:
    """Divides one queue's credit among its sub-queues, and learns which of them are empty.

    Call `divide` before each fetch, and `record` after it.
    """

    def __init__(self, specs: Sequence[QueueSpec], backend: Consumer, reads_ahead: bool) -> None:
        self._names = names = [spec.name for spec in specs]
        levels = groupby(names, lambda name: split_name(name)[1].level)
        self._turns = Turns([list(own) for _, own in levels])
        self._backend = backend
        self._reads_ahead = reads_ahead
        self._turns_given: dict[str, int] = {}
        """How many turns each sub-queue has in the latest fetch."""
        self._common_credit = Credit("", 0, 0, 0)
        """What the latest fetch's credits have in common, which is all but `queue` and `count`."""
        self._skipped_for_round = frozenset[str]()
        """Tenants that the worker accepts again, but that stay skipped until the next round.
        Otherwise a low level would serve them before the higher ones are asked again."""
        self._waiting_since: dict[str, float] = {}

    def divide(self, credit: Credit | None) -> list[Credit]:
        """Return the sub-queues' credits. `credit` is None if the worker wants nothing now."""
        if credit is None:
            self._turns_given = {}
            self._turns.start_round()  # Messages may arrive while the worker is busy.
            return []
        accepted_again = self._common_credit.skip_tenants - credit.skip_tenants
        if accepted_again and self._turns.are_all_empty:
            self._turns.start_round()  # The sub-queues may still hold these tenants' messages.
        is_mid_round = bool(self._turns.empty)
        self._skipped_for_round = accepted_again if is_mid_round else frozenset()
        self._common_credit = replace(
            credit,
            bytes=max(credit.bytes // len(self._names), 1),
            skip_tenants=credit.skip_tenants | self._skipped_for_round,
        )
        if credit.depth >= _DEEP_PREFETCH and credit.per_tenant is None:
            self._turns.pass_over_idle()
        self._turns_given = self._turns.divide(credit.count)
        return self._credits()

    def record(self, deliveries: Sequence[Delivery]) -> float:
        """Learn from the backend's reply. Return the seconds until the next fetch, or infinity."""
        by_queue = Counter([each.queue for each in deliveries])
        taken = {name: by_queue[name] for name in self._names if name in by_queue}
        for name in taken:
            self._waiting_since.pop(name, None)
        ran_out = [
            name for name in self._turns_given if self._ran_out(name, by_queue[name], deliveries)
        ]
        empty = [name for name in ran_out if not self._is_worth_waiting_for(name)]
        self._turns.record(taken, empty, has_skipped=bool(self._common_credit.skip_tenants))
        if empty:
            has_more_to_ask = not self._turns.are_all_empty or self._skipped_for_round
            return 0 if has_more_to_ask else math.inf
        return _WAIT_INTERVAL if ran_out else math.inf

    def _credits(self) -> list[Credit]:
        # A credit of 0 keeps a backend reading ahead in a sub-queue that has no turn.
        counts = dict.fromkeys(self._names if self._reads_ahead else (), 0)
        # A backend watches only the queues that have credit, so an empty one keeps a credit of 1.
        # If several then deliver at once, the worker gets a few more than it asked for.
        counts |= dict.fromkeys(self._turns.empty, 1) | self._turns_given
        return [
            replace(self._common_credit, queue=name, count=counts[name])
            for name in self._names
            if name in counts
        ]

    def _ran_out(self, name: str, taken: int, deliveries: Sequence[Delivery]) -> bool:
        """Whether the sub-queue left turns unused, although no other limit cut its reply short."""
        credit, turns = self._common_credit, self._turns_given[name]
        if taken >= min(turns, credit.per_tenant or turns):
            return False
        size = sum([len(each.envelope.body) for each in deliveries if each.queue == name])
        return size < min(credit.bytes, _LARGE_REPLY)

    def _is_worth_waiting_for(self, name: str) -> bool:
        if not self._backend.has_more(name):
            self._waiting_since.pop(name, None)
            return False
        now = time.monotonic()
        return now - self._waiting_since.setdefault(name, now) < _MAX_TURN_WAIT
