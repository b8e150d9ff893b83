"""Which outbox entries are for a worker's broker, when several of one kind share a store.

A URL alone cannot tell, because one broker can have several host names. So an entry also names the
app that sent it, and an app is taken to use one broker.
"""

import time
from collections.abc import Sequence

from postroad.client.connections import Connections
from postroad.client.registry import Registry
from postroad.client.transaction import Origin, OutboxMessage
from postroad.core.specs import QueueSpec
from postroad.ports.store import RELAYS, Store

_REFRESH_INTERVAL = 5.0
UNCLAIMED_AFTER = 15.0


class OutboxOwnership:
    """Decides which entries one worker process may relay. `apps` are the apps that it runs."""

    def __init__(self, connections: Connections, store: Store, apps: Sequence[Registry]) -> None:
        self._store = store
        self._inspector = connections.connection.broker.inspector
        self._here = Origin.of("", connections.connection.url)
        self._apps = {app.name for app in apps}
        self._own_queues = [handler.spec for app in apps for handler in app.handlers.values()]
        self._is_announced = False
        self._brokers: dict[str, str] = {}
        """The broker of each app that has had a worker."""
        self._queues: list[QueueSpec] | None = None
        self._refresh_at = 0.0

    async def announce(self) -> None:
        """Tell other relays that our apps have workers, and on which broker."""
        if not self._is_announced:
            for app in self._apps:
                await self._store.mark(RELAYS, app, self._here.broker)
            self._is_announced = True

    async def is_ours(self, message: OutboxMessage) -> bool:
        origin, here = message.origin, self._here
        if origin is None or origin.broker == here.broker:
            return True
        if origin.namespace and here.namespace and origin.namespace != here.namespace:
            return False
        if origin.app in self._apps:
            return True
        if broker := await self.broker_of(origin.app):
            return broker == here.broker
        # The app has never had a worker, so the workers that receive its messages relay them.
        if self._queues is None:
            self._queues = [*self._own_queues, *(await self._inspector.catalog()).queues.values()]
        if any(_receives(queue, message) for queue in self._queues):
            return True
        # An event that nobody receives would hold back the later events with its key for ever. It
        # is ours if no worker on another broker has shown up, though one has had time to.
        is_unclaimed = time.time() - message.envelope.published_at > UNCLAIMED_AFTER
        is_only_broker = all(broker == here.broker for broker in self._brokers.values())
        return bool(message.event and not message.subscriptions and is_unclaimed and is_only_broker)

    async def broker_of(self, app: str) -> str | None:
        """The broker that the app's latest worker used, if it has had one."""
        if time.monotonic() >= self._refresh_at:
            self._brokers, self._queues = (await self._store.marks(RELAYS)).values, None
            self._refresh_at = time.monotonic() + _REFRESH_INTERVAL
        return self._brokers.get(app)


def _receives(queue: QueueSpec, message: OutboxMessage) -> bool:
    if message.queue:
        return queue.name == message.queue.name
    return any(event.name == message.envelope.name for event in queue.events)
