"""The SQS implementation of the `Inspector` port: statistics, dead letters, purge and remove."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress

from postroad.backends.sqs.aws import map_concurrently
from postroad.backends.sqs.codec import INITIAL_STATE
from postroad.backends.sqs.dead_letters import DeadLetterScan
from postroad.backends.sqs.errors import ResourceMissing
from postroad.backends.sqs.health import SQSHealthChecks
from postroad.backends.sqs.layout import SQSNames
from postroad.backends.sqs.queues import SQSQueues, measure_depth
from postroad.backends.sqs.sender import SQSSender, fifo_entry, standard_entry
from postroad.backends.sqs.topics import SNSTopics
from postroad.backends.sqs.topology import SQSTopology
from postroad.core.envelope import Envelope, StoredLetter
from postroad.core.errors import ConfigError
from postroad.core.specs import Catalog, QueueSpec
from postroad.ports.broker import (
    Finding,
    Inspector,
    Lookup,
    QueueStats,
)


class SQSInspector(Inspector):
    def __init__(
        self,
        queues: SQSQueues,
        topics: SNSTopics,
        topology: SQSTopology,
        sender: SQSSender,
        names: SQSNames,
    ) -> None:
        self._queues = queues
        self._topics = topics
        self._topology = topology
        self._sender = sender
        self._names = names

    async def catalog(self) -> Catalog:
        return await self._topology.catalog()

    async def existing(self, queues: Sequence[QueueSpec]) -> list[str]:
        found = await map_concurrently(self._queues.exists, list(map(self._names.main, queues)))
        return [queue.name for queue, exists in zip(queues, found, strict=True) if exists]

    async def stats(self, queues: Sequence[QueueSpec]) -> list[QueueStats]:
        return await map_concurrently(self._queue_stats, queues)

    async def check_health(self) -> list[Finding]:
        queues = (await self.catalog()).queues.values()
        arns = await self._topics.arns() if any(queue.events for queue in queues) else {}
        checks = SQSHealthChecks(self._queues, self._names, self._topics, arns)
        return [finding for queue in queues async for finding in checks.check(queue)]

    def dead_letters(
        self, queue: QueueSpec, lookup: Lookup | None = None
    ) -> AsyncGenerator[list[StoredLetter], None]:
        return DeadLetterScan(self._queues, self._names.dead(queue)).pages()

    async def redrive(self, queue: QueueSpec, letters: Sequence[StoredLetter]) -> int:
        entries = [
            # The dead letter's SQS id gives it a new deduplication id. Without one, a FIFO queue
            # would drop it as a duplicate of the first send.
            fifo_entry(letter.envelope, letter.receipt.message_id)
            if queue.ordered
            else standard_entry(letter.envelope, INITIAL_STATE, 0)
            for letter in letters
        ]
        refused = await self._sender.deliver(queue, dict(enumerate(entries)))
        await self.discard(
            queue, [each for index, each in enumerate(letters) if index not in refused]
        )
        for error in refused.values():
            raise error
        return len(letters)

    async def discard(self, queue: QueueSpec, letters: Sequence[StoredLetter]) -> int:
        if letters:
            await letters[0].receipt.scan.delete([each.receipt.message_id for each in letters])
        return len(letters)

    def read_log(
        self, queue: QueueSpec, since: float, until: float
    ) -> AsyncGenerator[list[Envelope], None]:
        raise ConfigError(
            f"SQS keeps no event log to replay {queue.name} from. Use another broker."
        )

    async def purge(self, queue: QueueSpec) -> AsyncGenerator[int, None]:
        depth = await measure_depth(self._queues, self._names, queue)
        # Purge the main queue first. An original whose retry copy is gone would block its key for
        # hours.
        for name in reversed(self._names.consumed(queue)):
            with suppress(ResourceMissing):
                await self._queues.call("PurgeQueue", name)
        yield depth.ready + depth.unacked + depth.delayed

    async def remove(self, queue: QueueSpec) -> None:
        await self._topology.remove(queue)

    async def _queue_stats(self, queue: QueueSpec) -> QueueStats:
        depth = await measure_depth(self._queues, self._names, queue)
        return QueueStats(
            queue.name,
            ready=depth.ready,
            unacked=depth.unacked,
            delayed=depth.delayed,
            dead=sum(await self._queues.count(self._names.dead(queue))),
            consumers=None,
            oldest_age=None,
        )
