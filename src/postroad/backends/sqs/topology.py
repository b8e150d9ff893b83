"""Creating, finding and deleting the queues, topics and subscriptions behind a spec."""

from collections.abc import Collection
from contextlib import suppress

from msgspec.structs import replace

from postroad.backends.sqs import layout, tags
from postroad.backends.sqs.aws import side_by_side
from postroad.backends.sqs.failures import Gone, Refused
from postroad.backends.sqs.layout import Layout
from postroad.backends.sqs.queues import Queues
from postroad.backends.sqs.topics import Topics, admitting
from postroad.core.errors import ConfigError
from postroad.core.specs import Catalog, EventSpec, QueueSpec

_ANY_QUEUE = {
    "MessageRetentionPeriod": str(layout.RETENTION),
    "MaximumMessageSize": str(layout.MAX_MESSAGE_BYTES),
}
_FIFO_QUEUE = {
    "FifoQueue": "true",
    "DeduplicationScope": "messageGroup",
    "FifoThroughputLimit": "perMessageGroupId",
}


class Topology:
    def __init__(self, queues: Queues, topics: Topics, names: Layout) -> None:
        self._queues = queues
        self._topics = topics
        self._names = names

    async def ensure(self, queue: QueueSpec) -> None:
        """For a sender: a queue that exists is left as it is."""
        main = self._names.main(queue)
        if await self._queues.exists(main):
            await self._stored(main)
        else:
            await self.declare(queue)

    async def declare(self, queue: QueueSpec) -> None:
        if queue.start is not None:
            raise ConfigError(
                f"{queue.name} has start=, which needs an event log, and SQS keeps none. Do without"
                " it, or use another broker."
            )
        main = self._names.main(queue)
        with suppress(Gone):
            await self._stored(main)  # To refuse a newer version before anything is changed.
        topics = await self._ensure_topics(queue)
        await self._create(queue, topics)
        present = await self._queues.tags(main)
        if new := tags.missing(tags.of_queue(queue), present, main):
            await self._queues.call("TagQueue", main, Tags=new)
        stored = tags.to_queue(present | new, main) or queue
        while stored.events:
            if set(stored.events) != {event for events in topics.values() for event in events}:
                topics = await self._ensure_topics(stored)
            await self._subscribe(main, topics)
            # Policies and filters are written whole, so repeat if another process added an event.
            subscribed, stored = stored, await self._stored(main) or stored
            if stored == subscribed:
                return

    async def catalog(self) -> Catalog:
        queues = {}
        for name in filter(layout.is_main, await self._queues.names(self._names.prefix)):
            with suppress(Gone):  # It stays listed for a while.
                if queue := await self._stored(name):
                    queues[queue.name] = queue
        subscribed = [event for queue in queues.values() for event in queue.events]
        events = {event.name: event for event in (*subscribed, *await self._topics.events())}
        return Catalog(queues, events)

    async def remove(self, queue: QueueSpec) -> None:
        main = self._names.main(queue)
        with suppress(Gone):
            queue = await self._stored(main) or queue
        for topic in by_topic(queue):
            await self._topics.unsubscribe(topic, main)
        for name in self._names.parts(queue):
            with suppress(Gone):
                await self._queues.call("DeleteQueue", name)

    async def _stored(self, main: str) -> QueueSpec | None:
        return tags.to_queue(await self._queues.tags(main), main)

    async def _ensure_topics(self, queue: QueueSpec) -> dict[str, list[EventSpec]]:
        """The queue's events, by the ARN of their topic."""
        topics = by_topic(queue).items()
        return {await self._topics.ensure(topic, events): events for topic, events in topics}

    async def _create(self, queue: QueueSpec, topic_arns: Collection[str]) -> None:
        main = self._names.main(queue)
        parts = self._names.parts(queue)
        found = await side_by_side(self._queues.exists, parts)
        absent = [name for name, exists in zip(parts, found, strict=True) if not exists]
        if main in absent:
            await self._refuse_other_shape(queue)
        for name in absent:
            attributes = _ANY_QUEUE | (_FIFO_QUEUE if layout.is_fifo(name) else {})
            # From the start, since a later change of policy takes up to a minute to work.
            if name == main and (policy := admitting(topic_arns, main, None)):
                attributes["Policy"] = policy
            try:
                await self._queues.create(
                    name, attributes, tags.of_queue(queue) if name == main else {}
                )
            except Refused:  # Unless another process was first, with other settings.
                if not await self._queues.exists(name):
                    raise

    async def _refuse_other_shape(self, queue: QueueSpec) -> None:
        if await self._queues.exists(self._names.main(replace(queue, ordered=not queue.ordered))):
            was, now = ("without", "with") if queue.ordered else ("with", "without")
            raise ConfigError(
                f"{queue.name} exists {was} key order and is now declared {now} it, but SQS cannot"
                " change the kind of a queue. Deploy the handler under a new name, let the old"
                " queue drain, then `postroad remove` it."
            )

    async def _subscribe(self, main: str, topics: dict[str, list[EventSpec]]) -> None:
        present = (await self._queues.attributes(main, "Policy")).get("Policy")
        if policy := admitting(topics, main, present):
            await self._queues.call("SetQueueAttributes", main, Attributes={"Policy": policy})
        for arn, events in topics.items():
            await self._topics.subscribe(arn, main, [event.name for event in events])


def by_topic(queue: QueueSpec) -> dict[str, list[EventSpec]]:
    grouped: dict[str, list[EventSpec]] = {}
    for event in queue.events:
        grouped.setdefault(event.topic, []).append(event)
    return grouped
