"""Tasks: functions that an app runs later, in one of its own workers."""

import copy
import functools
from collections.abc import Callable
from datetime import datetime
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar

from postroad.client.producer import key_from, new_envelope
from postroad.client.registry import Registry
from postroad.core.durations import Duration, to_seconds, to_timestamp
from postroad.core.envelope import NOT_BEFORE, Outgoing, check_label
from postroad.core.errors import ConfigError
from postroad.core.handler import TaskHandler
from postroad.core.message import Receipt, handled_message
from postroad.runtime.callers import ASYNC

P = ParamSpec("P")
R = TypeVar("R")


class Task(Generic[P, R]):
    """A function declared with `@app.task`.

    `enqueue` sends a call to a worker. Calling the task directly runs the function here and now.
    """

    def __init__(self, registry: Registry, handler: TaskHandler) -> None:
        functools.update_wrapper(self, handler.function, updated=())
        self._registry = registry
        self._handler = handler
        self._function: Callable[P, R] = handler.function
        self._delay: float | None = None
        self._at: float | None = None
        self._id: str | None = None

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._function(*args, **kwargs)

    def enqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Receipt:
        """Have a worker call the function, and return once the broker has stored the message.

        Args:
            *args: The function's own arguments, by position.
            **kwargs: The function's own arguments, by name.

        Raises:
            TypeError: The arguments do not match the function. Nothing was sent.
            QueueFull: The queue is at its `max_depth`, or the broker has no room.
            TimeoutError: The broker did not confirm in time. It may still have the message.
        """
        producer = self._registry.producer()
        message = self._new_message(args, kwargs, producer.connections.body_limit)
        return producer.send_sync(message, self._handler.options)

    async def aenqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Receipt:
        """Like `enqueue`, with the same arguments, but does not block the event loop."""
        producer = self._registry.producer()
        message = self._new_message(args, kwargs, producer.connections.body_limit)
        return await producer.send(ASYNC, message, self._handler.options)

    def using(
        self, *, delay: Duration | None = None, at: datetime | None = None, id: str | None = None
    ) -> "Task[P, R]":
        """A copy of the task with options for its sends, as in `.using(delay="5m").enqueue(7)`.

        Args:
            delay: How long after the send the task may start: seconds, a timedelta, or text.
            at: When the task may start, as a datetime with a time zone. Give this or `delay`.
            id: Your own id for the message, by which `once=True` recognises duplicates.
        """
        spec = self._handler.spec
        task = copy.copy(self)
        if id is not None:
            task._id = check_label("a message id", id)
        if delay is None and at is None:
            return task
        if delay is not None and at is not None:
            raise ConfigError(f"delay={delay!r} and at={at!r} both say when to run. Give one.")
        if spec.ordered:
            raise ConfigError(
                f"{spec.name} has key={spec.key!r}, and a delayed message has no place in its key's"
                " order. Delay a task without a key that enqueues this one."
            )
        task._delay = None if delay is None else to_seconds("delay", delay)
        task._at = None if at is None else to_timestamp("at", at)
        return task

    def __repr__(self) -> str:
        return f"<Task {self._handler.spec.name}>"

    if not TYPE_CHECKING:  # A type checker that saw this would accept any attribute.

        def __getattr__(self, name):
            remedy = "Send it with .enqueue(...), or .using(delay=...).enqueue(...)."
            raise AttributeError(f"A task has no attribute {name!r}. {remedy}", name="")

    def _new_message(self, args: tuple[Any, ...], kwargs: dict[str, Any], limit: int) -> Outgoing:
        self._check_caller()
        handler = self._handler
        codec, field = handler.codec, handler.spec.key
        arguments = codec.bind(args, kwargs)
        headers: dict[str, str] = {}
        body = codec.encode(arguments, limit, headers)
        key = field and key_from(field, arguments.get(field, codec.defaults.get(field)))
        envelope = new_envelope(handler.name, body, key, self._id)
        envelope.add_headers(headers)
        due = self._at if self._delay is None else envelope.published_at + self._delay
        if due is not None:
            envelope.add_headers({NOT_BEFORE: f"{due * 1_000:.0f}"})
        return Outgoing(handler.spec, envelope, due)

    def _check_caller(self) -> None:
        caller = handled_message.get()
        if caller is not None and caller.queue.partition(".")[0] != self._registry.name:
            raise ConfigError(
                f"The handler of {caller.queue} enqueued {self._handler.spec.name}, but a task is"
                f" for its own app alone. Publish an event that {self._registry.name} subscribes"
                " to."
            )
