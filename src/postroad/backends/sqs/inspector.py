"""Queue figures, dead letters, and deleting."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress

from postroad.backends.sqs.aws import side_by_side
from postroad.backends.sqs.browser import Browser
from postroad.backends.sqs.checkup import Checkup
from postroad.backends.sqs.codec import FRESH
from postroad.backends.sqs.courier import Courier, delayed_entry, grouped_entry
from postroad.backends.sqs.failures import Gone
from postroad.backends.sqs.layout import Layout
from postroad.backends.sqs.queues import Queues
from postroad.backends.sqs.tally import tally
from postroad.backends.sqs.topics import Topics
from postroad.backends.sqs.topology import Topology
from postroad.core.envelope import DeadLetter, Envelope
from postroad.core.errors import ConfigError
from postroad.core.specs import Catalog, QueueSpec
from postroad.ports.broker import Finding, Inspector, QueueStats


class SQSInspector(Inspector):
    def __init__(
        self, queues: Queues, topics: Topics, topology: Topology, courier: Courier, names: Layout
    ) -> None:
        self._queues = queues
        self._topics = topics
        self._topology = topology
        self._courier = courier
        self._names = names

    async def catalog(self) -> Catalog:
        return await self._topology.catalog()

    async def stats(self, queues: Sequence[QueueSpec]) -> list[QueueStats]:
        return await side_by_side(self._measure, queues)

    async def check_health(self) -> list[Finding]:
        checkup = Checkup(self._queues, self._names, self._topics, await self._topics.arns())
        queues = (await self.catalog()).queues.values()
        return [finding for queue in queues async for finding in checkup.examine(queue)]

    def dead_letters(self, queue: QueueSpec) -> AsyncGenerator[list[DeadLetter], None]:
        return Browser(self._queues, self._names.dead(queue)).pages()

    async def redrive(self, queue: QueueSpec, letters: Sequence[DeadLetter]) -> int:
        entries = [
            # Under a token of its own, or a FIFO queue would drop it as a repeat of its first send.
            grouped_entry(letter.envelope, letter.receipt.message_id)
            if queue.ordered
            else delayed_entry(letter.envelope, FRESH, 0)
            for letter in letters
        ]
        refused = await self._courier.deliver(queue, dict(enumerate(entries)))
        await self.discard(queue, [each for at, each in enumerate(letters) if at not in refused])
        for error in refused.values():
            raise error
        return len(letters)

    async def discard(self, queue: QueueSpec, letters: Sequence[DeadLetter]) -> int:
        if letters:
            await letters[0].receipt.browser.delete([each.receipt.message_id for each in letters])
        return len(letters)

    def read_log(
        self, queue: QueueSpec, since: float, until: float
    ) -> AsyncGenerator[list[Envelope], None]:
        raise ConfigError(
            f"SQS keeps no event log to replay {queue.name} from. Use another broker."
        )

    async def purge(self, queue: QueueSpec) -> AsyncGenerator[int, None]:
        found = await tally(self._queues, self._names, queue)
        # Originals first: without its ticket, one would hold its key for hours.
        for name in reversed(self._names.live(queue)):
            with suppress(Gone):
                await self._queues.call("PurgeQueue", name)
        yield found.ready + found.unacked + found.delayed

    async def remove(self, queue: QueueSpec) -> None:
        await self._topology.remove(queue)

    async def _measure(self, queue: QueueSpec) -> QueueStats:
        found = await tally(self._queues, self._names, queue)
        return QueueStats(
            queue.name,
            ready=found.ready,
            unacked=found.unacked,
            delayed=found.delayed,
            dead=sum(await self._queues.count(self._names.dead(queue))),
            consumers=None,
            oldest_age=None,
        )
