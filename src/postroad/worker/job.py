"""A job is a message while a worker holds it."""

import math
from collections.abc import Callable, Sequence
from copy import copy
from enum import Enum
from functools import partial
from typing import Any, Literal

from msgspec import Struct

from postroad.core.envelope import Delivery
from postroad.core.message import Message
from postroad.core.outcomes import Ack, Dead, Outcome, Release
from postroad.core.results.record import Result, Send, State, StoredValue
from postroad.core.results.workflows import Run

LARGE_BODY = 2**16
"""Above this many bytes, it is worth some work to free a finished job's memory early."""


class Interruption(Enum):
    """Why a call should give up. Each value completes a sentence in the log."""

    TIMEOUT = "it ran past its timeout"
    LOST = "its lease is lost"
    STOP = "the worker is stopping"
    CANCEL = "it was cancelled"


class Tracking(Struct, gc=False):
    """The state of a job whose message has a record in the store."""

    send: Send
    owner: str
    """Identifies this job in the record's claim."""
    record: Result | None = None
    """The record as this job last wrote it. None until the job has claimed it."""
    claimed_at: float = math.inf
    steps: list[Result | None] | None = None
    """The records of a workflow's steps, if the gate has read them."""
    is_duplicate: bool = False
    value: StoredValue | None = None
    """The handler's return value."""
    run: Run | None = None
    """What the call did, if the handler is a workflow."""
    is_settled: bool = False
    """Whether the record has decided the job's outcome."""
    state: State | None = None
    """The record's state when it decided the outcome. None if it described another send."""

    def settle_as(self, record: Result | None) -> None:
        self.is_settled = True
        self.state = record.state if record and record.send == self.send.token else None


