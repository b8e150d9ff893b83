"""Sending messages to SQS queues and SNS topics."""

import asyncio
import hashlib
import math
import time
from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from postroad.backends.sqs import codec, layout
from postroad.backends.sqs.aws import AWSDict
from postroad.backends.sqs.codec import INITIAL_STATE, DeliveryState
from postroad.backends.sqs.errors import ResourceMissing
from postroad.backends.sqs.layout import SQSNames
from postroad.backends.sqs.queues import SQSQueues
from postroad.backends.sqs.topics import SNSTopics
from postroad.backends.sqs.topology import SQSTopology
from postroad.core.envelope import Envelope, Outgoing
from postroad.core.errors import ConfigError, InvalidPayload, Unavailable
from postroad.core.specs import EventSpec, QueueSpec

Target = QueueSpec | str
"""A queue, or a topic's ARN."""


class SQSSender:
    """Sends new messages, keeping each key in order. It creates a missing queue or topic."""

    def __init__(
        self, queues: SQSQueues, topics: SNSTopics, topology: SQSTopology, names: SQSNames
    ) -> None:
        self._queues = queues
        self._topics = topics
        self._topology = topology
        self._names = names
        self._targets: dict[QueueSpec | EventSpec, Target] = {}

    async def send(self, messages: Sequence[Outgoing]) -> dict[int, Exception]:
        refused: dict[int, Exception] = {}
        targets = await self._resolve_targets({message.destination for message in messages})
        by_target: dict[Target, dict[int, AWSDict]] = {}
        for index, message in enumerate(messages):
            target = targets[message.destination]
            if isinstance(target, ConfigError):
                refused[index] = target
                continue
            try:
                by_target.setdefault(target, {})[index] = _new_entry(message)
            except (ConfigError, InvalidPayload) as error:
                refused[index] = error
        for errors in await asyncio.gather(*map(self.deliver, by_target, by_target.values())):
            refused |= errors
        if any(isinstance(error, ResourceMissing) for error in refused.values()):
            # A queue or topic was deleted. Forget the targets, so that the next send creates it.
            self._targets.clear()
        for failure in refused.values():
            if isinstance(failure, Unavailable):
                raise failure
        return refused

    async def deliver(self, target: Target, entries: dict[int, AWSDict]) -> dict[int, Exception]:
        """Send entries to one target. Return the errors of those that were not stored, by index.

        One entry of a batch can fail while the next is stored, which would reorder a message group.
        So each round sends at most one entry of each group, and a group stops at its first failure.
        """
        errors: dict[int, Exception] = {}
        failed_groups: dict[object, Exception] = {}
        groups = {index: entry.get("MessageGroupId", index) for index, entry in entries.items()}
        for indexes in _split_into_rounds(groups):
            sendable = [index for index in indexes if groups[index] not in failed_groups]
            results = await self._send_entries(target, [entries[index] for index in sendable])
            failed_groups |= {groups[i]: e for i, e in zip(sendable, results, strict=True) if e}
            errors |= {i: failed_groups[groups[i]] for i in indexes if groups[i] in failed_groups}
        return errors

    async def _resolve_targets(
        self, destinations: set[QueueSpec | EventSpec]
    ) -> dict[QueueSpec | EventSpec, Target | ConfigError]:
        found: dict[QueueSpec | EventSpec, Target | ConfigError] = {}
        for destination in destinations:
            try:
                target = self._targets.get(destination) or await self._ensure_target(destination)
                found[destination] = self._targets[destination] = target
            except ConfigError as error:
                found[destination] = error
        return found

    async def _ensure_target(self, destination: QueueSpec | EventSpec) -> Target:
        if isinstance(destination, EventSpec):
            return await self._topics.ensure(destination.topic, [destination], overwrite=False)
        await self._topology.ensure(destination)
        return destination

    async def _send_entries(self, target: Target, entries: list[AWSDict]) -> list[Exception | None]:
        if isinstance(target, QueueSpec):
            return await self._queues.send(self._names.main(target), entries)
        return await self._topics.publish(target, [codec.for_topic(entry) for entry in entries])


def standard_entry(envelope: Envelope, state: DeliveryState, delay: float) -> AWSDict:
    """Build an entry for a standard queue.

    SQS delays a message by at most 15 minutes. With a longer delay the message carries its due
    time, and a worker that receives it early sends it again.
    """
    due = time.time() + delay if delay > layout.MAX_DELAY else None
    entry = codec.to_entry(envelope, replace(state, due=due))
    return entry | {"DelaySeconds": math.ceil(min(max(delay, 0), layout.MAX_DELAY))}


def fifo_entry(envelope: Envelope, salt: str = "") -> AWSDict:
    """Build an entry for a FIFO queue or topic.

    The deduplication id covers the send time and `salt` as well as the message id. So AWS drops a
    retry of the same send, but accepts another send that reuses the id.
    """
    dedup_id = layout.digest(f"{envelope.id} {envelope.published_at!r} {salt}")
    group = dedup_id if envelope.key is None else codec.group_id(envelope.key)
    return codec.to_entry(envelope) | {"MessageGroupId": group, "MessageDeduplicationId": dedup_id}


def _new_entry(message: Outgoing) -> AWSDict:
    destination, envelope = message.destination, message.envelope
    delay = message.due - time.time() if message.due else 0
    if isinstance(destination, QueueSpec) and not destination.ordered:
        entry = standard_entry(envelope, INITIAL_STATE, delay)
    elif delay > 0:
        raise ConfigError(
            f"{destination.name} is ordered, so SQS cannot delay a message to it. Send it without."
        )
    else:
        # The body is the salt, because a coarse clock can give two sends of one id the same time.
        entry = fifo_entry(envelope, hashlib.sha256(envelope.body).hexdigest())
    codec.check_size(envelope, entry)
    return entry


def _split_into_rounds(groups: dict[int, object]) -> list[list[int]]:
    """Return the indexes of the first entry of each group, then of the second, and so on."""
    rounds: dict[int, list[int]] = {}
    seen: Counter[object] = Counter()
    for index, group in groups.items():
        rounds.setdefault(seen[group], []).append(index)
        seen[group] += 1
    return list(rounds.values())
