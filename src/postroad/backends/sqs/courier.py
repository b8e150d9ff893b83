"""Sending new messages to queues and topics, in order where they have a key."""

import asyncio
import hashlib
import math
import time
from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from postroad.backends.sqs import codec, layout
from postroad.backends.sqs.aws import Record
from postroad.backends.sqs.codec import FRESH, Progress
from postroad.backends.sqs.failures import Gone
from postroad.backends.sqs.layout import Layout
from postroad.backends.sqs.queues import Queues
from postroad.backends.sqs.topics import Topics
from postroad.backends.sqs.topology import Topology
from postroad.core.envelope import Envelope, Outgoing
from postroad.core.errors import ConfigError, InvalidPayload, Unavailable
from postroad.core.specs import EventSpec, QueueSpec

Target = QueueSpec | str
"""A queue, or a topic's ARN."""


class Courier:
    def __init__(self, queues: Queues, topics: Topics, topology: Topology, names: Layout) -> None:
        self._queues = queues
        self._topics = topics
        self._topology = topology
        self._names = names
        self._targets: dict[QueueSpec | EventSpec, Target] = {}

    async def send(self, messages: Sequence[Outgoing]) -> dict[int, Exception]:
        refused: dict[int, Exception] = {}
        targets = await self._find({message.destination for message in messages})
        loads: dict[Target, dict[int, Record]] = {}
        for at, message in enumerate(messages):
            target = targets[message.destination]
            if isinstance(target, ConfigError):
                refused[at] = target
                continue
            try:
                loads.setdefault(target, {})[at] = _new_entry(message)
            except (ConfigError, InvalidPayload) as error:
                refused[at] = error
        for errors in await asyncio.gather(*map(self.deliver, loads, loads.values())):
            refused |= errors
        if any(isinstance(error, Gone) for error in refused.values()):
            self._targets.clear()  # So that the next try creates it again.
        for failure in refused.values():
            if isinstance(failure, Unavailable):
                raise failure
        return refused

    async def deliver(self, target: Target, entries: dict[int, Record]) -> dict[int, Exception]:
        """Return the errors of the entries that were not stored.

        One entry of a batch can fail while the next is stored. So a group's entries go in
        successive rounds, and none follows one that failed.
        """
        errors: dict[int, Exception] = {}
        broken: dict[object, Exception] = {}
        groups = {at: entry.get("MessageGroupId", at) for at, entry in entries.items()}
        for turn in _rounds(groups):
            going = [at for at in turn if groups[at] not in broken]
            answers = await self._transmit(target, [entries[at] for at in going])
            broken |= {groups[at]: error for at, error in zip(going, answers, strict=True) if error}
            errors |= {at: broken[groups[at]] for at in turn if groups[at] in broken}
        return errors

    async def _find(
        self, destinations: set[QueueSpec | EventSpec]
    ) -> dict[QueueSpec | EventSpec, Target | ConfigError]:
        found: dict[QueueSpec | EventSpec, Target | ConfigError] = {}
        for each in destinations:
            try:
                target = self._targets.get(each) or await self._make(each)
                found[each] = self._targets[each] = target
            except ConfigError as error:
                found[each] = error
        return found

    async def _make(self, destination: QueueSpec | EventSpec) -> Target:
        if isinstance(destination, EventSpec):
            return await self._topics.ensure(destination.topic, [destination])
        await self._topology.ensure(destination)
        return destination

    async def _transmit(self, target: Target, entries: list[Record]) -> list[Exception | None]:
        if isinstance(target, QueueSpec):
            return await self._queues.send(self._names.main(target), entries)
        for entry in entries:
            entry["Message"] = entry.pop("MessageBody")
        return await self._topics.publish(target, entries)


def delayed_entry(envelope: Envelope, progress: Progress, delay: float) -> Record:
    """For a standard queue. A delay beyond SQS's own is waited out in hops."""
    due = time.time() + delay if delay > layout.MAX_DELAY else None
    entry = codec.to_entry(envelope, replace(progress, due=due))
    return entry | {"DelaySeconds": math.ceil(min(max(delay, 0), layout.MAX_DELAY))}


def grouped_entry(envelope: Envelope, occasion: str = "") -> Record:
    """For a FIFO queue or topic, which drops a repeat of one send but not a reused id."""
    token = layout.digest(f"{envelope.id} {envelope.published_at!r} {occasion}")
    group = token if envelope.key is None else codec.group_of(envelope.key)
    return codec.to_entry(envelope) | {"MessageGroupId": group, "MessageDeduplicationId": token}


def _new_entry(message: Outgoing) -> Record:
    destination, envelope = message.destination, message.envelope
    delay = message.due - time.time() if message.due else 0
    if isinstance(destination, QueueSpec) and not destination.ordered:
        entry = delayed_entry(envelope, FRESH, delay)
    elif delay > 0:
        raise ConfigError(
            f"{destination.name} is ordered, so SQS cannot delay a message to it. Send it without."
        )
    else:  # With the body, since a coarse clock gives two sends under one id the same time.
        entry = grouped_entry(envelope, hashlib.sha256(envelope.body).hexdigest())
    codec.check_size(envelope, entry)
    return entry


def _rounds(groups: dict[int, object]) -> list[list[int]]:
    """The first of each group, then the second of each, and so on."""
    rounds: dict[int, list[int]] = {}
    seen: Counter[object] = Counter()
    for at, group in groups.items():
        rounds.setdefault(seen[group], []).append(at)
        seen[group] += 1
    return list(rounds.values())
