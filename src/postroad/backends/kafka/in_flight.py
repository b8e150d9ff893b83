"""Tracking a queue's claimed records until their outcomes are known. No I/O happens here."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from postroad.backends.kafka.checkpoint import MAX_PENDING, RecordStatus
from postroad.backends.kafka.partition import PartitionState, RecordClaim
from postroad.backends.kafka.router import RoutedEnvelope
from postroad.backends.shared.lanes import Lanes
from postroad.core.envelope import Delivery
from postroad.core.outcomes import Ack, Dead, Outcome, Release, RetryLater
from postroad.ports.broker import ConsumerSpec, Credit

Republish = Callable[[RoutedEnvelope, Callable[[], None]], None]
"""Stores a copy of a message in the background, and calls back once it is durable."""

_DEAD_LETTERED = object()
"""The receipt of a message that was acked on delivery, once it has been dead-lettered.

It keeps a repeated outcome from making a second dead letter.
"""


class InFlight:
    """The records of one queue that this worker has claimed and not yet finished.

    A record passes through `claim`, `confirm` (once its claim is committed), `deliver` and
    `settle`.
    """

    def __init__(
        self,
        consumer_spec: ConsumerSpec,
        lease: float,
        republish: Republish,
        on_change: Callable[[], None],
    ) -> None:
        self._spec = consumer_spec.spec
        self._ack_first = consumer_spec.ack_first
        self._lease = lease
        self._republish = republish
        self._on_change = on_change
        self.credit: Credit | None = None
        """How much the worker is waiting for, or None if it is not waiting."""
        self.no_credit_since = math.inf
        """When the worker stopped asking for messages. It is infinite while the worker asks."""
        self._confirmed: deque[RecordClaim] = deque()
        """Claims that are committed, and wait for the worker's next call."""
        self._delivered: dict[Delivery, RecordClaim] = {}
        """Claims whose messages the worker has, and has not settled yet."""
        self._lost: set[Delivery] = set()
        """Deliveries that the worker has already been told are lost."""

    def claim(
        self, lanes: Lanes[PartitionState], delays: Lanes[PartitionState]
    ) -> list[RecordClaim]:
        """Claim what the worker has credit for, and the delayed records that must move on.

        The claims count only once the next commit has stored them.
        """
        now, expires = time.time(), time.monotonic() + self._lease
        taken = delays.take(MAX_PENDING, 16 * 2**20, now)
        if self.credit is not None:
            room = self.credit.bytes - sum(len(c.record.envelope.body) for c in self._confirmed)
            taken += lanes.take(self.credit.count - len(self._confirmed), room, now)
        return [each.receipt.partition.claim(each.receipt, expires) for each in taken]

    def confirm(self, claims: Iterable[RecordClaim], delays: Lanes[PartitionState]) -> None:
        """Act on committed claims: republish delayed records, and queue the rest for delivery."""
        for claim in claims:
            if claim.partition.lanes is delays:
                record = claim.record
                copy = RoutedEnvelope(self._spec, record.envelope, record.due, record.attempt)
                self._republish(copy, partial(self._end_claim, claim, None))
            else:
                self._confirmed.append(claim)

    def withdraw(self, claims: Iterable[RecordClaim]) -> None:
        """Undo claims that the worker never saw, so that their records wait again unchanged."""
        for claim in claims:
            self._end_claim(claim, claim.status)

    def deliver(self, credit: Credit | None) -> list[Delivery]:
        """Return the confirmed claims that fit the worker's credit, and withdraw the others."""
        now, deliveries = time.monotonic(), list[Delivery]()
        count, room = (credit.count, credit.bytes) if credit else (0, 0)
        while self._confirmed:
            claim = self._confirmed.popleft()
            # The worker counts the lease from delivery. If much of it has already passed, the
            # worker would renew it too late.
            is_recent = claim.expires - now > self._lease * 3 / 4
            if is_recent and claim.is_ours and len(deliveries) < count and room > 0:
                deliveries.append(self._to_delivery(claim))
                room -= len(claim.record.envelope.body)
            else:
                self.withdraw([claim])
        self.no_credit_since = math.inf if credit else min(self.no_credit_since, now)
        # After a delivery the worker calls again with new credit, so the old is dropped.
        self.credit = None if deliveries else credit
        return deliveries

    def settle(self, outcome: Outcome) -> None:
        """Apply an outcome. A record that is republished ends only once its copy is stored."""
        delivery = outcome.delivery
        if delivery.receipt is None:
            if isinstance(outcome, Dead):
                delivery.receipt = _DEAD_LETTERED
                self._republish(self._copy(outcome), self._on_change)
        elif claim := self._delivered.pop(delivery, None):
            if not claim.is_ours or time.monotonic() > claim.expires:
                self._lost.discard(delivery)
                self._end_claim(claim, claim.status.crashed())
            elif isinstance(outcome, Ack):
                self._end_claim(claim, None)
            elif isinstance(outcome, Dead) or (
                isinstance(outcome, RetryLater) and not self._spec.ordered
            ):
                self._republish(self._copy(outcome), partial(self._end_claim, claim, None))
            else:
                self._end_claim(claim, _status_after(claim.status, outcome))

    def claims_of(self, deliveries: Sequence[Delivery]) -> list[RecordClaim]:
        return [claim for delivery in deliveries if (claim := self._delivered.get(delivery))]

    def newly_lost(self) -> list[Delivery]:
        """The deliveries whose claims have expired or been taken over since the last call."""
        now = time.monotonic()
        lost = [
            delivery
            for delivery, claim in self._delivered.items()
            if (now > claim.expires or not claim.is_ours) and delivery not in self._lost
        ]
        self._lost.update(lost)
        return lost

    def _to_delivery(self, claim: RecordClaim) -> Delivery:
        record, status = claim.record, claim.status
        attempt = record.attempt + status.retries
        delivery = Delivery(
            record.queue, record.envelope, attempt, status.crashes, status.redelivered, None
        )
        # Our lease in the checkpoint already tells other workers not to deliver it again.
        if self._ack_first:
            self._end_claim(claim, None)
        else:
            delivery.receipt = self._delivered[delivery] = claim
        return delivery

    def _copy(self, outcome: RetryLater | Dead) -> RoutedEnvelope:
        delivery = outcome.delivery
        if isinstance(outcome, Dead):
            return RoutedEnvelope(self._spec, delivery.envelope, failure=outcome)
        due = time.time() + outcome.delay
        return RoutedEnvelope(self._spec, delivery.envelope, due, outcome.next_attempt)

    def _end_claim(self, claim: RecordClaim, status: RecordStatus | None) -> None:
        claim.partition.end_claim(claim, status)
        self._on_change()


def _status_after(status: RecordStatus, outcome: RetryLater | Release) -> RecordStatus:
    """The status with which a record waits again, after an outcome that needs no copy."""
    due = outcome.delay and time.time() + outcome.delay
    if isinstance(outcome, RetryLater):
        return RecordStatus(retries=status.retries + (not outcome.is_snooze), due=due)
    return status._replace(redelivered=True, due=due)
