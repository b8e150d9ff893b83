"""What a send returns, and what users can do with it: `Receipt` and `results`."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from postroad.core.durations import Duration, to_seconds
from postroad.core.errors import ConfigError
from postroad.core.message import running_workflow
from postroad.core.results.status import R_co, Status
from postroad.core.text import brief
from postroad.runtime.callers import ASYNC, BLOCKING, Caller, run_sync

T = TypeVar("T")


class Source(Protocol):
    """Carries out the methods of a `Receipt`, which documents them.

    A step's source is the run of its workflow. Any other receipt's source is its task's results.
    """

    async def status(self, caller: Caller, receipt: "Receipt[Any]") -> Status[Any]: ...

    async def cancel(self, caller: Caller, receipt: "Receipt[Any]") -> Status[Any]: ...

    async def signal(self, caller: Caller, receipt: "Receipt[Any]", event: object) -> None: ...

    async def results(
        self, caller: Caller, receipts: Sequence["Receipt[Any]"], timeout: float | None
    ) -> list[Any]:
        """Wait for all the receipts. Only the first is certain to be from this source."""


class _Links:
    """A receipt's private attributes.

    They are not dataclass fields, so `asdict`, JSON, pickle and equality see only `id` and `tid`.
    """

    __slots__ = ("_is_held_back", "_source")
    _source: Source
    _is_held_back: Callable[[], bool] | None
    """Whether the transaction or batch in which it was sent is still open."""


@dataclass(frozen=True, slots=True)
class Receipt(_Links, Generic[R_co]):
    """What a send returns. Its methods need a task with `keep_result`, or a workflow.

    Attributes:
        id: The id of the message, which its handler sees as `current().id`.
        tid: The transaction id, which all messages of one flow share. `postroad trace` takes it.
    """

    id: str
    tid: str

    def status(self) -> Status[R_co]:
        """How far the message has come, with its progress, and its result or error."""
        return run_sync(source_of(self).status(BLOCKING, self))

    async def astatus(self) -> Status[R_co]:
        """Like `status`, but does not block the event loop."""
        return await source_of(self).status(ASYNC, self)

    def result(self, timeout: Duration | None = None) -> R_co:
        """Wait until the message has ended, and return its handler's value.

        Args:
            timeout: How long to wait at most. The message goes on after that.

        Raises:
            TaskFailed: It ended in any state but "done", or is unknown.
            TimeoutError: It has not ended in time.
        """
        return results([self], timeout)[0]

    async def aresult(self, timeout: Duration | None = None) -> R_co:
        """Like `result`, with the same argument, but does not block the event loop."""
        return (await aresults([self], timeout))[0]

    def cancel(self) -> Status[R_co]:
        """Drop a waiting message, or ask a running one to stop. Returns the status after that."""
        return run_sync(source_of(self).cancel(BLOCKING, self))

    async def acancel(self) -> Status[R_co]:
        """Like `cancel`, but does not block the event loop."""
        return await source_of(self).cancel(ASYNC, self)

    def signal(self, event: object) -> None:
        """Give a workflow an event, which it takes with `wait_for`. One that has ended ignores it.

        Args:
            event: An instance of an `@event` class. It is not published.
        """
        run_sync(source_of(self).signal(BLOCKING, self, event))

    async def asignal(self, event: object) -> None:
        """Like `signal`, with the same argument, but does not block the event loop."""
        await source_of(self).signal(ASYNC, self, event)


# A pickle stores the class's module. Every release has the class under this public name.
Receipt.__module__ = "postroad"


def results(receipts: Iterable[Receipt[T]], timeout: Duration | None = None) -> list[T]:
    """Wait until all these messages have ended, and return their values in order.

    Args:
        receipts: The receipts of tasks with `keep_result`, of workflows, or of a workflow's steps.
        timeout: How long to wait at most, for all of them together.

    Raises:
        TaskFailed: For the first that ended in any state but "done", or is unknown.
        TimeoutError: Not all have ended in time.
    """
    return run_sync(_results(BLOCKING, list(receipts), timeout))


async def aresults(receipts: Iterable[Receipt[T]], timeout: Duration | None = None) -> list[T]:
    """Like `results`, with the same arguments, but does not block the event loop."""
    return await _results(ASYNC, list(receipts), timeout)


async def _results(caller: Caller, receipts: list[Receipt[T]], timeout: Duration | None) -> list[T]:
    seconds = None if timeout is None else to_seconds("timeout", timeout)
    return await source_of(receipts[0]).results(caller, receipts, seconds) if receipts else []


def link(
    receipt: Receipt[Any], source: Source, is_held_back: Callable[[], bool] | None = None
) -> Receipt[Any]:
    object.__setattr__(receipt, "_source", source)
    object.__setattr__(receipt, "_is_held_back", is_held_back)
    return receipt


def refuse_foreign_receipt(receipt: Receipt[Any]) -> None:
    """Raise if a workflow is running. The caller has found that the receipt is not its step."""
    if run := running_workflow.get():
        raise ConfigError(
            f"The workflow {run.queue} cannot use the receipt of {receipt.id}, which is not one of"
            " its steps: it was sent outside the workflow or from another thread, or it is a copy."
            " Enqueue it from the function itself, or have it signal the workflow."
        ) from None


def source_of(receipt: Receipt[Any]) -> Source:
    if not isinstance(receipt, Receipt):
        raise ConfigError(f"{brief(receipt)} is not a receipt. Give what enqueue() returned.")
    try:
        return receipt._source
    except AttributeError:
        refuse_foreign_receipt(receipt)
        raise ConfigError(
            f"The receipt of {receipt.id} leads to no result. Its task needs keep_result=. If the"
            " receipt was stored or copied, get a working one from task.receipt(id)."
        ) from None
