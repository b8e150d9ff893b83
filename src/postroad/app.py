"""The app: one service's tasks, subscriptions and broker."""

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager
from typing import Any, ParamSpec, TypeVar, Unpack, overload

from postroad.client.batch import Batch
from postroad.client.producer import Producer, new_envelope
from postroad.client.receipt import Receipt
from postroad.client.registry import Registry
from postroad.client.results.workflow_run import WorkflowRun
from postroad.client.send_buffer import DEFAULT_SEND_TIMEOUT
from postroad.client.transaction import Transaction
from postroad.core import app_headers
from postroad.core.durations import Duration, to_seconds
from postroad.core.envelope import Outgoing, check_label
from postroad.core.errors import ConfigError
from postroad.core.events import event_type_of
from postroad.core.fields import key_of, to_key_value
from postroad.core.handler import EventHandler, TaskHandler, WorkflowHandler
from postroad.core.hooks import to_hook
from postroad.core.message import Message, running_workflow
from postroad.core.names import check_app_name, check_name
from postroad.core.options import (
    Options,
    SubscriptionOptions,
    TaskOptions,
    UnbatchedOptions,
    WorkflowOptions,
    read_options,
)
from postroad.core.urls import ConnectionURLs
from postroad.runtime.callers import ASYNC
from postroad.task import Task
from postroad.telemetry.history import DEFAULT_KEEP

P = ParamSpec("P")
R = TypeVar("R")
E = TypeVar("E")
Subscriber = TypeVar("Subscriber", bound=Callable[[Any], object])
BatchSubscriber = TypeVar("BatchSubscriber", bound=Callable[[list[Any]], object])
Lifespan = TypeVar("Lifespan", bound=Callable[[], Iterator[Any] | AsyncIterator[Any]])
Middleware = TypeVar("Middleware", bound=Callable[[Message], Iterator[Any] | AsyncIterator[Any]])
HeadersFunction = TypeVar("HeadersFunction", bound=app_headers.HeadersFunction)


