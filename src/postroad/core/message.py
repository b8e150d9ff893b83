"""What handlers and senders see of a message, and the flow that it belongs to."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from postroad.core.envelope import Delivery, check_label, new_id


@dataclass(frozen=True, slots=True)
class Receipt:
    """Proof of a send: the message's id and the id of its flow."""

    id: str
    tid: str


@dataclass(slots=True)
class Once:
    """The name under which a message's work is recorded as done, and for how long."""

    name: str
    keep: float
    token: str = field(default_factory=new_id)
    """Tells this attempt's own record from another's, if it has several transactions."""
    is_duplicate: bool = False


class Message:
    """The message being handled."""

    __slots__ = ("_body", "_cancelled", "_delivery", "_once", "_payload")

    def __init__(self, delivery: Delivery) -> None:
        self._delivery = delivery
        self._body = delivery.envelope.body
        self._once: Once | None = None
        self._payload: Any = None
        self._cancelled = False

    @property
    def id(self) -> str:
        return self._delivery.envelope.id

    @property
    def name(self) -> str:
        """The name of the task or event."""
        return self._delivery.envelope.name

    @property
    def queue(self) -> str:
        return self._delivery.queue

    @property
    def key(self) -> str | None:
        return self._delivery.envelope.key

    @property
    def tid(self) -> str:
        """The transaction id, shared by every message of one flow."""
        return self._delivery.envelope.tid

    @property
    def parent_id(self) -> str | None:
        """The id of the message whose handler sent this one."""
        return self._delivery.envelope.parent_id

    @property
    def attempt(self) -> int:
        """1 the first time, and one more after each failure."""
        return self._delivery.attempt

    @property
    def redelivered(self) -> bool:
        """Whether a worker held this attempt before, and so may have done part of it."""
        return self._delivery.redelivered

    @property
    def published_at(self) -> datetime:
        return datetime.fromtimestamp(self._delivery.envelope.published_at, UTC)

    @property
    def payload(self) -> Any:
        """The event, or a task's arguments by name. None if the body was invalid."""
        return self._payload

    @property
    def body(self) -> bytes:
        return self._body

    @property
    def cancelled(self) -> bool:
        """Whether the handler should give up: it timed out, or its worker lost it or must stop."""
        return self._cancelled

    def __repr__(self) -> str:
        return f"<Message {self.id} queue={self.queue} tid={self.tid} attempt={self.attempt}>"


handled_message: ContextVar[Message | None] = ContextVar("postroad.message", default=None)
chosen_tid: ContextVar[str | None] = ContextVar("postroad.tid", default=None)


def current() -> Message:
    """The message that the calling code is handling."""
    message = handled_message.get()
    if message is None:
        raise RuntimeError(
            "current() was called outside a handler. It works while a worker runs the handler,"
            " not when the function is called directly or from a thread of your own."
        )
    return message


@contextmanager
def use_tid(value: str | None) -> Iterator[str]:
    """Give this TID to all that is sent inside the block. None starts a new flow."""
    tid = new_id() if value is None else check_label("a TID", value)
    token = chosen_tid.set(tid)
    try:
        yield tid
    finally:
        chosen_tid.reset(token)
