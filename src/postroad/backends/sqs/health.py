"""The checks behind `postroad doctor`. They find AWS settings that weaken a guarantee."""

from collections.abc import AsyncIterator, Iterator
from functools import partial

from postroad.backends.sqs import layout
from postroad.backends.sqs.errors import ResourceMissing
from postroad.backends.sqs.layout import SQSNames
from postroad.backends.sqs.queues import SQSQueues
from postroad.backends.sqs.topics import SNSTopics, subscription_fault
from postroad.backends.sqs.topology import events_by_topic
from postroad.core.specs import EventSpec, QueueSpec
from postroad.ports.broker import Finding

_RESTART_REMEDY = "Start a worker of the queue, which sets it up again."
_CROWDED_THRESHOLD = 100_000
"""SQS allows 120,000 messages in flight, and a FIFO queue looks only that far ahead."""


class SQSHealthChecks:
    """Checks the SQS queues and SNS subscriptions of a queue. `arns` maps topic names to ARNs."""

    def __init__(
        self, queues: SQSQueues, names: SQSNames, topics: SNSTopics, arns: dict[str, str]
    ) -> None:
        self._queues = queues
        self._names = names
        self._topics = topics
        self._arns = arns

    async def check(self, queue: QueueSpec) -> AsyncIterator[Finding]:
        policy = key = ""
        for name in self._names.all_queues(queue):
            try:
                attributes = await self._queues.attributes(name, "All")
            except ResourceMissing:
                what = "Failed messages have nowhere to go."
                evidence = f"{name} does not exist."
                yield Finding(
                    "problem", "sqs-missing-queue", what, evidence, _RESTART_REMEDY, queue.name
                )
                continue
            # The main queue comes last, so after the loop these hold its policy and its key.
            policy, key = attributes.get("Policy", ""), attributes.get("KmsMasterKeyId", "")
            for finding in _check_settings(queue, name, attributes):
                yield finding
        if queue.events and key:
            yield _encryption_finding(queue, self._names.main(queue), key)
        for topic, events in events_by_topic(queue).items():
            if evidence := await self._subscription_fault(queue, topic, events, policy):
                what = f"Events of {topic} do not reach the queue as they should, and are lost."
                yield Finding(
                    "problem", "sqs-subscription", what, evidence, _RESTART_REMEDY, queue.name
                )

    async def _subscription_fault(
        self, queue: QueueSpec, topic: str, events: list[EventSpec], policy: str
    ) -> str:
        main, name = self._names.main(queue), self._names.topic(topic)
        if not (arn := self._arns.get(name)):
            return f"The topic {name} does not exist."
        subscription = await self._topics.subscription(arn, main)
        return subscription_fault(arn, main, events, subscription, policy)


def _encryption_finding(queue: QueueSpec, name: str, key: str) -> Finding:
    """SNS discards an event that it may not encrypt, and the publisher is not told."""
    evidence = f"{name} is encrypted with the KMS key {key}."
    remedy = (
        "Use SQS's own encryption (SqsManagedSseEnabled), or a key of yours whose policy allows"
        " sns.amazonaws.com kms:GenerateDataKey and kms:Decrypt."
    )
    if key.endswith("alias/aws/sqs"):
        what = "SNS may not use the queue's key, so every event for the queue is lost."
        return Finding("problem", "sqs-encryption", what, evidence, remedy, queue.name)
    what = "Postroad cannot tell whether SNS may use the queue's key. If not, its events are lost."
    return Finding("note", "unchecked-settings", what, evidence, remedy, queue.name)


def _check_settings(queue: QueueSpec, name: str, settings: dict[str, str]) -> Iterator[Finding]:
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
    attribute = "ApproximateNumberOfMessages" + ("" if layout.is_fifo(name) else "NotVisible")
    if (count := int(settings[attribute])) > _CROWDED_THRESHOLD:
        yield warning(
            "sqs-crowded",
            "The queue is close to where SQS stops handing out messages that are ready.",
            f"{name} has {attribute}={count:,}, and SQS's limit is 120,000.",
            "Fix the keys that fail or add workers, or lower prefetch if the queue has no keys.",
        )
