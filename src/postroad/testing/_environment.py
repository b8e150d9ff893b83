"""The broker and the store that an open kit gives every app, instead of the app's own."""

import asyncio
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from postroad.backends import create_broker
from postroad.backends.sub_queues.broker import SubQueueBroker
from postroad.client.blobs import MAX_BLOB_BYTES
from postroad.client.connections import BrokerConnection, Connections
from postroad.client.producer import Producer
from postroad.client.registry import Registry
from postroad.client.send_buffer import SendBuffer
from postroad.core.envelope import Outgoing
from postroad.core.errors import ConfigError
from postroad.core.urls import BrokerURL, ConnectionURLs
from postroad.ports.broker import Broker
from postroad.runtime.threads import run_blocking
from postroad.testing._broker import KitBroker
from postroad.testing._results import KitTracker
from postroad.testing._store import KitStore
from postroad.worker.maintenance.outbox_relay import OutboxRelay


class KitEnvironment:
    """A SQLite broker in a temporary folder, and a producer for each app that sends to it."""

    def __init__(self, folder: Path, store_url: BrokerURL | None) -> None:
        url = BrokerURL(f"sqlite:///{folder / 'kit.db'}")
        self.broker = KitBroker(url.path)
        self.connection = _KitConnection(url, self.broker)
        database = create_broker(store_url) if store_url else self.broker
        self.store_connection = _KitConnection(store_url or url, database)
        own, shared = self.broker.store, database.store
        if own is None or shared is None or shared.outbox is None:
            raise ConfigError(
                f"Kit(store=...) is for app.transaction(db), which {store_url} cannot join. Give"
                " the test's SQLite file or PostgreSQL database, or leave it out."
            )
        self.store = KitStore(self.broker, own, shared)
        self._relay = OutboxRelay(
            _KitConnections(self, has_blobs=False), self.store, self.store.outbox, apps=()
        )
        self._relay.may_send = True
        self._relaying = asyncio.Lock()
        self.producers: dict[Registry, Producer] = {}
        self.drains = 0
        self.hooks_of_ended_blocks: Callable[[], list[Callable[[], None]]] = list

    def producer_of(self, registry: Registry) -> Producer:
        if known := self.producers.get(registry):
            return known
        producer = registry.new_producer(_KitConnections(self, registry.has_blobs()), history=None)
        producer.buffer = _KitSendBuffer(self, producer.buffer.timeout)
        producer.results = KitTracker(producer, self._catch_up, self._has_worker)
        return self.producers.setdefault(registry, producer)

    def activity(self) -> tuple[int, int]:
        """A value that changes whenever a message is delivered or a record is written."""
        return self.broker.deliveries, self.store.records.writes

    async def skip(self, seconds: float) -> None:
        """Let time pass for messages and for the timers of workflows."""
        await self.broker.skip(seconds)
        self.store.records.skipped += seconds
        for producer in list(self.producers.values()):
            await producer.results.store.read([""])  # Any read updates the store's clock.

    async def open(self) -> None:
        await self.broker.open()
        await self.relay()  # This creates the store's tables, before a test can lock the database.

    async def relay(self) -> None:
        """Move every committed message from the outbox to the broker."""
        async with self._relaying:  # Leader election excludes only other relay objects.
            while not await self._relay.is_done():
                await self._relay.step()
                if self._relay.refusal:
                    raise self._relay.refusal
                await asyncio.sleep(0.001)  # The worker of an `app.running()` may hold the lock.

    async def close(self) -> None:
        with suppress(Exception):  # The test may have dropped its database, or still lock it.
            await asyncio.wait_for(self.store.outbox.delete_relayed(), 1)
        await self.broker.close()
        await self.store_connection.broker.close()

    async def _catch_up(self) -> None:
        """Let a receipt find its message, even if the test's own transaction never commits."""
        await self.relay()
        if not self.drains:  # An inline drain runs the hooks itself.
            async with self._relaying:
                for hook in self.hooks_of_ended_blocks():
                    await run_blocking(hook)

    def _has_worker(self) -> bool:
        return bool(self.drains or self.broker.consumers)


class _KitSendBuffer(SendBuffer):
    """Relays the outbox before each send, so that no send overtakes an earlier transaction."""

    def __init__(self, environment: KitEnvironment, timeout: float) -> None:
        super().__init__(environment.connection, timeout, subscriptions=tuple, history=None)
        self._environment = environment

    async def _send(self, messages: list[Outgoing]) -> dict[int, Exception]:
        await self._environment.relay()
        return await super()._send(messages)


class _KitConnection(BrokerConnection):
    """A connection that belongs to one kit, which closes it. Other apps' connections are shared."""

    def __init__(self, url: BrokerURL, broker: Broker) -> None:
        self.url, self.broker, self.pid = url, SubQueueBroker(broker), os.getpid()

    def start_pruning(self) -> None:
        """Nothing expires within a test."""


class _KitConnections(Connections):
    """An app's connections inside a kit. They ignore environment variables, and store no blobs."""

    def __init__(self, environment: KitEnvironment, has_blobs: bool) -> None:
        self.connection, self.store_connection = (
            environment.connection,
            environment.store_connection,
        )
        self.store, self.outbox, self.blobs = environment.store, environment.store.outbox, None
        self.features, self.backend = environment.broker.features, "sqlite"
        self.lacks_broker = False
        self.body_limit = MAX_BLOB_BYTES if has_blobs else self.features.max_body_bytes
        self.urls = ConnectionURLs(
            environment.connection.url.secret, environment.connection.url.secret
        )
