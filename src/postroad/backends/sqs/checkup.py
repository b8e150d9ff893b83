"""Settings that were changed behind Postroad's back, and that cost a guarantee."""

import json
from collections.abc import AsyncIterator, Iterator
from functools import partial

from postroad.backends.sqs import layout
from postroad.backends.sqs.codec import NAME
from postroad.backends.sqs.failures import Gone
from postroad.backends.sqs.layout import Layout
from postroad.backends.sqs.queues import Queues
from postroad.backends.sqs.topics import Topics
from postroad.backends.sqs.topology import by_topic
from postroad.core.specs import QueueSpec
from postroad.ports.broker import Finding

_RESTART = "Start a worker of the queue, which sets it up again."
_CROWDED = 100_000
"""Near the 120,000 messages that SQS lets be in flight, and that a FIFO queue looks ahead."""


class Checkup:
    def __init__(self, queues: Queues, names: Layout, topics: Topics, arns: dict[str, str]) -> None:
        self._queues = queues
        self._names = names
        self._topics = topics
        self._arns = arns

    async def examine(self, queue: QueueSpec) -> AsyncIterator[Finding]:
        policy = ""
        for name in self._names.parts(queue):
            try:
                attributes = await self._queues.attributes(name, "All")
            except Gone:
                what = "Failed messages have nowhere to go."
                evidence = f"{name} does not exist."
                yield Finding("problem", "sqs-missing-queue", what, evidence, _RESTART, queue.name)
                continue
            policy = attributes.get("Policy", "")
            for finding in _examine_settings(queue, name, attributes):
                yield finding
        for topic, events in by_topic(queue).items():
            if evidence := await self._break_in(queue, topic, {e.name for e in events}, policy):
                what = f"Events of {topic} do not reach the queue as they should, and are lost."
                yield Finding("problem", "sqs-subscription", what, evidence, _RESTART, queue.name)

    async def _break_in(self, queue: QueueSpec, topic: str, events: set[str], policy: str) -> str:
        """Where the way from the topic to the queue is broken, or nothing."""
        main, name = self._names.main(queue), self._names.topic(topic)
        arn = self._arns.get(name)
        subscription = arn and await self._topics.subscription(arn, main)
        if not arn or not subscription:
            return f"{main} is not subscribed to {name}."
        if f'"{arn}"' not in policy:
            return f"The policy of {main} does not name {name}."
        if subscription.get("RawMessageDelivery") != "true":
            return f"The subscription of {main} does not have RawMessageDelivery."
        selection = json.loads(subscription.get("FilterPolicy") or "{}")
        if selection and (left_out := [e for e in events if e not in selection.get(NAME, ())]):
            return f"The subscription of {main} filters out {', '.join(sorted(left_out))}."
        return ""


def _examine_settings(queue: QueueSpec, name: str, settings: dict[str, str]) -> Iterator[Finding]:
    warning = partial(Finding, "warning", queue=queue.name)
    if (retention := int(settings["MessageRetentionPeriod"])) < layout.RETENTION:
        yield warning(
            "sqs-short-retention",
            "SQS drops messages sooner than it has to.",
            f"{name} keeps them for {retention / 3_600:g} hours.",
            f"Set its MessageRetentionPeriod to {layout.RETENTION}, which is 14 days.",
        )
    if (size := int(settings["MaximumMessageSize"])) < layout.MAX_MESSAGE_BYTES:
        yield warning(
            "sqs-small-messages",
            "Large messages, or their retries and dead letters, are refused.",
            f"{name} takes at most {size:,} bytes.",
            f"Set its MaximumMessageSize to {layout.MAX_MESSAGE_BYTES}.",
        )
    if settings.get("RedrivePolicy"):
        yield warning(
            "sqs-redrive-policy",
            "SQS moves messages away by its own count, also those that only shared a crash.",
            f"{name} has the RedrivePolicy {settings['RedrivePolicy']}.",
            "Remove the policy: Postroad dead-letters messages itself.",
        )
    counted = "ApproximateNumberOfMessages" + ("" if layout.is_fifo(name) else "NotVisible")
    if (count := int(settings[counted])) > _CROWDED:
        yield warning(
            "sqs-crowded",
            "The queue is close to where SQS stops handing out messages that are ready.",
            f"{name} has {counted}={count:,}, and SQS's limit is 120,000.",
            "Mend the keys that fail or add workers, or lower prefetch if the queue has no keys.",
        )
