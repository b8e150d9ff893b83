"""What the store keeps about one message. It is stored as JSON, so never remove or rename a field.

The results code uses these terms:

- A *record* is the `Result` that is stored for one message id in one queue.
- A *send* is one `enqueue()` of that id. Users may reuse an id, so each send has its own *token*.
  A record describes one send at a time, and lists only the tokens of the others.
- A *claim* is a job's lease on a record. Its *owner* is a random id that the job has chosen.
- A *run* is one call of a workflow's function. A *step* is a message that the function sends, and
  the step's *position* counts from 0. To *wake* a workflow is to send the message for its next run.
- A *follow-up* is the work that a change to a record still requires, such as telling a workflow
  that its step has ended. The process that made the change does this work at once. If that process
  dies, the record becomes due and a worker does the work instead.
"""

import hashlib
import re
from collections.abc import Iterable, Iterator
from typing import Literal

from msgspec import Struct

SEND_HEADER = "resultsend"
"""Marks a message that has a record. Its value is `Send.token`."""
RUN_HEADER = "workflowrun"
"""Marks a message that wakes a workflow. Its value is the number of the run to make."""

_STEP_ID = re.compile("step-[0-9a-f]{32}-[0-9]+")
_EXPIRY_MARGIN = 3_600.0
"""How many seconds after a message's expiry the broker is assumed to have dropped it."""

State = Literal["waiting", "running", "done", "dead", "cancelled", "expired", "replaced"]
ProgressFields = tuple[int | float, int | float | None, str | None]
"""Done, total and note."""


class Send(Struct, frozen=True, gc=False):
    """One send of a message that has a record."""

    name: str
    """The name of its record, which `record_name` gives."""
    queue: str
    id: str
    token: str
    """Tells this send from others under the same id. Copies of one message share it."""
    enqueued_at: float
    keep: float
    """For how many seconds the record is kept after its end."""
    expiry: float | None = None
    """After how many seconds the broker drops a waiting message."""
    delay: float = 0
    once: str | None = None
    """The name that this message shares with its duplicates, if its task has `once`."""
    once_for: float = 0
    """For how many seconds after a success `once` skips duplicates."""
    is_workflow: bool = False
    run: int = 0
    """The number in `RUN_HEADER`, or 0 if the message does not wake a workflow."""


class StoredValue(Struct, frozen=True, omit_defaults=True, gc=False):
    """Encoded arguments, or an encoded return value or signal."""

    body: str
    """JSON, or the reference to a blob that the record owns."""
    headers: dict[str, str] | None = None


class Claim(Struct, frozen=True, gc=False):
    """One job's right to change a running record. It lapses unless the job renews it."""

    owner: str
    since: float
    until: float
    crashes: int
    """The broker's count of crashes for the message, when the job received it."""
    may_be_purged: bool = False
    """Whether the queue was purged since the last renewal. If the owner had died by then, the purge
    has deleted its message."""


