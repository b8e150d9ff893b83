"""A message that this worker has received, and what SQS's counters say about its past."""

import math
import time
from dataclasses import dataclass

from postroad.backends.sqs import codec, layout
from postroad.backends.sqs.aws import AWSDict
from postroad.backends.sqs.codec import OriginalReceipt
from postroad.core.envelope import Delivery


@dataclass(eq=False, slots=True)
class ReceivedMessage:
    """A delivery, with the receipt handle and the deadlines that are needed to settle it."""

    delivery: Delivery
    message_id: str
    handle: str
    original: OriginalReceipt | None
    """Set if this is a retry copy, which settler.py explains."""
    due_in: float
    """The seconds until it may run. This is positive if it was received early."""
    hold_until: float
    """The Unix time after which SQS cannot keep it, or its original, hidden."""
    visible_at: float
    """The monotonic time at which other workers can receive it, unless it is renewed."""
    is_estimate: bool
    """Whether `visible_at` may be too late, because a long poll does not say when it received."""
    is_copied: bool = False
    """Whether the copy that replaces it has been stored."""

    @property
    def is_ours(self) -> bool:
        return time.monotonic() < self.visible_at

    @property
    def hold_left(self) -> int:
        """The seconds until `hold_until`."""
        return int(self.hold_until - time.time())

    def disown(self) -> None:
        """Record that the message is settled or lost, so that no more requests are made for it."""
        self.visible_at = -math.inf


def parse_received(
    message: AWSDict, queue: str, is_retry: bool, visible_at: float, is_estimate: bool
) -> ReceivedMessage:
    """Decode a message, and work out how often it crashed a worker and when it is due."""
    envelope, state = codec.from_message(message)
    now = time.time()
    # Settling always ends in a delete, so each earlier receive must have ended in a crash.
    crashes = int(message["Attributes"]["ApproximateReceiveCount"]) - 1
    due_in = 0 if state.due is None else state.due - now
    if is_retry and state.wait:
        due = codec.timestamp(message, "SentTimestamp") + state.wait
        early_by = due - codec.timestamp(message, "ApproximateFirstReceiveTimestamp")
        if not crashes:
            due_in = early_by
        elif early_by > 0:
            # The first receive came too early to run the handler, so it was not a crash.
            crashes, due_in = crashes - 1, due - now
    original = state.anchor if is_retry else None
    delivery = Delivery(
        queue,
        envelope,
        attempt=state.attempt,
        crashes=state.crashes + crashes,
        redelivered=state.redelivered or crashes > 0,
        receipt=message["MessageId"],
    )
    return ReceivedMessage(
        delivery,
        message["MessageId"],
        message["ReceiptHandle"],
        original,
        due_in,
        hold_until=original.until if original else now + layout.MAX_HOLD,
        visible_at=visible_at,
        is_estimate=is_estimate,
    )
