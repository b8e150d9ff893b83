"""Tasks: functions that an app runs later, in one of its own workers."""

import copy
import functools
from collections.abc import Callable, Coroutine
from datetime import datetime, tzinfo
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypeVar, overload

from postroad.client.connections import Connections
from postroad.client.producer import Producer, new_envelope
from postroad.client.receipt import Receipt, link
from postroad.client.registry import Registry
from postroad.client.results.task_results import TaskResults
from postroad.client.results.workflow_run import WorkflowRun
from postroad.client.schedules import Timing
from postroad.core.debounce import SendClock
from postroad.core.durations import Duration, to_seconds, to_timestamp
from postroad.core.envelope import EXPIRES_AT, NOT_BEFORE, Outgoing, check_label, new_id, ready_at
from postroad.core.errors import ConfigError, did_you_mean
from postroad.core.fields import as_given
from postroad.core.handler import TaskHandler
from postroad.core.message import handled_message, refuse_in_workflow, running_workflow
from postroad.core.options import to_priority
from postroad.core.priorities import PRIORITY, Priority
from postroad.core.results.record import SEND_HEADER, is_step_id
from postroad.runtime.callers import ASYNC
from postroad.stored_schedule import StoredSchedule

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
T = TypeVar("T")

_CELERY_NAMES = {"countdown": "delay", "eta": "at", "task_id": "id"}


def _explain_unknown_options(using: Callable[Q, T]) -> Callable[Q, T]:
    """Name the right option where Python would say only that a keyword is unexpected."""
    known = list(using.__kwdefaults__ or ())

    @functools.wraps(using)
    def checked(*args: Q.args, **options: Q.kwargs) -> T:
        for name in options.keys() - known:
            if name in _CELERY_NAMES:
                remedy = f" Give {_CELERY_NAMES[name]}= instead."
            else:
                remedy = did_you_mean(name, known) or f" The options are {', '.join(known)}."
            raise TypeError(f"{name!r} is not an option of using().{remedy}")
        return using(*args, **options)

    return checked


