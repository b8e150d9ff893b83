"""A queue's claims from the commit that makes them to their outcomes. No I/O happens here."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from postroad.backends.kafka.courier import Consignment
from postroad.backends.kafka.ledger import WINDOW, Mark
from postroad.backends.kafka.partition import Claim, Partition
from postroad.backends.shared.lanes import Lanes
from postroad.core.envelope import Delivery
from postroad.core.outcomes import Ack, Dead, Outcome, Release, RetryLater
from postroad.ports.broker import ConsumerSpec, Credit

Forward = Callable[[Consignment, Callable[[], None]], None]

_BURIED = object()
"""In place of no receipt, so that a repeated outcome does not make a second dead letter."""


class Desk:
    def __init__(
        self, source: ConsumerSpec, lease: float, forward: Forward, on_change: Callable[[], None]
    ) -> None:
        self._spec = source.spec
        self._ack_first = source.ack_first
        self._lease = lease
        self._forward = forward
        self._on_change = on_change
        self.demand: Credit | None = None
        self.undemanded_since = math.inf
        self._cleared: deque[Claim] = deque()
        """Committed, and waiting for the worker's next call."""
        self._out: dict[Delivery, Claim] = {}
        self._lost: set[Delivery] = set()

    def claim(self, lanes: Lanes[Partition], delays: Lanes[Partition]) -> list[Claim]:
        """What the worker wants, and the delays that are due. The next commit must hold them."""
        now, expires = time.time(), time.monotonic() + self._lease
        taken = delays.take(WINDOW, 16 * 2**20, now)
        if self.demand is not None:
            room = self.demand.bytes - sum(len(c.arrival.envelope.body) for c in self._cleared)
            taken += lanes.take(self.demand.count - len(self._cleared), room, now)
        return [each.receipt.partition.claim(each.receipt, expires) for each in taken]

    def clear(self, claims: Iterable[Claim], delays: Lanes[Partition]) -> None:
        """Their commit has succeeded."""
        for claim in claims:
            if claim.partition.lanes is delays:
                arrival = claim.arrival
                copy = Consignment(self._spec, arrival.envelope, arrival.due, arrival.attempt)
                self._forward(copy, partial(self._conclude, claim, None))
            else:
                self._cleared.append(claim)

    def withdraw(self, claims: Iterable[Claim]) -> None:
        """The worker never saw these, so they wait again as if nothing had happened."""
        for claim in claims:
            self._conclude(claim, claim.mark)

    def hand_over(self, demand: Credit | None) -> list[Delivery]:
        now, deliveries = time.monotonic(), list[Delivery]()
        count, room = (demand.count, demand.bytes) if demand else (0, 0)
        while self._cleared:
            claim = self._cleared.popleft()
            # The worker counts its lease from now, and must come to renew ours in time.
            is_young = claim.expires - now > self._lease * 3 / 4
            if is_young and claim.is_ours and len(deliveries) < count and room > 0:
                deliveries.append(self._deliver(claim))
                room -= len(claim.arrival.envelope.body)
            else:
                self.withdraw([claim])
        self.undemanded_since = math.inf if demand else min(self.undemanded_since, now)
        # After a delivery the worker calls again, with what it wants then.
        self.demand = None if deliveries else demand
        return deliveries

    def settle(self, outcome: Outcome) -> None:
        delivery = outcome.delivery
        if delivery.receipt is None:
            if isinstance(outcome, Dead):
                delivery.receipt = _BURIED
                self._forward(self._copy(outcome), self._on_change)
        elif claim := self._out.pop(delivery, None):
            if not claim.is_ours or time.monotonic() > claim.expires:
                self._lost.discard(delivery)
                self._conclude(claim, claim.mark.crashed())
            elif isinstance(outcome, Dead) or (
                isinstance(outcome, RetryLater) and not self._spec.ordered
            ):
                self._forward(self._copy(outcome), partial(self._conclude, claim, None))
            else:
                self._conclude(claim, _after(claim.mark, outcome))

    def claims_of(self, deliveries: Sequence[Delivery]) -> list[Claim]:
        return [claim for delivery in deliveries if (claim := self._out.get(delivery))]

    def newly_lost(self) -> list[Delivery]:
        now = time.monotonic()
        lost = [
            delivery
            for delivery, claim in self._out.items()
            if (now > claim.expires or not claim.is_ours) and delivery not in self._lost
        ]
        self._lost.update(lost)
        return lost

    def _deliver(self, claim: Claim) -> Delivery:
        arrival, mark = claim.arrival, claim.mark
        attempt = arrival.attempt + mark.retries
        delivery = Delivery(
            arrival.queue, arrival.envelope, attempt, mark.crashes, mark.redelivered, None
        )
        if self._ack_first:  # Our lease in the ledger tells others not to deliver it again.
            self._conclude(claim, None)
        else:
            delivery.receipt = self._out[delivery] = claim
        return delivery

    def _copy(self, outcome: RetryLater | Dead) -> Consignment:
        delivery = outcome.delivery
        if isinstance(outcome, Dead):
            return Consignment(self._spec, delivery.envelope, failure=outcome)
        due = time.time() + outcome.delay
        return Consignment(self._spec, delivery.envelope, due, delivery.attempt + 1)

    def _conclude(self, claim: Claim, mark: Mark | None) -> None:
        claim.partition.conclude(claim, mark)
        self._on_change()


def _after(mark: Mark, outcome: Ack | RetryLater | Release) -> Mark | None:
    if isinstance(outcome, Ack):
        return None
    due = outcome.delay and time.time() + outcome.delay
    if isinstance(outcome, RetryLater):
        return Mark(retries=mark.retries + 1, due=due)
    return mark._replace(redelivered=True, due=due)
