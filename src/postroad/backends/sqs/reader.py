"""A worker's dealings with one of its queues."""

import asyncio
import math
import time
from collections.abc import Sequence

from postroad.backends.sqs.holds import Hold
from postroad.backends.sqs.keeper import Keeper
from postroad.backends.sqs.layout import Layout
from postroad.backends.sqs.poller import Poller
from postroad.backends.sqs.queues import Queues
from postroad.backends.sqs.tally import tally
from postroad.core.envelope import Delivery
from postroad.core.outcomes import Outcome, Release
from postroad.ports.broker import ConsumerListener, ConsumerSpec, Credit

_ECHO = 0.25
"""How long a poll of ours takes, at most, to catch a message that we have just given back."""


class Reader:
    def __init__(
        self, queues: Queues, names: Layout, source: ConsumerSpec, listener: ConsumerListener
    ) -> None:
        self._queues = queues
        self._names = names
        self._source = source
        self._listener = listener
        self._keeper = keeper = Keeper(queues, names, source)
        self._pollers = [
            Poller(queues, name, source, keeper.visibility, listener.wake, self._give_back)
            for name in names.live(source.spec)
        ]
        self._out: dict[Delivery, Hold] = {}
        self._typical_size = 1
        self._settled_at = time.monotonic()
        self._stopped = False

    async def take(self, demand: Credit) -> list[Delivery]:
        # SQS cannot be asked for so many bytes, so sizes are judged by the latest messages.
        most = min(demand.count, math.ceil(demand.bytes / self._typical_size))
        holds = await self._fetch(most)
        if not holds:
            return []
        self._listener.wake()  # Even if none of them is handed over, since no poll is under way.
        self._typical_size = max(1, *(len(hold.delivery.envelope.body) for hold in holds))
        await self._keeper.postpone([hold for hold in holds if hold.wait > 0])
        holds = await self._secure([hold for hold in holds if hold.wait <= 0])
        self._out |= {hold.delivery: hold for hold in holds}
        return [hold.delivery for hold in holds]

    async def settle(self, outcomes: Sequence[Outcome]) -> None:
        endings = {
            self._out[each.delivery]: each for each in outcomes if each.delivery in self._out
        }
        await self._keeper.settle(endings)
        for hold in endings:
            del self._out[hold.delivery]
        self._settled_at = time.monotonic()
        if self._stopped and any(isinstance(each, Release) and not each.delay for each in outcomes):
            if polls := [poller.polling for poller in self._pollers if poller.polling]:
                await asyncio.wait(polls, timeout=_ECHO)
            await self.come_to_rest()

    async def extend(self, deliveries: Sequence[Delivery]) -> None:
        holds = [self._out[each] for each in deliveries if each in self._out and each.receipt]
        try:
            await self._keeper.renew(holds)
        finally:
            if lost := [hold.delivery for hold in holds if not hold.is_ours]:
                self._listener.lost(lost)

    async def is_drained(self, horizon: float) -> bool:
        if any(poller.minding and not poller.minding.done() for poller in self._pollers):
            return False
        found = await tally(self._queues, self._names, self._source.spec)
        if found.unacked or (found.ready and not found.may_be_held_back):
            return False
        # SQS does not say when a delay ends. One that has outlasted the horizon was a far one.
        return not found.delayed or time.monotonic() - self._settled_at > horizon

    def stop(self) -> None:
        self._stopped = True
        for poller in self._pollers:
            poller.stop()

    async def come_to_rest(self) -> None:
        """Wait until what the polls have caught is back. Later catches go back by themselves."""
        if minding := [poller.minding for poller in self._pollers if poller.minding]:
            await asyncio.wait(minding)

    async def _fetch(self, most: int) -> list[Hold]:
        holds: list[Hold] = []
        for poller in self._pollers:
            try:
                holds += await poller.fetch(most - len(holds)) if len(holds) < most else []
            except Exception:
                if not holds:  # Otherwise the next demand meets the same trouble.
                    raise
        return holds

    async def _secure(self, holds: list[Hold]) -> list[Hold]:
        """Those that are certain to be ours for as long as the worker will believe."""
        if self._source.ack_first:
            # A delete with a lapsed receipt seems to work, and the message would run twice.
            await self._keeper.renew([hold for hold in holds if not hold.is_sure])
            return await self._keeper.take_out([hold for hold in holds if hold.is_ours])
        needed = time.monotonic() + self._source.lease
        await self._keeper.renew(
            [h for h in holds if h.anchor or not h.is_sure or h.expires < needed]
        )
        return [hold for hold in holds if hold.is_ours]

    async def _give_back(self, holds: list[Hold]) -> None:
        await self._keeper.settle(dict.fromkeys(holds))