class Task(Generic[P, R]):
    """A function declared with `@app.task` or `@app.workflow`.

    `enqueue` sends a call to a worker. Calling the task directly runs the function here and now.
    """

    def __init__(self, registry: Registry, handler: TaskHandler) -> None:
        functools.update_wrapper(self, handler.function, updated=())
        self._registry = registry
        self._handler = handler
        self._results = TaskResults(registry, handler)
        self._source = self._results if handler.options.keep_result else None
        self._function: Callable[P, R] = handler.function
        self._delay: float | None = None
        self._at: float | None = None
        self._id: str | None = None
        self._expires = handler.options.expires
        self._level_header: dict[str, str] = {}
        self._send_clock = SendClock()

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        refuse_in_workflow(f"Calling {self._handler.spec.name} directly")
        return self._function(*args, **kwargs)

    @overload
    def enqueue(
        self: "Task[Q, Coroutine[Any, Any, T]]", /, *args: Q.args, **kwargs: Q.kwargs
    ) -> Receipt[T]: ...

    @overload
    def enqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Receipt[R]: ...

    def enqueue(self, /, *args: Any, **kwargs: Any) -> Receipt[Any]:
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
        message = self._new_message(args, kwargs, producer.connections)
        if run := running_workflow.get():
            return self._send_as_step(run, producer, message)
        return producer.send_sync(message, self._handler.options, self._source)

    @overload
    async def aenqueue(
        self: "Task[Q, Coroutine[Any, Any, T]]", /, *args: Q.args, **kwargs: Q.kwargs
    ) -> Receipt[T]: ...

    @overload
    async def aenqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> Receipt[R]: ...

    async def aenqueue(self, /, *args: Any, **kwargs: Any) -> Receipt[Any]:
        """Like `enqueue`, with the same arguments, but does not block the event loop."""
        producer = self._registry.producer()
        message = self._new_message(args, kwargs, producer.connections)
        if run := running_workflow.get():
            return self._send_as_step(run, producer, message)
        return await producer.send(ASYNC, message, self._handler.options, self._source)

    @overload
    def receipt(self: "Task[Q, Coroutine[Any, Any, T]]", id: str) -> Receipt[T]: ...

    @overload
    def receipt(self, id: str) -> Receipt[R]: ...

    def receipt(self, id: str) -> Receipt[Any]:
        """The receipt of an earlier send, in any process. Its `tid` is empty. This does no I/O.

        Args:
            id: The `id` of the receipt that the send returned.
        """
        receipt: Receipt[Any] = Receipt(check_label("a message id", id), "")
        # A workflow's step has a record even if its task has no `keep_result`.
        return link(receipt, self._results) if self._source or is_step_id(id) else receipt

    @_explain_unknown_options
    def using(
        self,
        *,
        delay: Duration | None = None,
        at: datetime | None = None,
        id: str | None = None,
        expires: Duration | None = None,
        priority: Priority | None = None,
    ) -> "Task[P, R]":
        """A copy of the task with options for its sends, as in `.using(delay="5m").enqueue(7)`.

        Args:
            delay: How long after the send the task may start: seconds, a timedelta, or text.
            at: When the task may start, as a datetime with a time zone. Give this or `delay`.
            id: Your own id for the message, by which `once=True` recognises duplicates.
            expires: How long after the message is due an attempt may still start.
            priority: "high", "normal" or "low", in place of the level that the task declares.
        """
        spec = self._handler.spec
        task = copy.copy(self)
        if id is not None:
            task._id = check_label("a message id", id)
        if expires is not None:
            task._expires = to_seconds("expires", expires, least=0.001)
        if priority is not None:
            if spec.priority is None:
                raise ConfigError(
                    f"{spec.name} has no levels, so priority={priority!r} would mean nothing."
                    ' Declare it with @app.task(priority="normal").'
                )
            task._level_header = {PRIORITY: to_priority("priority", priority)}
        if delay is None and at is None:
            return task
        if delay is not None and at is not None:
            raise ConfigError(f"delay={delay!r} and at={at!r} both say when to run. Give one.")
        if spec.ordered:
            raise ConfigError(
                f"{spec.name} has key={as_given(spec.key or '')!r}, and a delayed message has no"
                " place in its key's order."
                " Delay a task without a key that enqueues this one."
            )
        task._delay = None if delay is None else to_seconds("delay", delay)
        task._at = None if at is None else to_timestamp("at", at)
        return task

    def schedule(
        self,
        name: str,
        *,
        cron: str | None = None,
        every: Duration | None = None,
        timezone: str | tzinfo | None = None,
    ) -> StoredSchedule[P]:
        """A schedule kept in the store, as in `.schedule("acme", every="1h").save("acme")`.

        This does no I/O. On what it returns, `save` takes the task's arguments and creates or
        replaces the schedule. `delete()` removes it, and needs only its name. In async code, use
        `asave` and `adelete`.

        Args:
            name: Identifies the schedule among those of this task, such as a customer's id.
            cron: When it ticks, such as "30 9 * * MON-FRI".
            every: The interval between its ticks, counted from when it is saved.
            timezone: The time zone of `cron`, such as "Europe/Paris". The default is UTC.
        """
        timing = functools.partial(Timing.of, cron, every, timezone)
        if (cron, every, timezone) != (None, None, None):
            timing()
        if self._id is not None or self._delay is not None or self._at is not None:
            raise ConfigError(
                f"The schedule {name!r} gives each tick its time and id. Remove using(...)."
            )
        name = check_label("a schedule's name", name)
        # The task's own `expires` is not saved, so that a deploy can change it.
        expires = None if self._expires == self._handler.options.expires else self._expires
        return StoredSchedule(
            self._registry, self._handler, name, timing, expires, self._level_header
        )

    def __repr__(self) -> str:
        return f"<Task {self._handler.spec.name}>"

    if not TYPE_CHECKING:  # A type checker that saw this would accept any attribute.

        def __getattr__(self, name):
            remedy = "Send it with .enqueue(...), or .using(delay=...).enqueue(...)."
            raise AttributeError(f"A task has no attribute {name!r}. {remedy}", name="")

    def _new_message(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], connections: Connections
    ) -> Outgoing:
        self._check_caller()
        handler = self._handler
        codec = handler.codec
        arguments = codec.bind(args, kwargs)
        headers: dict[str, str] = {}
        body = codec.encode(arguments, connections.body_limit, headers)
        key = handler.spec.key and handler.key_of(arguments)
        envelope = new_envelope(handler.name, body, key, self._id)
        if handler.options.tenant:
            headers |= handler.tenant_header(arguments)
        if self._registry.header_functions or running_workflow.get():
            headers |= self._registry.headers()
        if headers:
            envelope.add_headers(headers)
        due = self._at if self._delay is None else envelope.published_at + self._delay
        if due is not None:
            envelope.add_headers({NOT_BEFORE: f"{due * 1_000:.0f}"})
        if self._level_header:
            envelope.add_headers(self._level_header)
        if handler.options.debounce is not None:
            envelope.add_headers(self._send_clock.header(envelope.published_at))
        if self._expires is not None:
            envelope.add_headers(
                {EXPIRES_AT: f"{(ready_at(envelope) + self._expires) * 1_000:.0f}"}
            )
        once_value = handler.once_value(envelope) if handler.options.once else None
        if self._source is None:
            return Outgoing(handler.spec, envelope, due, once_value=once_value)
        connections.require_store(f"{handler.spec.name} has keep_result=, which")
        envelope.add_headers({SEND_HEADER: new_id()})
        send = handler.send_of(envelope, connections.features.expiry)
        return Outgoing(handler.spec, envelope, due, send, once_value)

    def _send_as_step(
        self, run: WorkflowRun, producer: Producer, message: Outgoing
    ) -> Receipt[Any]:
        return run.send(producer, message, self._handler.codec, self._results)

    def _check_caller(self) -> None:
        caller = handled_message.get()
        if caller is not None and caller.queue.partition(".")[0] != self._registry.name:
            raise ConfigError(
                f"The handler of {caller.queue} enqueued {self._handler.spec.name}, but a task is"
                f" for its own app alone. Publish an event that {self._registry.name} subscribes"
                " to."
            )
