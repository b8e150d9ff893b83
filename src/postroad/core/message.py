"""What handlers and senders see of a message, and the flow that it belongs to."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import UTC, datetime
from decimal import Decimal
from numbers import Integral, Real
from typing import Any

from postroad.core import app_headers
from postroad.core.envelope import Delivery, check_label, new_id
from postroad.core.errors import ConfigError
from postroad.core.results.record import ProgressFields
from postroad.core.text import brief, storable

_MAX_NOTE_LENGTH = 1_000


@dataclass(slots=True)
class Once:
    """One job's deduplication state. The store records its work as done under `name`."""

    name: str
    keep: float
    """For how many seconds the store keeps that record."""
    value: str | None = None
    """The value of the `once` field, if the handler has one."""
    token: str = field(default_factory=new_id)
    """Lets a handler with several transactions recognise the record that its first one wrote."""
    is_duplicate: bool = False


class Message:
    """The message that is being handled, as `current()`, middleware and `recover` see it."""

    __slots__ = (
        "_body",
        "_cancelled",
        "_delivery",
        "_once",
        "_payload",
        "_progress",
        "_saw_cancellation",
    )

    def __init__(self, delivery: Delivery) -> None:
        self._delivery = delivery
        self._body = delivery.envelope.body
        self._once: Once | None = None
        self._payload: Any = None
        self._progress: ProgressFields | None = None
        self._cancelled = False
        self._saw_cancellation = False

    @property
    def id(self) -> str:
        """The id of the message, which stays the same through retries and redeliveries."""
        return self._delivery.envelope.id

    @property
    def name(self) -> str:
        """The name of the task or event."""
        return self._delivery.envelope.name

    @property
    def queue(self) -> str:
        """The name of the queue that delivered it, such as "billing.card.charge"."""
        return self._delivery.queue

    @property
    def key(self) -> str | None:
        """The key by which it is ordered, as text, or None if it has none."""
        return self._delivery.envelope.key

    @property
    def tid(self) -> str:
        """The transaction id, which a message shares with all the messages that it causes."""
        return self._delivery.envelope.tid

    @property
    def parent_id(self) -> str | None:
        """The id of the message whose handler sent this one, or None if no handler sent it."""
        return self._delivery.envelope.parent_id

    @property
    def headers(self) -> dict[str, str]:
        """What the sender's `@app.headers` functions returned. Changing this dict has no effect."""
        return app_headers.from_wire(self._delivery.envelope.headers)

    @property
    def attempt(self) -> int:
        """The number of this attempt: 1 the first time, and one more after each failure."""
        return self._delivery.attempt

    @property
    def redelivered(self) -> bool:
        """Whether a worker held this attempt before, and so may have done part of it."""
        return self._delivery.redelivered

    @property
    def published_at(self) -> datetime:
        """When it was sent, in UTC, by the sender's clock."""
        return datetime.fromtimestamp(self._delivery.envelope.published_at, UTC)

    @property
    def payload(self) -> Any:
        """The event, or a task's arguments by name. None if the body was invalid."""
        return self._payload

    @property
    def body(self) -> bytes:
        """The payload as it was sent, which is JSON unless the message is invalid."""
        return self._body

    @property
    def cancelled(self) -> bool:
        """Whether the handler should return early. A long sync handler can check this as it works.

        It becomes true when the call times out, when the message is cancelled, when the worker
        loses the message's lease, or when a stopping worker's grace period ends.
        """
        if self._cancelled:
            # A handler that has seen this may return with its work undone, so that return must not
            # count as a success.
            self._saw_cancellation = True
            return True
        return False

    def progress(self, done: float, total: float | None = None, note: str | None = None) -> None:
        """Say how far the call has come, for `Status.progress`. This never blocks.

        It has no effect in a task that keeps no result.

        Args:
            done: How much of the work is done, in any unit.
            total: How much there is in all, if that is known.
            note: What the call is doing now. Only about 1,000 characters are kept.
        """
        self._progress = (
            _to_number("done", done),
            None if total is None else _to_number("total", total),
            None if note is None else storable(str(note), _MAX_NOTE_LENGTH),
        )

    def __repr__(self) -> str:
        return f"<Message {self.id} queue={self.queue} tid={self.tid} attempt={self.attempt}>"


handled_message: ContextVar[Message | None] = ContextVar("postroad.message", default=None)
"""The message whose handler is running in this context, if any."""
chosen_tid: ContextVar[str | None] = ContextVar("postroad.tid", default=None)
"""The TID that an enclosing `use_tid` block has set, if any."""
running_workflow: ContextVar[Any] = ContextVar("postroad.workflow", default=None)
"""The `WorkflowRun` whose function is running in this context, if any."""


def refuse_in_workflow(what: str) -> None:
    if run := running_workflow.get():
        raise ConfigError(
            f"{what} is not allowed in the workflow {run.queue}, whose function runs again after"
            " each wait. Do it in a task, and enqueue that."
        )


def _to_number(name: str, value: Any) -> int | float:
    if not isinstance(value, Real | Decimal) or not math.isfinite(value):
        raise ConfigError(f"progress() cannot take {name}={brief(value)}. Give a finite number.")
    return int(value) if isinstance(value, Integral) else float(value)


def current() -> Message:
    """The `Message` that the calling code is handling.

    Raises:
        RuntimeError: The caller is not inside a handler, middleware or `recover`.
    """
    message = handled_message.get()
    if message is None:
        raise RuntimeError(
            "current() was called outside a handler. It works while a worker runs the handler,"
            " not when the function is called directly or from a thread of your own."
        )
    return message


@contextmanager
def use_tid(value: str | None) -> Iterator[str]:
    """Give one transaction id (TID) to all that is sent inside a `with` block, and yield it.

    Args:
        value: The TID, such as a web request's id. None makes a new one.
    """
    tid = new_id() if value is None else check_label("a TID", value)
    token = chosen_tid.set(tid)
    try:
        yield tid
    finally:
        chosen_tid.reset(token)
