"""What users see of a record: `Status`, and `TaskFailed`."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, Generic, Literal

from postroad.core.results.record import Result, State

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    R_co = TypeVar("R_co", covariant=True, default=Any)
else:
    from typing import TypeVar

    R_co = TypeVar("R_co", covariant=True)


@dataclass(frozen=True, slots=True)
class Progress:
    """What the handler last gave to `current().progress()`. For a workflow, it counts steps."""

    done: float
    total: float | None
    note: str | None


@dataclass(frozen=True, slots=True)
class Status(Generic[R_co]):
    """How far a message has come.

    Attributes:
        state: "waiting" or "running" at first. A message also waits between attempts, and so does
            a suspended workflow. In the end it is "done", "dead", "cancelled", "expired" or
            "replaced". It is "unknown" if the message was never sent, was rolled back, or is no
            longer kept.
        attempt: The number of the latest attempt, or 0 before the first.
        progress: The latest progress, with `done`, `total` and `note`. None if there was none.
        result: The return value, once the state is "done".
        error: The class and text of the latest exception, unless the message has succeeded since.
        enqueued_at: When it was sent.
        started_at: When its first attempt started.
        finished_at: When it ended.
    """

    state: State | Literal["unknown"]
    attempt: int = 0
    progress: Progress | None = None
    result: R_co | None = None
    error: str | None = None
    enqueued_at: datetime | None = None
    started_at: datetime | None = None
    finished_at: datetime | None = None


class TaskFailed(Exception):
    """Raised by `result()` when a message has ended in any state but "done", or is unknown.

    Attributes:
        status: The message's `Status`, with its state and its error.
    """

    def __init__(self, status: Status[Any], what: str = "The task") -> None:
        super().__init__(status, what)
        self.status = status

    def __str__(self) -> str:
        status, what = self.args
        if status.state == "unknown":
            return f"{what} is unknown: it was never sent, was rolled back, or is no longer kept."
        ended = {"dead": "was dead-lettered", "expired": "expired"}.get(
            status.state, f"was {status.state}"
        )
        return f"{what} {ended}" + (f": {status.error}" if status.state == "dead" else ".")


def status_of(record: Result | None, now: float, result: Any = None) -> Status[Any]:
    if record is None:
        return Status("unknown")
    progress = record.progress
    if workflow := record.workflow:
        progress = len(workflow.ended | workflow.reported), workflow.steps, None
    has_lost_its_worker = record.state == "running" and not record.is_claimed(now)
    return Status(
        "waiting" if has_lost_its_worker else record.state,
        record.attempt,
        Progress(*progress) if progress else None,
        result,
        record.error,
        *map(_to_datetime, (record.enqueued_at, record.started_at, record.finished_at)),
    )


def _to_datetime(timestamp: float | None) -> datetime | None:
    return None if timestamp is None else datetime.fromtimestamp(timestamp, UTC)
