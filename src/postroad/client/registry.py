"""What an `App` has declared, and its link to the broker. `App` is the public face of this."""

import os
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from dataclasses import replace
from typing import Any, ClassVar

from postroad.client.connections import BrokerConnection, Connections
from postroad.client.producer import Producer, Surrounding
from postroad.core.errors import ConfigError
from postroad.core.handler import Handler
from postroad.core.specs import QueueSpec
from postroad.core.urls import ConnectionURLs
from postroad.telemetry.history import DEFAULT_KEEP, HistoryRecorder

Wrapper = Callable[..., AbstractContextManager[Any] | AbstractAsyncContextManager[Any]]


class Registry:
    stand_in: ClassVar[Callable[["Registry"], Producer] | None] = None
    """While the test kit is open, it gives every app its outlet."""

    def __init__(
        self, name: str, addresses: ConnectionURLs, send_timeout: float, history: float | None
    ) -> None:
        """A `history` of None is the default where there is a store, and 0 is none."""
        self.name = name
        self._addresses = addresses
        self.handlers: dict[str, Handler] = {}
        self.lifespans: list[Wrapper] = []
        self.middleware: list[Wrapper] = []
        self._surrounding: Surrounding | None = None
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

    def override(self, addresses: ConnectionURLs) -> None:
        """Put what is given before the app's own choice, as `--broker` and `--store` do."""
        given = {name: value for name, value in vars(addresses).items() if value}
        self._addresses, self._producer = replace(self._addresses, **given), None

    def tie_sends_to(self, surrounding: Surrounding) -> None:
        self._surrounding, self._producer = surrounding, None

    def producer(self) -> Producer:
        """The app's outlet in this process: a fork gets its own."""
        if stand_in := Registry.stand_in:
            return stand_in(self)
        producer = self._producer
        if producer is None or producer.connections.connection.pid != os.getpid():
            connections = Connections(
                producer.connections.addresses if producer else self._addresses
            )
            fresh = self.producer_to(connections, self._recorder(connections))
            if self._producer is producer:  # Unless another thread was first.
                self._producer = fresh
            return self.producer()
        return producer

    def producer_to(self, connections: Connections, history: HistoryRecorder | None) -> Producer:
        return Producer(
            connections, self._send_timeout, lambda: self._subscriptions, history, self._surrounding
        )

    def has_blobs(self) -> bool:
        return bool(self._addresses.blobs or os.environ.get("POSTROAD_BLOBS"))

    def connections(self) -> Connections:
        return self.producer().connections

    def connection(self) -> BrokerConnection:
        return self.connections().connection

    def _recorder(self, connections: Connections) -> HistoryRecorder | None:
        if self._history:
            connections.require_store(f"App({self.name!r}, history=...)")
        if self._history == 0 or connections.store is None:
            return None
        return HistoryRecorder(self.name, connections.store, self._history or DEFAULT_KEEP)


def _describe(handler: Handler) -> str:
    function = handler.function
    return f"{function.__module__}.{getattr(function, '__qualname__', function)}"