class App:
    """One service, with its tasks and subscriptions. It connects at its first send.

    Args:
        name: The service's name, which begins the name of each of its queues.
        broker: The broker's URL. Defaults to `POSTROAD_BROKER`, or else `sqlite:///postroad.db`.
        store: The URL of the SQLite, PostgreSQL or Redis database in which workers share state,
            such as dedup records. Defaults to `POSTROAD_STORE`, or else the broker if it is one
            of those three.
        blobs: A folder or fsspec URL for bodies over 256 KiB. Defaults to `POSTROAD_BLOBS`.
        history: How long to keep sends and attempts for `postroad trace`, or False to keep none.
            Defaults to 24 hours if there is a store.
        send_timeout: How long a send waits for the broker's confirmation before it raises.
            Defaults to 30 seconds.
    """

    def __init__(
        self,
        name: str,
        *,
        broker: str | None = None,
        store: str | None = None,
        blobs: str | None = None,
        history: Duration | bool | None = None,
        send_timeout: Duration = DEFAULT_SEND_TIMEOUT,
    ) -> None:
        timeout = to_seconds("send_timeout", send_timeout, least=0.001)
        urls = ConnectionURLs(broker, store, blobs)
        self._registry = Registry(check_app_name(name), urls, timeout, _history_ttl(history))

    @overload
    def task(self, name: Callable[P, R], **options: Unpack[TaskOptions]) -> Task[P, R]: ...

    @overload
    def task(
        self, name: str | None = None, **options: Unpack[TaskOptions]
    ) -> Callable[[Callable[P, R]], Task[P, R]]: ...

    def task(self, name: Any = None, **options: Unpack[TaskOptions]) -> Any:
        """Declare a function as a task, which workers run from the queue `<app>.<name>`.

        Use it as `@app.task` or `@app.task("card.charge", attempts=5)`. The function may be sync
        or async. Its arguments travel as JSON, and are checked against its annotations.

        Args:
            name: The task's name. Defaults to the function's name.
            **options: How the task is retried, limited, ordered and scheduled. Among them are
                `attempts`, `timeout`, `concurrency`, `key`, `once`, `keep_result`, `rate`,
                `priority`, `tenant`, `cron`, `debounce` and `isolate`.

        Raises:
            ValueError: The name or an option is invalid, or the queue already has a handler.
        """
        return self._declare(TaskHandler, name, read_options(options, TaskOptions))

    @overload
    def workflow(self, name: Callable[P, R], **options: Unpack[WorkflowOptions]) -> Task[P, R]: ...

    @overload
    def workflow(
        self, name: str | None = None, **options: Unpack[WorkflowOptions]
    ) -> Callable[[Callable[P, R]], Task[P, R]]: ...

    def workflow(self, name: Any = None, **options: Unpack[WorkflowOptions]) -> Any:
        """Declare a function that enqueues tasks and waits for them, and that survives crashes.

        A wait suspends the function. It later runs again from the top, and its earlier steps then
        give their recorded outcomes. So it must do the same on each run.

        Args:
            name: The workflow's name. Defaults to the function's name.
            **options: `keep_result`, which is "7d" by default, `once`, `cron` and `every`. The
                retry options, `timeout`, `lease` and `concurrency` apply to each run.

        Raises:
            ValueError: The name or an option is invalid, or the function is async.
        """
        checked = read_options({"keep_result": "7d", **options}, WorkflowOptions)
        return self._declare(WorkflowHandler, name, checked)

    @overload
    def on(
        self,
        *events: type,
        group: str | None = None,
        batch_size: None = None,
        **options: Unpack[UnbatchedOptions],
    ) -> Callable[[Subscriber], Subscriber]: ...

    @overload
    def on(
        self,
        event: type[E],
        /,
        *,
        group: str | None = None,
        batch_size: int,
        batch_wait: Duration = ...,
        **options: Unpack[UnbatchedOptions],
    ) -> Callable[[Callable[[list[E]], R]], Callable[[list[E]], R]]: ...

    @overload
    def on(
        self,
        *events: type,
        group: str | None = None,
        batch_size: int,
        batch_wait: Duration = ...,
        **options: Unpack[UnbatchedOptions],
    ) -> Callable[[BatchSubscriber], BatchSubscriber]: ...

    def on(self, *events: Any, group: str | None = None, **options: Any) -> Any:
        """Subscribe a function to events. Workers call it with each event that is published.

        Args:
            *events: The `@event` classes to receive. Several must share a topic.
            group: Names the subscription's queue, `<app>.<group>`. Defaults to the event's name,
                and is required when there are several events.
            **options: How events are retried, limited and ordered. Among them are `attempts`,
                `timeout`, `concurrency`, `ordered`, `start`, `once` and `rate`. With `batch_size`,
                the function takes a list of up to that many events, gathered for `batch_wait`.

        Raises:
            ValueError: A class is not an event, an option is invalid, or the queue has a handler.
        """
        checked = read_options(options, SubscriptionOptions)
        event_types = [event_type_of(cls) for cls in events]
        if not event_types:
            raise ConfigError("@app.on() needs an event class, as in @app.on(OrderCreated).")
        if group is None and len(event_types) > 1:
            raise ConfigError(
                f"A subscription to {' and '.join(c.spec.name for c in event_types)} needs a name"
                f' for its queue. Add one, such as group="{event_types[0].spec.topic}".'
            )
        name = event_types[0].spec.name if group is None else check_name("a group", group)

        def declare(function: Subscriber) -> Subscriber:
            queue = f"{self._registry.name}.{name}"
            self._registry.add(EventHandler(queue, event_types, function, checked))
            return function

        return declare

    def publish(self, event: object, *, id: str | None = None) -> Receipt[None]:
        """Send an event to every subscription, and return once the broker has stored it.

        Args:
            event: An instance of an `@event` class.
            id: Your own id for the message, by which `once=True` recognises duplicates.

        Raises:
            TypeError: The event does not match its annotations. Nothing was sent.
            QueueFull: The broker has no room.
            TimeoutError: The broker did not confirm in time. It may still have the event.
        """
        producer = self._registry.producer()
        message = self._new_message(event, id, producer)
        if run := running_workflow.get():
            return _publish_as_step(run, producer, event, message)
        return producer.send_sync(message)

    async def apublish(self, event: object, *, id: str | None = None) -> Receipt[None]:
        """Like `publish`, but awaits the broker instead of blocking the event loop.

        Args:
            event: An instance of an `@event` class.
            id: Your own id for the message, by which `once=True` recognises duplicates.
        """
        producer = self._registry.producer()
        message = self._new_message(event, id, producer)
        if run := running_workflow.get():
            return _publish_as_step(run, producer, event, message)
        return await producer.send(ASYNC, message)

    def batch(self) -> Batch:
        """Send many messages quickly, as in `with app.batch():` or `async with app.batch():`.

        Sends inside the block return without waiting for the broker. Leaving the block waits until
        all are stored, and raises if one was not. Unlike a transaction, a batch is not atomic.
        """
        return Batch(lambda: self._registry.producer().buffer)

    def transaction(self, db: object) -> Transaction:
        """Make the sends inside a `with` or `async with` block part of your own transaction.

        They are delivered if and only if you commit. In a `once` handler, the record that marks
        the message as done joins the transaction too.

        Args:
            db: A sqlite3, psycopg or asyncpg connection, a SQLAlchemy session or connection, or
                Django's connection. It must be on the store's database.
        """
        return Transaction(self._registry.connections, db)

    def lifespan(self, function: Lifespan) -> Lifespan:
        """Declare set-up and teardown for each worker process, such as opening a connection pool.

        Args:
            function: A sync or async generator that yields once. The code before the yield runs
                when the process starts, and the code after it when the process stops.
        """
        self._registry.lifespans.append(to_hook("lifespan", function))
        return function

    def middleware(self, function: Middleware) -> Middleware:
        """Declare code that runs around every handler call of this app.

        Args:
            function: A sync or async generator that takes the `Message` and yields once. The
                handler runs at the yield, and its exception is raised there.
        """
        self._registry.middleware.append(to_hook("middleware", function, "message"))
        return function

    def headers(self, function: HeadersFunction) -> HeadersFunction:
        """Declare headers for all that this app sends, such as a locale or the acting user.

        A handler reads them as `current().headers`.

        Args:
            function: Takes no arguments, and returns a `dict[str, str]` of at most 8 KiB. It is
                called at each send, in the sender's thread and context.
        """
        self._registry.header_functions.append(app_headers.check_function(function))
        return function

    def running(self) -> AbstractAsyncContextManager[None]:
        """Run a worker inside this process, for as long as `async with app.running():` lasts.

        Async handlers run on the caller's event loop. Leaving the block stops the worker cleanly.
        """
        from postroad.worker.embedded import running

        return running(self._registry)

    def __repr__(self) -> str:
        return f"<App {self._registry.name}>"

    def _new_message(self, event: object, message_id: str | None, producer: Producer) -> Outgoing:
        message = _event_message(event, message_id, producer.connections.body_limit)
        if self._registry.header_functions or running_workflow.get():
            message.envelope.add_headers(self._registry.headers())
        return message

    def _declare(self, kind: type[TaskHandler], name: Any, options: Options) -> Any:
        def declare(function: Callable[P, R]) -> Task[P, R]:
            own_name = getattr(function, "__name__", "") if name in (None, function) else name
            handler = kind(self._registry.name, own_name, function, options)
            self._registry.add(handler)
            return Task(self._registry, handler)

        return declare(name) if callable(name) or isinstance(name, classmethod) else declare


def _publish_as_step(
    run: WorkflowRun, producer: Producer, event: object, message: Outgoing
) -> Receipt[None]:
    return run.send(producer, message, event_type_of(type(event)).codec)


def _history_ttl(history: Duration | bool | None) -> float | None:
    """Seconds for which to keep history. 0 means keep none, and None means it was not set."""
    if isinstance(history, bool):
        return DEFAULT_KEEP if history else 0
    return None if history is None else to_seconds("history", history, least=0.001)


def _event_message(event: object, message_id: str | None, limit: int) -> Outgoing:
    if isinstance(event, type):
        raise ConfigError(
            f"{event.__name__} is a class. Publish an instance: {event.__name__}(...)."
        )
    event_type = event_type_of(type(event))
    if message_id is not None:
        check_label("a message id", message_id)
    envelope = new_envelope(event_type.spec.name, b"", None, message_id)
    event = event_type.with_tid(event, envelope.tid)
    headers: dict[str, str] = {}
    envelope.body = event_type.codec.encode(event, limit, headers)
    field = event_type.key_attribute
    envelope.key = field and key_of(field, lambda name: to_key_value(getattr(event, name)))
    envelope.add_headers(headers)
    return Outgoing(event_type.spec, envelope)
