"""Creating, finding and deleting the queues, topics and subscriptions behind a spec."""

import time
from collections.abc import Collection, Sequence
from contextlib import suppress

from msgspec.structs import replace

from postroad.backends.shared.records import merged
from postroad.backends.sqs import layout, tags
from postroad.backends.sqs.aws import map_concurrently
from postroad.backends.sqs.errors import RequestRefused, ResourceMissing
from postroad.backends.sqs.layout import SQSNames
from postroad.backends.sqs.queues import SQSQueues
from postroad.backends.sqs.topics import SNSTopics, policy_allowing, subscription_fault
from postroad.core.errors import ConfigError
from postroad.core.specs import Catalog, EventSpec, QueueSpec

_QUEUE_ATTRIBUTES = {
    "MessageRetentionPeriod": str(layout.RETENTION),
    "MaximumMessageSize": str(layout.MAX_MESSAGE_BYTES),
}
_FIFO_ATTRIBUTES = {
    "FifoQueue": "true",
    "DeduplicationScope": "messageGroup",
    "FifoThroughputLimit": "perMessageGroupId",
}
_RECHECK_AFTER = 60.0
"""A change to tags or attributes can take this many seconds to show in every read."""


class SQSTopology:
    """Manages the AWS resources that make up each Postroad queue."""

    def __init__(self, queues: SQSQueues, topics: SNSTopics, names: SQSNames) -> None:
        self._queues = queues
        self._topics = topics
        self._names = names
        self._changed: dict[QueueSpec, float] = {}
        """The subscriptions that this process has changed, with the monotonic time of each."""

    async def ensure(self, queue: QueueSpec) -> None:
        """Declare the queue only if it is missing. A sender must not change an existing queue."""
        main = self._names.main(queue)
        if await self._queues.exists(main):
            await self._read_spec(main)  # This refuses a queue of a newer format.
        else:
            await self._declare([queue], overwrite=False)

    async def declare(self, queues: Sequence[QueueSpec], *, by_sender: bool) -> None:
        for queue in queues:
            if queue.start is not None:
                raise ConfigError(
                    f"{queue.name} has start=, which needs an event log, and SQS keeps none. Do"
                    " without it, or use another broker."
                )
        if by_sender:
            queues = await self._incomplete(await map_concurrently(self._as_it_exists, queues))
        await self._declare(queues, overwrite=not by_sender)

    async def recheck_changes(self) -> None:
        """Check each changed subscription once more, when AWS's reads have caught up."""
        for queue, changed_at in list(self._changed.items()):
            if time.monotonic() > changed_at + _RECHECK_AFTER:
                with suppress(ResourceMissing):
                    await self._recheck(queue, always=True)
                if self._changed.get(queue) == changed_at:
                    del self._changed[queue]

    async def catalog(self) -> Catalog:
        queues = {}
        for name in filter(layout.is_main, await self._queues.names(self._names.prefix)):
            # A deleted queue stays in the listing for a while.
            with suppress(ResourceMissing):
                if queue := await self._read_spec(name):
                    queues[queue.name] = queue
        subscribed = [event for queue in queues.values() for event in queue.events]
        events = {event.name: event for event in (*subscribed, *await self._topics.events())}
        return Catalog(queues, events)

    async def remove(self, queue: QueueSpec) -> None:
        main = self._names.main(queue)
        with suppress(ResourceMissing):
            queue = await self._read_spec(main) or queue
        for topic in events_by_topic(queue):
            await self._topics.unsubscribe(topic, main)
        for name in self._names.all_queues(queue):
            with suppress(ResourceMissing):
                await self._queues.call("DeleteQueue", name)

    async def _read_spec(self, main: str) -> QueueSpec | None:
        """Read a queue's spec from its tags. Raises `ConfigError` if their format is too new."""
        return tags.to_queue(await self._queues.tags(main), main)

    async def _read_tags(self, queue: QueueSpec) -> dict[str, str] | None:
        """Return None if the queue is missing. Raises `ConfigError` if its format is too new."""
        main = self._names.main(queue)
        try:
            found = await self._queues.tags(main)
        except ResourceMissing:
            return None
        tags.to_queue(found, main)
        return found

    async def _as_it_exists(self, queue: QueueSpec) -> QueueSpec:
        """Give a subscription the key order of its existing queue, whatever the sender declares."""
        if not queue.events or await self._queues.exists(self._names.main(queue)):
            return queue
        other = replace(queue, ordered=not queue.ordered)
        return other if await self._queues.exists(self._names.main(other)) else queue

    async def _incomplete(self, queues: Sequence[QueueSpec]) -> list[QueueSpec]:
        """Return the queues that need declaring: all but subscriptions that get all their events.

        Every process does this at its first publish. It reads no tags, because AWS allows an
        account only a few tag requests a second.
        """
        arns = {topic: await self._topics.create(topic) for topic in events_by_topic(*queues)}
        subscribers = {arn: await self._topics.subscribers(arn) for arn in arns.values()}

        async def is_complete(queue: QueueSpec) -> bool:
            main = self._names.main(queue)
            try:
                policy = (await self._queues.attributes(main, "Policy")).get("Policy", "")
            except ResourceMissing:
                return False
            for topic, events in events_by_topic(queue).items():
                arn = arns[topic]
                subscription = await self._topics.subscription(arn, main, subscribers[arn])
                if subscription_fault(arn, main, events, subscription, policy):
                    return False
            return bool(queue.events)

        complete = await map_concurrently(is_complete, queues)
        return [queue for queue, is_so in zip(queues, complete, strict=True) if not is_so]

    async def _declare(self, queues: Sequence[QueueSpec], *, overwrite: bool) -> None:
        """Create and subscribe the queues. Specs that are stored change only with `overwrite`."""
        # The tags are read first, to refuse a queue of a newer format before anything is changed.
        found = dict(zip(queues, await map_concurrently(self._read_tags, queues), strict=True))
        arns = {
            topic: await self._topics.ensure(topic, events, overwrite=overwrite)
            for topic, events in events_by_topic(*queues).items()
        }

        async def declare_one(queue: QueueSpec) -> None:
            main = self._names.main(queue)
            await self._create(queue, [arns[topic] for topic in events_by_topic(queue)])
            # Another process may have created the queue first, with other tags.
            current = found[queue] or await self._queues.tags(main)
            select = tags.changed if overwrite else tags.missing
            if new := select(tags.of_queue(queue), current, main):
                await self._queues.call("TagQueue", main, Tags=new)
            stored = tags.to_queue(current | new, main) or queue
            if stored.events and await self._subscribe(stored, arns):
                await self._recheck(stored)

        await map_concurrently(declare_one, queues)

    async def _create(self, queue: QueueSpec, topic_arns: Collection[str]) -> None:
        main = self._names.main(queue)
        names = self._names.all_queues(queue)
        found = await map_concurrently(self._queues.exists, names)
        absent = [name for name, exists in zip(names, found, strict=True) if not exists]
        if main in absent:
            await self._refuse_order_change(queue)
        for name in absent:
            attributes = _QUEUE_ATTRIBUTES | (_FIFO_ATTRIBUTES if layout.is_fifo(name) else {})
            # Set the policy at creation, because a later change takes up to a minute to apply.
            if name == main and (policy := policy_allowing(topic_arns, main, None)):
                attributes["Policy"] = policy
            try:
                await self._queues.create(
                    name, attributes, tags.of_queue(queue) if name == main else {}
                )
            except RequestRefused:
                # Another process may have just created the queue, with other settings.
                if not await self._queues.exists(name):
                    raise

    async def _refuse_order_change(self, queue: QueueSpec) -> None:
        if await self._queues.exists(self._names.main(replace(queue, ordered=not queue.ordered))):
            was, now = ("without", "with") if queue.ordered else ("with", "without")
            raise ConfigError(
                f"{queue.name} exists {was} key order and is now declared {now} it, but SQS cannot"
                " change the kind of a queue. Deploy the handler under a new name, let the old"
                " queue drain, then `postroad remove` it."
            )

    async def _recheck(self, queue: QueueSpec, *, always: bool = False) -> None:
        """Subscribe again if the queue's tags show new events. With `always`, do so in any case.

        Policies and filters are overwritten whole, so two processes that add events at the same
        time can undo each other's change.
        """
        stored = merged(queue, await self._read_spec(self._names.main(queue)) or queue)
        if always or len(stored.events) > len(queue.events):
            await self._subscribe(stored, {})

    async def _subscribe(self, queue: QueueSpec, known_arns: dict[str, str]) -> bool:
        """Let the queue's topics send it its events. Return whether anything was changed."""
        main = self._names.main(queue)
        topics = {
            known_arns.get(topic) or await self._topics.create(topic): events
            for topic, events in events_by_topic(queue).items()
        }
        current = (await self._queues.attributes(main, "Policy")).get("Policy")
        if policy := policy_allowing(topics, main, current):
            await self._queues.call("SetQueueAttributes", main, Attributes={"Policy": policy})
        is_changed = policy is not None
        for arn, events in topics.items():
            is_changed |= await self._topics.subscribe(arn, main, [event.name for event in events])
        if is_changed:
            self._changed[queue] = time.monotonic()
        return is_changed


def events_by_topic(*queues: QueueSpec) -> dict[str, list[EventSpec]]:
    grouped: dict[str, list[EventSpec]] = {}
    for event in dict.fromkeys(event for queue in queues for event in queue.events):
        grouped.setdefault(event.topic, []).append(event)
    return grouped
