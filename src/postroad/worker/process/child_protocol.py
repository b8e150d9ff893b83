"""What a worker and its child process say to each other about a call."""

from msgspec import Struct

from postroad.core.envelope import Delivery
from postroad.core.message import Once
from postroad.core.outcomes import Outcome
from postroad.core.results.record import ProgressFields
from postroad.worker.job import Interruption, Tracking


class AttemptRequest(Struct):
    """Make an attempt at a message. The child answers with an `AttemptReply`."""

    delivery: Delivery
    """Its receipt is only True or None, because the worker keeps the lease."""
    once: Once | None
    error: BaseException | None
    """If this is set, the attempt fails with it and the handler is not called."""
    tracking: Tracking | None
    members: list[Delivery] = []
    """The deliveries of all the events, if the job is a batch."""


class AttemptReply(Struct):
    """How an attempt ended, with the fields of the child's `Job` that the worker needs."""

    outcome: Outcome
    """Its `delivery` is left out, so that the body does not travel back."""
    error_summary: str | None
    is_healthy: bool | None
    is_reported: bool
    is_duplicate: bool
    limit_reached: str | None
    """Why the child should be replaced, if it should."""
    tracking: Tracking | None
    undecodable: set[int]


class ProgressNotice(Struct):
    """The call's latest progress. The child sends these before its reply."""

    progress: ProgressFields


class RecoverRequest(Struct):
    """Call `recover`. The child answers with True."""

    failed_attempt: AttemptRequest | None
    """None means the attempt that this child has just made, whose exception it still has."""


class CancelRequest(Struct):
    """Interrupt the running call, as the watchdog would in the worker."""

    why: Interruption
