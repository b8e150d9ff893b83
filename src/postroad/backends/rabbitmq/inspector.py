"""Queue figures, dead letters, the log, and deleting."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from postroad.backends.rabbitmq import layout
from postroad.backends.rabbitmq.browser import Taken, browse
from postroad.backends.rabbitmq.catalog import StoredCatalog
from postroad.backends.rabbitmq.checkup import check, unrouted
from postroad.backends.rabbitmq.codec import to_dead_letter
from postroad.backends.rabbitmq.courier import Courier, consign
from postroad.backends.rabbitmq.eventlog import EventLog
from postroad.backends.rabbitmq.link import Line
from postroad.backends.rabbitmq.management import Management
from postroad.backends.rabbitmq.topology import Topology
from postroad.core.envelope import DeadLetter, Envelope
from postroad.core.specs import Catalog, QueueSpec
from postroad.ports.broker import Finding, Inspector, QueueStats


class RabbitMQInspector(Inspector):
    def __init__(
        self,
        line: Line,
        catalog: StoredCatalog,
        log: EventLog,
        topology: Topology,
        courier: Courier,
    ) -> None:
        self._line = line
        self._catalog = catalog
        self._log = log
        self._topology = topology
        self._courier = courier
        self._management = Management(line.address)

    async def catalog(self) -> Catalog:
        contents = await self._catalog.read()
        return Catalog(dict(contents.queues), dict(contents.events))

    async def stats(self, queues: Sequence[QueueSpec]) -> list[QueueStats]:
        unacked = await self._management.unacked()
        return [await self._measure(queue, unacked) for queue in queues]

    async def check_health(self) -> list[Finding]:
        findings = await check(self._management, sorted((await self._catalog.read()).queues))
        if count := await self._line.ready_in(layout.UNROUTED):
            findings.append(unrouted(count))
        return findings

    async def dead_letters(self, queue: QueueSpec) -> AsyncGenerator[list[DeadLetter], None]:
        async with aclosing(browse(self._line, layout.dead(queue.name))) as pages:
            async for page in pages:
                yield [to_dead_letter(taken.message, queue, receipt=taken) for taken in page]

    async def redrive(self, queue: QueueSpec, letters: Sequence[DeadLetter]) -> int:
        refused = await self._courier.send([consign(letter.envelope, queue) for letter in letters])
        await _delete([each.receipt for at, each in enumerate(letters) if at not in refused])
        for error in refused.values():
            raise error
        return len(letters)

    async def discard(self, queue: QueueSpec, letters: Sequence[DeadLetter]) -> int:
        return await _delete([letter.receipt for letter in letters])

    def read_log(
        self, queue: QueueSpec, since: float, until: float
    ) -> AsyncGenerator[list[Envelope], None]:
        return self._log.read(queue, since, until)

    async def purge(self, queue: QueueSpec) -> AsyncGenerator[int, None]:
        # From the highest tier down, the way that messages move, so that none slips past.
        for level in reversed(range((await self._catalog.read()).tiers)):
            async for count in self._purge_delays(layout.tier(level), queue):
                yield count
        for history in self._histories(queue):
            # Deleted, not emptied: workers go on to live events at its last message or its end.
            deleted = await self._line.ask("queue_delete", history)
            yield max(deleted.message_count - 1, 0)
        for name in (queue.name, *layout.partitions(queue)):
            if await self._line.look_up(name):
                yield (await self._line.ask("queue_purge", name)).message_count

    async def remove(self, queue: QueueSpec) -> None:
        for level in reversed(range((await self._catalog.read()).tiers)):
            async for _ in self._purge_delays(layout.tier(level), queue):
                pass
        await self._topology.remove(queue)

    async def _measure(self, queue: QueueSpec, unacked: dict[str, int] | None) -> QueueStats:
        parts = [*layout.partitions(queue), *self._histories(queue)]
        found = await self._line.look_up(queue.name)
        ready, consumers = (found.message_count, found.consumer_count) if found else (0, 0)
        held = None if unacked is None else sum(unacked.get(q, 0) for q in (queue.name, *parts))
        return QueueStats(
            queue.name,
            ready=ready + sum([await self._line.ready_in(part) for part in parts]),
            unacked=held,
            delayed=None,
            dead=await self._line.ready_in(layout.dead(queue.name)),
            # RabbitMQ counts only the active one of an ordered queue's consumers.
            consumers=None if queue.ordered and consumers else consumers,
            oldest_age=None,
        )

    def _histories(self, queue: QueueSpec) -> list[str]:
        known = self._catalog.contents
        stored = known.queues.get(queue.name, queue)
        return [history for history in layout.histories(stored) if history in known.histories]

    async def _purge_delays(self, tier: str, queue: QueueSpec) -> AsyncGenerator[int, None]:
        def is_ours(taken: Taken) -> bool:
            return layout.destination_in(taken.message.method.routing_key) == queue.name

        if await self._line.ready_in(tier):
            async with aclosing(browse(self._line, tier)) as pages:
                async for page in pages:
                    yield await _delete(list(filter(is_ours, page)))


async def _delete(messages: list[Taken]) -> int:
    """They are all of one browse, so of one channel."""
    for taken in messages:
        taken.delete()
    if messages:
        await messages[0].channel.ping()
    return len(messages)
