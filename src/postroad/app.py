"""The app: one service's tasks, subscriptions and broker."""

import inspect
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from typing import Any, ParamSpec, TypeVar, Unpack, overload

from postroad.client.batch import Batch
from postroad.client.producer import compose, key_from
from postroad.client.registry import Registry, Wrapper
from postroad.client.send_buffer import DEFAULT_SEND_TIMEOUT
from postroad.client.transaction import Transaction
from postroad.core.durations import Duration, to_seconds
from postroad.core.envelope import Outgoing, check_label
from postroad.core.errors import ConfigError
from postroad.core.events import event_type_of
from postroad.core.handler import EventHandler, TaskHandler
from postroad.core.message import Message, Receipt
from postroad.core.names import check_app_name, check_name
from postroad.core.options import SubscriptionOptions, TaskOptions, read_options
from postroad.core.urls import ConnectionURLs
from postroad.task import Task
from postroad.telemetry.history import DEFAULT_KEEP

P = ParamSpec("P")
R = TypeVar("R")
Subscriber = TypeVar("Subscriber", bound=Callable[[Any], object])
Lifespan = TypeVar("Lifespan", bound=Callable[[], Iterator[Any] | AsyncIterator[Any]])
Middleware = TypeVar("Middleware", bound=Callable[[Message], Iterator[Any] | AsyncIterator[Any]])


class App:
    """One service. It does no I/O until first use.

    The URLs default to `POSTROAD_BROKER` (else `sqlite:///postroad.db`), `POSTROAD_STORE` (else
    the broker, if it can be one) and `POSTROAD_BLOBS` (else none). `history` is how long
    sends and attempts are kept for `postroad trace`: 24 h where there is a store, or False.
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
        addresses = ConnectionURLs(broker, store, blobs)
        self._registry = Registry(check_app_name(name), addresses, timeout, _kept_for(history))

    @overload
    def task(self, name: Callable[P, R], **options: Unpack[TaskOptions]) -> Task[P, R]: ...

    @overload
    def task(
        self, name: str | None = None, **options: Unpack[TaskOptions]
    ) -> Callable[[Callable[P, R]], Task[P, R]]: ...

    def task(self, name: Any = None, **options: Unpack[TaskOptions]) -> Any:
        """Give a function the queue `<app>.<name>`. The name defaults to the function's."""
        checked = read_options(options, TaskOptions)

        def declare(function: Callable[P, R]) -> Task[P, R]:
            own_name = getattr(function, "__name__", "") if name in (None, function) else name
            handler = TaskHandler(self._registry.name, own_name, function, checked)
            self._registry.add(handler)
            return Task(self._registry, handler)

        return declare(name) if callable(name) else declare

    def on(
        self, *events: type, group: str | None = None, **options: Unpack[SubscriptionOptions]
    ) -> Callable[[Subscriber], Subscriber]:
        """Subscribe a function to events, through the queue `<app>.<event>` or `<app>.<group>`."""
        checked = read_options(options, SubscriptionOptions)
        contracts = [event_type_of(cls) for cls in events]
        if not contracts:
            raise ConfigError("@app.on() needs an event class, as in @app.on(OrderCreated).")
        if group is None and len(contracts) > 1:
            raise ConfigError(
                f"A subscription to {' and '.join(c.spec.name for c in contracts)} needs a name for"
                f' its queue. Add one, such as group="{contracts[0].spec.topic}".'
            )
        name = contracts[0].spec.name if group is None else check_name("a group", group)

        def declare(function: Subscriber) -> Subscriber:
            queue = f"{self._registry.name}.{name}"
            self._registry.add(EventHandler(queue, contracts, function, checked))
            return function

        return declare

    def publish(self, event: object, *, id: str | None = None) -> Receipt:
        """Send an event to every subscription. Returns once the broker has it durably."""
        producer = self._registry.producer()
        message = _compose(event, id, producer.connections.body_limit)
        producer.send(message)
        return Receipt(message.envelope.id, message.envelope.tid)

    async def apublish(self, event: object, *, id: str | None = None) -> Receipt:
        """`publish` for async code."""
        producer = self._registry.producer()
        message = _compose(event, id, producer.connections.body_limit)
        await producer.asend(message)
        return Receipt(message.envelope.id, message.envelope.tid)

    def batch(self) -> Batch:
        """Pipeline this app's sends inside the block. Its exit confirms them. Not atomic."""
        return Batch(lambda: self._registry.producer().sender)

    def transaction(self, db: object) -> Transaction:
        """Make sends inside the block, and a `once` handler's record, part of `db`'s transaction.

        `db` is a sqlite3, psycopg or asyncpg connection, a SQLAlchemy session or connection, or
        Django's connection, on the store's database. Committing it is up to you.
        """
        return Transaction(self._registry.connections, db)

    def lifespan(self, function: Lifespan) -> Lifespan:
        """Run a generator up to its yield when a worker process starts, and on when it stops."""
        self._registry.lifespans.append(_wrapper("lifespan", function))
        return function

    def middleware(self, function: Middleware) -> Middleware:
        """Wrap each handler call in a generator that takes the `Message` and yields once."""
        self._registry.middleware.append(_wrapper("middleware", function, "message"))
        return function

    def running(self) -> AbstractAsyncContextManager[None]:
        """Run a worker in this process, on this event loop, for as long as the block lasts."""
        from postroad.worker.embedded import running

        return running(self._registry)

    def __repr__(self) -> str:
        return f"<App {self._registry.name}>"


def _kept_for(history: Duration | bool | None) -> float | None:
    if isinstance(history, bool):
        return DEFAULT_KEEP if history else 0
    return None if history is None else to_seconds("history", history, least=0.001)


def _compose(event: object, message_id: str | None, limit: int) -> Outgoing:
    if isinstance(event, type):
        raise ConfigError(
            f"{event.__name__} is a class. Publish an instance: {event.__name__}(...)."
        )
    contract = event_type_of(type(event))
    body = contract.codec.encode(event, limit)
    field = contract.key_attribute
    key = field and key_from(field, getattr(event, field))
    if message_id is not None:
        check_label("a message id", message_id)
    return Outgoing(contract.spec, compose(contract.spec.name, body, key, message_id))


def _wrapper(kind: str, function: Callable[..., Any], *parameters: str) -> Wrapper:
    try:
        inspect.signature(function).bind(*parameters)
    except TypeError:
        pass
    else:
        if inspect.isgeneratorfunction(function):
            return contextmanager(function)
        if inspect.isasyncgenfunction(function):
            return asynccontextmanager(function)
    name = getattr(function, "__name__", "wrap")
    raise ConfigError(
        f"{name} cannot be a {kind}. Write it as `def {name}({', '.join(parameters)}):` or with"
        " `async def`, with one yield and no @contextmanager."
    )
