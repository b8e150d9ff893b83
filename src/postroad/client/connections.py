"""What an app or a command is connected to: a broker, a store and a place for blobs."""

import os
import weakref
from functools import partial

from postroad.backends import backend_of, create_broker
from postroad.backends.sub_queues.broker import SubQueueBroker
from postroad.client.blobs import MAX_BLOB_BYTES, Blobs
from postroad.client.direct_sends import DirectSends
from postroad.core.envelope import MAX_BODY_BYTES
from postroad.core.errors import ConfigError
from postroad.core.log import log
from postroad.core.text import summarise
from postroad.core.urls import BrokerURL, ConnectionURLs
from postroad.ports.broker import Broker
from postroad.ports.store import Outbox, Store
from postroad.runtime import io_thread
from postroad.runtime.loops import SupervisedLoop

DEFAULT_BROKER = "sqlite:///postroad.db"
_PRUNE_INTERVAL = 60.0


class Connections:
    """Resolves the URLs, taking from the environment what is not given. It does no I/O."""

    def __init__(self, urls: ConnectionURLs) -> None:
        broker = urls.broker or os.environ.get("POSTROAD_BROKER")
        store = urls.store or os.environ.get("POSTROAD_STORE")
        blobs = urls.blobs or os.environ.get("POSTROAD_BLOBS")
        self.connection = BrokerConnection.to(BrokerURL(broker or DEFAULT_BROKER))
        self.store_connection = (
            BrokerConnection.to(BrokerURL(store, "store")) if store else self.connection
        )
        self.lacks_broker = not broker and not self.broker_is_store
        """Whether a store was given without a broker. The queues are then in a SQLite file in the
        working folder."""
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
        self.urls = ConnectionURLs(
            self.connection.url.secret, store and self.store_connection.url.secret, blobs
        )
        """The resolved URLs. A fork or a child process uses these, even if the environment or the
        working directory has changed since."""

    @property
    def broker_is_store(self) -> bool:
        return self.store_connection is self.connection

    @property
    def value_limit(self) -> int:
        """The size limit for a result or a signal, which never passes through the broker."""
        return max(self.body_limit, MAX_BODY_BYTES)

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


_open: weakref.WeakValueDictionary[tuple[int, str], "BrokerConnection"] = (
    weakref.WeakValueDictionary()
)


class BrokerConnection:
    """The one `Broker` that a process has for a URL. It is closed when no app uses it any more."""

    direct: DirectSends | None = None

    @classmethod
    def to(cls, url: BrokerURL) -> "BrokerConnection":
        identity = (os.getpid(), url.secret)
        return _open.get(identity) or _open.setdefault(identity, cls(url))

    def __init__(self, url: BrokerURL) -> None:
        self.url = url
        self.broker = SubQueueBroker(create_broker(url))
        self.pid = os.getpid()
        # The loop must not refer to this object, or this object would never be collected.
        self._pruner = SupervisedLoop(f"Pruning {url}", partial(_prune, self.broker, url))
        self._is_pruning = False
        if sender := self.broker.backend.direct_sender:
            self.direct = DirectSends(sender, self.broker.features, url)
        parts = self.broker, self._pruner, self.direct
        self._finalizer = weakref.finalize(self, _dispose, *parts, self.pid)
        self._finalizer.atexit = False

    def start_pruning(self) -> None:
        """Delete expired data from now on. Call on the I/O thread, after the first write."""
        if not self._is_pruning:
            self._is_pruning = True
            self._pruner.wake()


async def _prune(broker: Broker, url: BrokerURL) -> float:
    try:
        if broker.store is not None:
            await broker.store.prune()
        await broker.prune()
    except Exception as error:  # Pruning is never urgent, so it is not retried early.
        log.warning("Could not clean up %s this time: %s", url, summarise(error))
    return _PRUNE_INTERVAL


def _dispose(broker: Broker, pruner: SupervisedLoop, direct: DirectSends | None, pid: int) -> None:
    async def close() -> None:
        pruner.cancel()
        if direct:
            await direct.stop()
        await broker.close()

    if pid != os.getpid():
        io_thread.abandon((broker, pruner, direct))
    elif io_thread.is_started():
        io_thread.submit(close())
