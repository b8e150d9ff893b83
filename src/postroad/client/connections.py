"""A process's link to a broker, shared by all its apps with the same URL."""

import asyncio
import os
import weakref

from postroad.backends import backend_of, create_broker
from postroad.client.blobs import MAX_BLOB_BYTES, Blobs
from postroad.core.errors import ConfigError
from postroad.core.log import log
from postroad.core.text import summarise
from postroad.core.urls import BrokerURL, ConnectionURLs
from postroad.ports.broker import Broker
from postroad.ports.store import Outbox, Store
from postroad.runtime import io_thread

DEFAULT_BROKER = "sqlite:///postroad.db"
_TIDY_EVERY = 60.0

_open: weakref.WeakValueDictionary[tuple[int, str], "BrokerConnection"] = (
    weakref.WeakValueDictionary()
)


def broker_url(given: str | None) -> BrokerURL:
    return BrokerURL(given or os.environ.get("POSTROAD_BROKER") or DEFAULT_BROKER)


class BrokerConnection:
    """Owns a `Broker`, keeps its storage tidy, and closes it when no app needs it any more."""

    @classmethod
    def to(cls, url: BrokerURL) -> "BrokerConnection":
        identity = (os.getpid(), url.secret)
        return _open.get(identity) or _open.setdefault(identity, cls(url))

    def __init__(self, url: BrokerURL) -> None:
        self.url = url
        self.broker = create_broker(url)
        self.pid = os.getpid()
        self._chores: list[asyncio.Task[None]] = []
        weakref.finalize(self, _dispose, self.broker, self._chores, self.pid).atexit = False

    def start_pruning(self) -> None:
        """Call on the I/O thread once the broker has been written to."""
        if not self._chores:
            self._chores.append(asyncio.create_task(_prune(self.broker, self.url)))


async def _prune(broker: Broker, url: BrokerURL) -> None:
    while True:
        try:
            if broker.store is not None:
                await broker.store.prune()
            await broker.prune()
        except Exception as error:
            log.warning("Could not clean up %s this time: %s", url, summarise(error))
        await asyncio.sleep(_TIDY_EVERY)


def _dispose(broker: Broker, chores: list[asyncio.Task[None]], pid: int) -> None:
    async def close() -> None:
        for chore in chores:
            chore.cancel()
        await broker.close()

    if pid != os.getpid():
        io_thread.abandon((broker, chores))
    elif io_thread.is_started():
        io_thread.submit(close())


class Connections:
    def __init__(self, addresses: ConnectionURLs) -> None:
        store = addresses.store or os.environ.get("POSTROAD_STORE")
        blobs = addresses.blobs or os.environ.get("POSTROAD_BLOBS")
        self.connection = BrokerConnection.to(broker_url(addresses.broker))
        self.store_connection = (
            BrokerConnection.to(BrokerURL(store, "store")) if store else self.connection
        )
        self.store: Store | None = self.store_connection.broker.store
        self.outbox: Outbox | None = self.store.outbox if self.store else None
        self.blobs = Blobs(blobs) if blobs else None
        self.features = self.connection.broker.features
        self.body_limit = MAX_BLOB_BYTES if blobs else self.features.max_body_bytes
        self.backend = backend_of(self.connection.url)
        if store and self.store is None:
            raise ConfigError(
                f"{self.store_connection.url} cannot be a store. Use SQLite, PostgreSQL or Redis."
            )
        self.addresses = ConnectionURLs(
            self.connection.url.secret, store and self.store_connection.url.secret, blobs
        )
        """For a fork or a child to find the same places, whatever has changed since."""

    @property
    def broker_is_store(self) -> bool:
        return self.store_connection is self.connection

    def require_log(self, what: str) -> None:
        if not self.features.replay:
            raise ConfigError(
                f"{what} needs an event log, and {self.connection.url} keeps none. Do without it,"
                " or use another broker."
            )

    def require_store(self, what: str) -> Store:
        if self.store is None:
            raise ConfigError(
                f"{what} needs a store, and {self.connection.url} cannot be one. Set POSTROAD_STORE"
                " or App(store=...) to a SQLite, PostgreSQL or Redis URL."
            )
        return self.store
