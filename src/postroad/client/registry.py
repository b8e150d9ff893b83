"""What an app has declared. `App` writes to its registry, and workers read from it."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar

from postroad.client.connections import BrokerConnection, Connections
from postroad.client.producer import AmbientTransaction, Producer
from postroad.core import app_headers
from postroad.core.errors import ConfigError
from postroad.core.handler import Handler
from postroad.core.hooks import Hook
from postroad.core.log import log
from postroad.core.message import current, running_workflow
from postroad.core.specs import QueueSpec
from postroad.core.urls import ConnectionURLs
from postroad.telemetry.history import DEFAULT_KEEP, HistoryRecorder


class Registry:
    """One app's handlers, lifespans and middleware, and the producer that sends its messages."""

    producer_override: ClassVar[Callable[["Registry"], Producer] | None] = None
    """While the test kit is open, it supplies the producer of every app."""

    def __init__(
        self, name: str, urls: ConnectionURLs, send_timeout: float, history: float | None
    ) -> None:
        """`history` is in seconds. 0 keeps no history, and None keeps it for the default time."""
        self.name = name
        self._urls = urls
        self.handlers: dict[str, Handler] = {}
        """By queue name."""
        self.lifespans: list[Hook] = []
        self.middleware: list[Hook] = []
        self.header_functions: list[app_headers.HeadersFunction] = []
        self.connection_limit: Callable[[], int | None] | None = None
        """A blocking function that asks the database how many connections it allows. It is set by
        a framework in which each running call holds a database connection."""
        self._ambient_transaction: AmbientTransaction | None = None
        self._send_guard: Callable[[], None] | None = None
        self._send_timeout = send_timeout
        self._history = history
        self._subscriptions: tuple[QueueSpec, ...] = ()
        self._producer: Producer | None = None

    def add(self, handler: Handler) -> None:
        queue = handler.spec.name
        if taken := self.handlers.get(queue):
            remedy = "group=" if handler.spec.events else "name"
            raise ConfigError(
                f"{_describe(taken)} and {_describe(handler)} would share the queue {queue}, but a"
                f" queue has one handler. Give one of them another {remedy}."
            )
        self.handlers[queue] = handler
        if handler.spec.events:
            self._subscriptions += (handler.spec,)

    def headers(self) -> dict[str, str]:
        """The user's headers for a send from this context. A step starts with its workflow's."""
        inherited = current().headers if running_workflow.get() else {}
        return app_headers.collect(self.header_functions, inherited)

    def override(self, urls: ConnectionURLs) -> None:
        """Use the given URLs instead of the app's own, as `--broker` and `--store` do."""
        given = {name: value for name, value in vars(urls).items() if value}
        self._urls, self._producer = replace(self._urls, **given), None

    def join_transactions(self, find: AmbientTransaction) -> None:
        """Have every blocking send join the framework's open transaction."""
        self._ambient_transaction, self._producer = find, None

    def guard_sends(self, guard: Callable[[], None]) -> None:
        """Have `guard` called before each send outside the test kit. It may refuse by raising."""
        self._send_guard, self._producer = guard, None

    def names_broker(self) -> bool:
        return bool(self._urls.broker)

    def producer(self) -> Producer:
        """The app's producer in this process. A forked process gets a new one."""
        if override := Registry.producer_override:
            return override(self)
        producer = self._producer
        if producer is None or producer.connections.connection.pid != os.getpid():
            connections = Connections(producer.connections.urls if producer else self._urls)
            fresh = self.new_producer(connections, self._new_history_recorder(connections))
            fresh.guard = self._send_guard
            if self._producer is producer:  # Another thread may have made one meanwhile.
                self._producer = fresh
                if connections.lacks_broker:
                    log.warning(
                        "%s has a store but no broker, so its queues are in %s. A process in"
                        " another folder would not see them. Set POSTROAD_BROKER or"
                        " App(broker=...), which may be the store's URL.",
                        self.name,
                        connections.connection.url,
                    )
            return self.producer()
        return producer

    def new_producer(self, connections: Connections, history: HistoryRecorder | None) -> Producer:
        return Producer(
            self.name,
            connections,
            self._send_timeout,
            lambda: self._subscriptions,
            history,
            self._ambient_transaction,
        )

    def has_blobs(self) -> bool:
        return bool(self._urls.blobs or os.environ.get("POSTROAD_BLOBS"))

    def connections(self) -> Connections:
        return self.producer().connections

    def connection(self) -> BrokerConnection:
        return self.connections().connection

    def _new_history_recorder(self, connections: Connections) -> HistoryRecorder | None:
        if self._history:
            connections.require_store(f"App({self.name!r}, history=...)")
        if self._history == 0 or connections.store is None:
            return None
        return HistoryRecorder(self.name, connections.store, self._history or DEFAULT_KEEP)


def _describe(handler: Handler) -> str:
    function = handler.function
    return f"{function.__module__}.{getattr(function, '__qualname__', function)}"
