"""A received message while it is ours, and what SQS's counters say of its past."""

import time
from dataclasses import dataclass

from postroad.backends.sqs import codec, layout
from postroad.backends.sqs.aws import Record
from postroad.backends.sqs.codec import Anchor
from postroad.core.envelope import Delivery


@dataclass(eq=False, slots=True)
class Hold:
    delivery: Delivery
    message_id: str
    handle: str
    anchor: Anchor | None
    """If it is a ticket, the original for which it stands."""
    wait: float
    """Seconds for which it must still not run."""
    until: float
    """When it can be kept no longer, by the wall clock."""
    expires: float
    """When SQS shows it to others unless it is renewed, by the monotonic clock."""
    is_sure: bool
    """Whether `expires` was counted from before a request, and so cannot be too late."""
    copied: bool = False
    """Whether the copy that succeeds it is stored."""

    @property
    def is_ours(self) -> bool:
        return time.monotonic() < self.expires


def to_hold(message: Record, queue: str, *, is_ticket: bool, expires: float, is_sure: bool) -> Hold:
    """Whatever ends in order deletes the message, so each earlier receive of it was a crash."""
    envelope, progress = codec.from_message(message)
    now = time.time()
    unsettled = int(message["Attributes"]["ApproximateReceiveCount"]) - 1
    wait = 0 if progress.due is None else progress.due - now
    if is_ticket and progress.wait:
        due = codec.moment(message, "SentTimestamp") + progress.wait
        early = due - codec.moment(message, "ApproximateFirstReceiveTimestamp")
        if not unsettled:
            wait = early
        elif early > 0:  # Its first receiver only hid it until it was due, or died before it could.
            unsettled, wait = unsettled - 1, due - now
    anchor = progress.anchor if is_ticket else None
    delivery = Delivery(
        queue,
        envelope,
        attempt=progress.attempt,
        crashes=progress.crashes + unsettled,
        redelivered=progress.redelivered or unsettled > 0,
        receipt=message["MessageId"],
    )
    until = anchor.until if anchor else now + layout.MAX_HOLD
    handle = message["ReceiptHandle"]
    return Hold(delivery, message["MessageId"], handle, anchor, wait, until, expires, is_sure)
