"""Tasks: work that an app asks of itself."""

import copy
import functools
from collections.abc import Callable
from datetime import datetime
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar

from postroad.client.producer import compose, key_from
from postroad.client.registry import Registry
from postroad.core.durations import Duration, to_seconds, to_timestamp
from postroad.core.envelope import NOT_BEFORE, Outgoing, check_label
from postroad.core.errors import ConfigError
from postroad.core.handler import TaskHandler
from postroad.core.message import Receipt, handled_message

P = ParamSpec("P")
R = TypeVar("R")


class Task(Generic[P, R]):
    """A function that `@app.task` has given a queue. Calling it still runs it, here and now."""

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
        """Have a worker make this call. Returns once the broker has it durably."""
        producer, handler = self._registry.producer(), self._handler
        message = self._compose(args, kwargs, producer.connections.body_limit)
        producer.send(message, producer.gauge(handler.spec, handler.options))
        return Receipt(message.envelope.id, message.envelope.tid)

    async def aenqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Receipt:
        """`enqueue` for async code."""
        producer, handler = self._registry.producer(), self._handler
        message = self._compose(args, kwargs, producer.connections.body_limit)
        await producer.asend(message, producer.gauge(handler.spec, handler.options))
        return Receipt(message.envelope.id, message.envelope.tid)

    def using(
        self, *, delay: Duration | None = None, at: datetime | None = None, id: str | None = None
    ) -> "Task[P, R]":
        """The same task, sent to run after `delay` or `at` a moment, or under your own `id`."""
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

    if not TYPE_CHECKING:  # Or a type checker would let any attribute pass.

        def __getattr__(self, name):
            remedy = "Send it with .enqueue(...), or .using(delay=...).enqueue(...)."
            raise AttributeError(f"A task has no attribute {name!r}. {remedy}", name="")

    def _compose(self, args: tuple[Any, ...], kwargs: dict[str, Any], limit: int) -> Outgoing:
        self._check_caller()
        handler = self._handler
        codec, field = handler.codec, handler.spec.key
        arguments = codec.bind(args, kwargs)
        body = codec.encode(arguments, limit)
        key = field and key_from(field, arguments.get(field, codec.defaults.get(field)))
        envelope = compose(handler.name, body, key, self._id)
        due = self._at if self._delay is None else envelope.published_at + self._delay
        if due is not None:
            envelope.headers = {**(envelope.headers or {}), NOT_BEFORE: f"{due * 1_000:.0f}"}
        return Outgoing(handler.spec, envelope, due)

    def _check_caller(self) -> None:
        caller = handled_message.get()
        if caller is not None and caller.queue.partition(".")[0] != self._registry.name:
            raise ConfigError(
                f"The handler of {caller.queue} enqueued {self._handler.spec.name}, but a task is"
                f" for its own app alone. Publish an event that {self._registry.name} subscribes"
                " to."
            )