class StepSet(Struct, frozen=True, array_like=True, gc=False):
    """The positions of some of a workflow's steps, at one bit for each."""

    bits: bytes = b""

    @classmethod
    def of(cls, positions: Iterable[int]) -> "StepSet":
        bits = bytearray()
        for position in positions:
            bits += bytes(max(0, position // 8 + 1 - len(bits)))
            bits[position // 8] |= 1 << position % 8
        return cls(bytes(bits))

    def __or__(self, other: "StepSet") -> "StepSet":
        return self._from(int(self) | int(other))

    def __sub__(self, other: "StepSet") -> "StepSet":
        return self._from(int(self) & ~int(other))

    def __contains__(self, position: int) -> bool:
        return position // 8 < len(self.bits) and bool(self.bits[position // 8] >> position % 8 & 1)

    def __iter__(self) -> Iterator[int]:
        return filter(self.__contains__, range(len(self.bits) * 8))

    def __len__(self) -> int:
        return int(self).bit_count()

    def __int__(self) -> int:
        return int.from_bytes(self.bits, "little")

    @classmethod
    def _from(cls, number: int) -> "StepSet":
        return cls(number.to_bytes((number.bit_length() + 7) // 8, "little"))


NO_STEPS = StepSet()


class Step(Struct, frozen=True, gc=False):
    """Links the record of a step to its workflow."""

    workflow: str
    """The name of the workflow's record."""
    workflow_send: str
    """The token of the send that started the workflow."""
    position: int
    destination: str
    """The task's queue, or the event's name."""
    arguments: StoredValue


class Signal(Struct, frozen=True, gc=False):
    """An event that `receipt.signal()` has given to a workflow."""

    id: str
    name: str
    value: StoredValue
    sent_at: float = 0


class Wait(Struct, frozen=True, omit_defaults=True, gc=False):
    """What a workflow waits for: steps, a signal or, in `sleep()`, only the deadline."""

    index: int
    """How many waits came before this one."""
    steps: StepSet = NO_STEPS
    signal: str | None = None
    deadline: float | None = None


class Start(Struct, frozen=True, gc=False):
    """The message that started a workflow. Each message that wakes it is a copy of this."""

    name: str
    tid: str
    parent_id: str | None
    arguments: StoredValue


class Workflow(Struct, frozen=True, omit_defaults=True, kw_only=True, gc=False):
    """The state of a workflow that is open, or that is a dead letter."""

    start: Start | None = None
    run: int = 0
    """How often it has been woken. Only a message with this number may run the function."""
    must_wake: bool = False
    """Whether the broker has yet to confirm the message that asks for this run."""
    is_suspended: bool = False
    wait: Wait | None = None
    is_returning: bool = False
    """Whether the function has returned, which makes it too late to cancel."""

    steps: int = 0
    """How many steps the function has sent."""
    sent: int = 0
    """The broker has confirmed the steps before this position."""
    ended: StepSet = NO_STEPS
    """The steps that the latest run knew to have ended."""
    reported: StepSet = NO_STEPS
    """The steps that have reported their end since the latest run began."""

    # What the function has seen, so that later runs see the same.
    waits: str = ""
    """How each wait ended, as one `replay.WaitEnd` letter for each."""
    failures: "dict[int, Result]" = {}
    """The record of each step for which a wait has raised `TaskFailed`, by position."""
    taken: tuple[Signal, ...] = ()
    """The signals that `wait_for()` has returned, in order."""
    cancelled_at: int | None = None
    """How many steps it had sent when it learned that it was cancelled."""

    signals: tuple[Signal, ...] = ()
    """The signals that `wait_for()` has not returned yet."""
    steps_to_cancel: int = 0
    """The steps before this position have yet to be cancelled."""
    uncaught: StepSet = NO_STEPS
    """If the function let a wait's `TaskFailed` escape, these are that wait's failed steps."""
    went_on: bool = False
    """Whether the function sent steps or waited again between that wait and its own end."""
    redrives: int = 0
    """How many redrives of the workflow have run its failed steps again."""
    steps_to_rerun: StepSet = NO_STEPS
    """The failed steps that the latest redrive has yet to send again."""

    @property
    def has_begun(self) -> bool:
        return bool(self.steps or self.waits or self.wait)

    @property
    def unsent(self) -> StepSet:
        """The steps whose messages the broker has not confirmed."""
        return StepSet.of(range(self.sent, self.steps)) | self.steps_to_rerun


class ClosedWorkflow(Struct, frozen=True, gc=False):
    """A workflow that is over, and whose steps have yet to be told so."""

    send: str
    steps: int
    unsent: StepSet
    steps_to_cancel: int


class Result(Struct, frozen=True, omit_defaults=True, kw_only=True, gc=False):
    """The record of one message id. All times but `enqueued_at` are by the store's clock."""

    version: int = 0
    queue: str
    id: str
    send: str
    """The token of the send that the other fields describe."""
    keep: float
    enqueued_at: float
    is_workflow: bool = False
    """Unlike `workflow`, this is also set before the first run and after the end."""

    state: State = "waiting"
    attempt: int = 0
    progress: ProgressFields | None = None
    value: StoredValue | None = None
    """A done record lacks this only if a crash lost the return value."""
    attachments: dict[str, StoredValue] = {}
    """What an integration keeps for as long as the result, by name."""
    error: str | None = None
    started_at: float | None = None
    finished_at: float | None = None
    claim: Claim | None = None
    is_cancel_requested: bool = False

    queued_at: float | None = None
    """When the message became due in the broker. None if the record depends on no message there."""
    expiry: float | None = None
    other_sends: tuple[str, ...] = ()
    """Other sends under this id that have not ended."""
    cancelled_sends: tuple[str, ...] = ()
    """Cancelled sends that are still in the broker. The record must outlive their messages."""
    ended_sends: tuple[str, ...] = ()
    """Earlier sends under this id that have ended. A late copy of one must not run."""
    skipped_at: float = 0
    """When a worker last skipped a message of `other_sends` or `cancelled_sends`. The ack of that
    message may be lost, so the record is kept for `keep` seconds after this time too."""

    once: str | None = None
    followers: tuple[tuple[str, str], ...] = ()
    """The name and token of each record that is to end as this one does. See `duplicates`."""
    must_follow: bool = False
    """Whether this `once` record has yet to be added to the followers of the first message."""
    duplicate_of: str | None = None
    """If this is a waiting duplicate, the name of the first message's record."""
    signals_to_pass: tuple[Signal, ...] = ()
    """Signals that this duplicate has received and has yet to pass on to `duplicate_of`."""
    superseded: "tuple[Result, ...]" = ()
    """Earlier sends under this id, whose followers have yet to be told how they ended."""
    step: Step | None = None
    rerun: int = 0
    """The number of the latest redrive of its workflow that has reached this step."""
    must_report: bool = False
    """Whether the step's workflow has yet to be told of its end."""
    workflow: Workflow | None = None
    closed: tuple[ClosedWorkflow, ...] = ()
    follow_up_at: float | None = None
    """When another process should take over the follow-up."""

    @property
    def has_ended(self) -> bool:
        return self.finished_at is not None

    @property
    def has_begun(self) -> bool:
        """Whether it is a workflow that has sent a step or has waited."""
        return self.workflow is not None and self.workflow.has_begun

    @property
    def needs_follow_up(self) -> bool:
        workflow = self.workflow
        return bool(
            self.must_report
            or self.must_follow
            or self.closed
            or self.superseded
            or self.signals_to_pass
            or (self.followers and self.has_ended)
            or (workflow and (workflow.must_wake or workflow.steps_to_cancel))
        )

    @property
    def dropped_at(self) -> float | None:
        """The time by which the broker has certainly dropped the message."""
        if self.expiry is None or self.queued_at is None:
            return None
        return self.queued_at + self.expiry + _EXPIRY_MARGIN

    def due_at(self) -> float | None:
        """When a worker must next look at this record, even if no message arrives."""
        workflow = self.workflow
        claim_ends_at = self.claim.until if self.claim and self.claim.may_be_purged else None
        if not (self.follow_up_at or self.expiry or workflow or claim_ends_at):
            return None
        wait = workflow.wait if workflow and workflow.is_suspended else None
        deadline = wait.deadline if wait else None
        times = self.follow_up_at, self.dropped_at, deadline, claim_ends_at
        return min(filter(None, times), default=None)

    def expires_at(self) -> float | None:
        """When the store may delete this record. None while anything still depends on it."""
        if self.finished_at is None or self.cancelled_sends or self.step or self.workflow:
            return None
        return None if self.follow_up_at else max(self.finished_at, self.skipped_at) + self.keep

    def is_claimed(self, now: float) -> bool:
        return self.claim is not None and now < self.claim.until

    def is_owned_by(self, owner: str) -> bool:
        return self.claim is not None and self.claim.owner == owner


def record_name(queue: str, message_id: str) -> str:
    # A step's name has no queue in it, because a worker reads the records of a workflow's steps
    # before the function has said which queues they are for.
    return message_id if is_step_id(message_id) else f"{queue} {message_id}"


def is_step_id(message_id: str) -> bool:
    return message_id.startswith("step-") and _STEP_ID.fullmatch(message_id) is not None


def once_record_name(once: str) -> str:
    """The record through which duplicates get the outcome of the message that did the work."""
    return f"once {once}"


def is_once_record(name: str) -> bool:
    return name.startswith("once ")  # A queue's name has a dot, so no queue is called "once".


def step_prefix(workflow_name: str, send: str) -> str:
    """A step's id, which is also its record's name, is this followed by its position."""
    return f"step-{hashlib.sha256(f'{workflow_name} {send}'.encode()).hexdigest()[:32]}-"


def step_names(workflow_name: str, send: str, count: int) -> list[str]:
    prefix = step_prefix(workflow_name, send)
    return [f"{prefix}{position}" for position in range(count)]