class Job:
    """The state of one delivery in a worker, from its arrival until it is settled.

    It is shared by the I/O thread, which watches its lease and timeout, and the thread that runs
    the handler. All times are by `time.monotonic()`. One that is not known yet is infinite.
    """

    __slots__ = (
        "_on_finish",
        "argument",
        "batch_size",
        "cancel",
        "dead_letter",
        "delivery",
        "dropped_as",
        "duration",
        "ended_at",
        "error",
        "error_summary",
        "expires_at",
        "in_child",
        "interrupted_at",
        "interruption",
        "is_finalized",
        "is_healthy",
        "is_reported",
        "is_stuck",
        "kill",
        "lease_ends",
        "lock_ends",
        "message",
        "outcome",
        "received_at",
        "shares_call",
        "slot_ends",
        "started_at",
        "tracking",
        "uses_loop",
    )

    members: Sequence["Job"] = ()
    """The jobs that this one stands for, if it is a `BatchJob`."""

    def __init__(
        self,
        delivery: Delivery,
        received_at: float,
        lease_ends: float,
        on_finish: Callable[["Job"], None],
    ) -> None:
        self.delivery = delivery
        self.message = Message(delivery)
        self._on_finish = on_finish
        self.received_at = received_at
        self.lease_ends = lease_ends
        # When the lock that `once` took in the store runs out.
        self.lock_ends = math.inf
        # When its slot under `tenant_concurrency` runs out.
        self.slot_ends = math.inf
        self.expires_at = math.inf

        self.tracking: Tracking | None = None
        # What the handler is called with: the payload, or a list of them.
        self.argument: Any = None
        # The size of the `BatchJob` that this job is a member of, or 0.
        self.batch_size = 0
        # Set for all members but the first, so that metrics count the batch's call only once.
        self.shares_call = False
        self.in_child = False
        # Whether the call depends on the handlers' event loop, which another call may block.
        self.uses_loop = False
        self.started_at = self.ended_at = math.inf
        self.duration: float | None = None

        self.interruption: Interruption | None = None
        self.interrupted_at = math.inf
        # `cancel` asks the running call to end. `kill` ends it by force, where that is possible.
        self.cancel: Callable[[], object] | None = None
        self.kill: Callable[[], object] | None = None
        # Whether the call has ignored its interruption for the whole grace period.
        self.is_stuck = False

        # If this is set before the job starts, the attempt fails without calling the handler.
        self.error: BaseException | None = None
        self.error_summary: str | None = None
        # Whether a circuit breaker counts the attempt as a success. With None it does not count.
        self.is_healthy: bool | None = None
        # The outcome that is already decided while `recover` runs.
        self.dead_letter: Dead | None = None
        self.outcome: Outcome | None = None
        self.dropped_as: Literal["expired", "replaced"] | None = None
        self.is_finalized = False
        # Whether Sentry has been told of its dead letter.
        self.is_reported = False

    @property
    def is_duplicate(self) -> bool:
        """Whether `once` found its work already done."""
        if self.tracking is not None and self.tracking.is_duplicate:
            return True
        return self.message._once is not None and self.message._once.is_duplicate

    @property
    def is_work_done(self) -> bool:
        """Whether the job is acked because it was handled, and not just cancelled or skipped."""
        return (
            isinstance(self.outcome, Ack)
            and not self.dropped_as
            and (not self.tracking or self.tracking.state == "done")
        )

    @property
    def can_be_released(self) -> bool:
        """False for `ack="before"`, where the message has already left its queue."""
        return self.delivery.receipt is not None

    def is_running(self, now: float) -> bool:
        return self.started_at <= now and self.outcome is None

    def has_lapsed(self, now: float) -> bool:
        """Whether another worker may have taken over its lease, its lock or its tenant's slot."""
        return now > self.lease_ends or now > self.lock_ends or now > self.slot_ends

    def finish(self, outcome: Outcome) -> None:
        """Give the job its outcome, unless it has one already. Call from any thread."""
        if self.outcome is None:
            self.outcome = outcome
            self._on_finish(self)

    def drop(self, why: Literal["expired", "replaced"]) -> None:
        """Ack the message without running it."""
        if self.outcome is None:
            self.dropped_as = why
            self.finish(Ack(self.delivery))

    def release(self) -> None:
        """Give the message back to the broker, without using up an attempt."""
        self.finish(Release(self.delivery))

    def interrupt(self, why: Interruption, now: float) -> None:
        """Ask the call to end early, and set `message.cancelled`.

        Only the first reason counts, except that a call which ignores a cancellation can still be
        interrupted for another reason.
        """
        if self.interruption in (None, Interruption.CANCEL) and self.interruption is not why:
            self.interruption, self.interrupted_at = why, now
            self.message._cancelled = True
            if cancel := self.cancel:
                cancel()

    def free_payload(self) -> None:
        """Let go of the decoded payload and any blob, which settling does not need."""
        self.message = message = copy(self.message)  # The handler may have kept the original.
        message._body = self.delivery.envelope.body
        self.argument = message._payload = None

    def restart_clock(self, now: float) -> None:
        """Give `recover` a timeout of its own."""
        self.started_at, self.interrupted_at = now, math.inf
        self.message._cancelled = self.is_stuck = False
        self.interruption = None


class BatchJob(Job):
    """One call for several events. It passes the gates and runs in their place.

    Its message is the first event's. The worker holds and settles only the members.
    """

    members: list[Job]

    def __init__(
        self, members: list[Job], on_finish: Callable[[Job], None], is_part: bool = False
    ) -> None:
        super().__init__(members[0].delivery, members[0].received_at, math.inf, on_finish)
        self.members = members
        self.is_part = is_part
        """Whether these events were in a larger batch, which failed."""
        self.undecodable: set[int] = set()
        """The positions of the events that kept the handler from being called."""
        self.expires_at = min(job.expires_at for job in members)
        for job in members:
            job.batch_size, job.cancel = len(members), partial(self._interrupt_with, job)

    @property
    def lease_ends(self) -> float:
        return min(job.lease_ends for job in self.members)

    @lease_ends.setter
    def lease_ends(self, _: float) -> None:
        """Do nothing, because only the members have leases."""

    def finish_members(self, outcome_of: Callable[[Job], Outcome]) -> None:
        for job in self.members:
            job.started_at, job.ended_at = self.started_at, self.ended_at
            job.duration, job.shares_call = self.duration, job is not self.members[0]
            job.cancel = None
            job.finish(outcome_of(job))

    def disband(self) -> None:
        """Make the members jobs of their own again, as if they had not been in this batch."""
        for job in self.members:
            job.batch_size, job.cancel = 0, None

    def _interrupt_with(self, member: Job) -> None:
        if member.interruption is not None:
            self.interrupt(member.interruption, member.interrupted_at)
