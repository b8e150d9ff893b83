"""A worker's hold on its queues: a reader for each, and what they have in common."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from postroad.backends.kafka.catalog import Offsets, StoredCatalog
from postroad.backends.kafka.cluster import Cluster
from postroad.backends.kafka.courier import Courier
from postroad.backends.kafka.forwarder import Forwarder
from postroad.backends.kafka.reader import Reader
from postroad.backends.kafka.survey import survey
from postroad.core.envelope import Delivery
from postroad.core.errors import ConfigError, QueueMissing, Unavailable
from postroad.core.outcomes import Outcome
from postroad.ports.broker import Consumer, ConsumerListener, ConsumerSpec, Credit

_WATCH_EVERY = 1.0
_LAST_COMMIT = 0.25
"""How long a stop waits for it. It only tidies the group's lag, since reports say the rest."""
_SAVING = 0.5
"""How long one call waits for outcomes to be stored, while leases cannot be renewed."""


class KafkaConsumer(Consumer):
    def __init__(
        self,
        cluster: Cluster,
        catalog: StoredCatalog,
        courier: Courier,
        sources: Sequence[ConsumerSpec],
        listener: ConsumerListener,
    ) -> None:
        self._cluster = cluster
        self._catalog = catalog
        self._listener = listener
        self._forwarder = Forwarder(courier)
        self._readers = {
            source.spec.name: Reader(cluster, catalog, self._forwarder, source, listener)
            for source in sources
        }
        self._beginnings: dict[str, tuple[int, Offsets]] = {}
        self._watching: asyncio.Task[None] | None = None
        self._trouble: Exception | None = None
        self._stopped = False

    async def settle_and_fetch(
        self, outcomes: Sequence[Outcome], credits: Sequence[Credit]
    ) -> list[Delivery]:
        if self._watching is None:  # Only now are the queues sure to have been declared.
            self._check_catalog()
            self._watching = asyncio.create_task(self._watch())
        for outcome in outcomes:
            self._readers[outcome.delivery.queue].desk.settle(outcome)
        if self._stopped:
            if outcomes and not await _until(self._is_saved, _SAVING):
                raise Unavailable(f"{self._cluster.settings.url} has not stored all outcomes yet.")
            return []
        if missing := [reader for reader in self._readers.values() if reader.is_missing]:
            for reader in missing:
                reader.is_missing = False
            raise QueueMissing(", ".join(reader.spec.name for reader in missing))
        # A catalog that is refused, such as a newer one, may have changed what the queues mean.
        wanted = {} if isinstance(self._trouble, ConfigError) else {d.queue: d for d in credits}
        taken = [d for name, reader in self._readers.items() for d in reader.take(wanted.get(name))]
        if not (outcomes or taken) and (trouble := self._trouble or self._common_refusal()):
            raise trouble.with_traceback(None)
        return taken

    async def extend(self, deliveries: Sequence[Delivery]) -> None:
        readers = [self._readers[queue] for queue in {each.queue for each in deliveries}]
        await asyncio.gather(*(reader.extend(deliveries) for reader in readers))

    async def is_drained(self, horizon: float) -> bool:
        for name, reader in self._readers.items():
            slots = await self._cluster.slots(*self._cluster.layout.topics(reader.spec).consumed)
            standings = await survey(self._cluster, reader.spec, self._catalog.state(name), slots)
            if any(each.has_work(time.time() + horizon) for each in standings.values()):
                return False
        return self._forwarder.is_idle

    async def stop(self) -> None:
        """Leave the groups at once. What still runs stays ours, and others get the rest."""
        if not self._stopped:
            self._stopped = True
            for reader in self._readers.values():
                reader.stop_claiming()
            await _until(self._is_saved, _LAST_COMMIT)
            for reader in self._readers.values():
                reader.leave()
        await _until(self._is_saved, _SAVING * 2)

    async def close(self) -> None:
        try:
            await self.stop()
        finally:
            self._forwarder.cancel()
            if self._watching is not None:
                self._watching.cancel()
            for reader in self._readers.values():
                reader.close()
        leaving = [asyncio.create_task(reader.left()) for reader in self._readers.values()]
        await asyncio.wait(leaving, timeout=_SAVING)

    def _common_refusal(self) -> ConfigError | None:
        """One that spares some queue is only logged, since an error would slow that queue down."""
        refusals = [reader.refusal for reader in self._readers.values()]
        return refusals[0] if refusals and all(refusals) else None

    def _is_saved(self) -> bool:
        return self._forwarder.is_idle and all(each.is_saved for each in self._readers.values())

    async def _watch(self) -> None:
        """It also notices a cluster that is out of reach, of which an idle member says nothing."""
        checked_at = time.monotonic()
        while True:
            await asyncio.sleep(_WATCH_EVERY)
            try:
                await self._catalog.refresh()
                if time.monotonic() - checked_at > 3 * self._cluster.settings.patience:
                    checked_at = time.monotonic()
                    await self._check_topics()
            except Exception as error:
                self._trouble = error
                self._listener.wake()
            else:
                self._trouble = None
                self._check_catalog()

    async def _check_topics(self) -> None:
        for reader in self._readers.values():
            with suppress(ConfigError):  # Its own loops report that, and it stops no other queue.
                await reader.check_topics()

    def _check_catalog(self) -> None:
        for name, reader in self._readers.items():
            state = self._catalog.state(name)
            beginning = state.epoch, state.floors
            if self._beginnings.setdefault(name, beginning) != beginning:
                self._beginnings[name] = beginning
                reader.reopen()
            if state.spec is None:
                reader.is_missing = True
                self._listener.wake()


async def _until(condition: Callable[[], bool], patience: float) -> bool:
    deadline = time.monotonic() + patience
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(0.005)
    return condition()
