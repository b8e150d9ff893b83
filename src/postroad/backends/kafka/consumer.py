"""The consumer port for Kafka. It runs one `KafkaQueueConsumer` for each of a worker's queues."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from postroad.backends.kafka.catalog import KafkaCatalog, Offsets
from postroad.backends.kafka.cluster import Cluster
from postroad.backends.kafka.member import check_sessions
from postroad.backends.kafka.progress import read_progress
from postroad.backends.kafka.queue_consumer import KafkaQueueConsumer
from postroad.backends.kafka.router import KafkaRouter
from postroad.backends.shared.republisher import Republisher
from postroad.core.envelope import Delivery
from postroad.core.errors import ConfigError, QueueMissing, Unavailable
from postroad.core.log import log
from postroad.core.outcomes import Outcome
from postroad.ports.broker import Consumer, ConsumerListener, ConsumerSpec, Credit
from postroad.runtime.loops import SupervisedLoop, spawn

_WATCH_INTERVAL = 1.0
_BACKUP_INTERVAL = 300.0
"""How often commits are copied to the backup.

This much work can run again if a queue's last worker is killed and its commits then expire.
"""
_LAST_COMMIT_TIMEOUT = 0.25
"""How long a stop waits for its last commit.

That commit only corrects the group's lag, because lease reports store the same outcomes.
"""
_SAVE_TIMEOUT = 0.5
"""How long one call waits for outcomes to be stored. Leases are not renewed meanwhile."""


class KafkaConsumer(Consumer):
    """Passes a worker's calls on to its queues' consumers, and watches the catalog for them."""

    def __init__(
        self,
        cluster: Cluster,
        catalog: KafkaCatalog,
        router: KafkaRouter,
        specs: Sequence[ConsumerSpec],
        listener: ConsumerListener,
    ) -> None:
        self._cluster = cluster
        self._catalog = catalog
        self._specs = specs
        self._listener = listener
        self._republisher = Republisher(router.send)
        republish = self._republisher.publish
        self._queues = {
            each.spec.name: KafkaQueueConsumer(cluster, catalog, republish, each, listener)
            for each in specs
        }
        self._seen_starts: dict[str, tuple[int, Offsets]] = {}
        """Each queue's epoch and purge offsets, as they were last seen in the catalog."""
        self._watcher = SupervisedLoop("Watching the Kafka catalog", self._watch)
        self._backup_loop = SupervisedLoop("Backing up Kafka commits", self._back_up)
        self._can_back_up = True
        self._topics_checked_at = time.monotonic()
        self._watch_error: Exception | None = None
        """Why the last check of the catalog failed. The worker's next idle call raises it."""
        self._stopped = False

    async def settle_and_fetch(
        self, outcomes: Sequence[Outcome], credits: Sequence[Credit]
    ) -> list[Delivery]:
        # The queues are only sure to have been declared by the time of the first call.
        if not self._seen_starts:
            self._check_catalog()
            self._watcher.wake()
            self._backup_loop.wake()
            spawn("Checking the groups' sessions", check_sessions(self._cluster, self._specs))
        for outcome in outcomes:
            self._queues[outcome.delivery.queue].in_flight.settle(outcome)
        if self._stopped:
            if outcomes and not await _until(self._is_saved, _SAVE_TIMEOUT):
                raise Unavailable(f"{self._cluster.settings.url} has not stored all outcomes yet.")
            return []
        if missing := [queue for queue in self._queues.values() if queue.is_missing]:
            for queue in missing:
                queue.is_missing = False
            raise QueueMissing(*(queue.spec.name for queue in missing))
        # Nothing is delivered while the catalog cannot be used. A catalog from a newer release, for
        # example, may have changed what the queues mean.
        wanted = {} if isinstance(self._watch_error, ConfigError) else {c.queue: c for c in credits}
        taken = [d for name, queue in self._queues.items() for d in queue.take(wanted.get(name))]
        if not (outcomes or taken) and (error := self._watch_error or self._common_config_error()):
            raise error.with_traceback(None)
        return taken

    def has_more(self, queue: str) -> bool:
        return self._queues[queue].has_more()

    async def extend(self, deliveries: Sequence[Delivery]) -> None:
        queues = [self._queues[name] for name in {each.queue for each in deliveries}]
        await asyncio.gather(*(queue.extend(deliveries) for queue in queues))

    async def is_drained(self, horizon: float) -> bool:
        for queue in self._queues.values():
            progress = await read_progress(self._cluster, self._catalog, queue.spec)
            if any(each.has_work(time.time() + horizon) for each in progress.values()):
                return False
            # Expired records are logged when their partition is opened, so a burst waits for that.
            if queue.awaits_partitions and any(each.expired for each in progress.values()):
                return False
        return self._republisher.is_idle

    async def stop(self) -> None:
        """Leave the groups. Running messages stay with this worker, and others get the rest."""
        if not self._stopped:
            self._stopped = True
            for queue in self._queues.values():
                queue.stop_claiming()
            await _until(self._is_saved, _LAST_COMMIT_TIMEOUT)
            for queue in self._queues.values():
                queue.leave()
            self._backup_loop.wake()
        await _until(self._is_saved, _SAVE_TIMEOUT * 2)

    async def close(self) -> None:
        try:
            await self.stop()
        finally:
            self._republisher.cancel()
            self._watcher.cancel()
            for queue in self._queues.values():
                queue.close()
        try:
            with suppress(TimeoutError, Unavailable):
                async with asyncio.timeout(_SAVE_TIMEOUT):
                    if self._can_back_up:
                        await self._back_up()
                    for queue in self._queues.values():
                        await queue.wait_until_left()
        finally:
            # This comes last, because cancelling a write would make the producer reconnect.
            self._backup_loop.cancel()

    def _common_config_error(self) -> ConfigError | None:
        """A configuration error, if every queue is stopped by one.

        While some queue still works, such errors are only logged. Raising them would make the
        worker back off, and slow that queue down.
        """
        errors = [queue.config_error for queue in self._queues.values()]
        return errors[0] if errors and all(errors) else None

    def _is_saved(self) -> bool:
        return self._republisher.is_idle and all(each.is_saved for each in self._queues.values())

    async def _watch(self) -> float:
        """Refresh the catalog. This also detects an outage, which idle members do not report."""
        try:
            await self._catalog.refresh()
            if time.monotonic() - self._topics_checked_at > 3 * self._cluster.settings.timeout:
                self._topics_checked_at = time.monotonic()
                await self._check_topics()
        except Exception as error:
            self._watch_error = error
            self._listener.wake()
        else:
            self._watch_error = None
            self._check_catalog()
        return _WATCH_INTERVAL

    async def _back_up(self) -> float:
        try:
            await self._catalog.backup.create()
            were_changed = [await queue.back_up() for queue in self._queues.values()]
        except ConfigError as error:
            if self._can_back_up:
                log.warning(
                    "Commits are not backed up, so handled messages can run again after a week"
                    " without workers. %s",
                    error,
                )
            self._can_back_up = False
            return _BACKUP_INTERVAL
        self._can_back_up = True
        return _BACKUP_INTERVAL if any(were_changed) else _WATCH_INTERVAL

    async def _check_topics(self) -> None:
        for queue in self._queues.values():
            # The queue's own loops report such an error, and it must not stop other queues.
            with suppress(ConfigError):
                await queue.check_topics()

    def _check_catalog(self) -> None:
        """React to queues that have been purged or removed since the last check."""
        for name, queue in self._queues.items():
            state = self._catalog.state(name)
            seen_epoch, seen_floors = self._seen_starts.get(name, (state.epoch, state.floors))
            self._seen_starts[name] = state.epoch, state.floors
            if (seen_epoch, seen_floors) != (state.epoch, state.floors):
                queue.reopen()
            # A removed queue may have been declared again since, so its epoch is checked too.
            # If its deleted topics were noticed first, it is reported twice, which does no harm.
            if state.spec is None or state.epoch != seen_epoch:
                queue.is_missing = True
                self._listener.wake()


async def _until(condition: Callable[[], bool], timeout: float) -> bool:
    deadline = time.monotonic() + timeout
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(0.005)
    return condition()
