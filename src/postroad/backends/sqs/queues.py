"""The SQS operations that the backend uses, and queue depths."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from postroad.backends.sqs.aws import AWSClient, AWSDict
from postroad.backends.sqs.errors import ResourceMissing
from postroad.backends.sqs.layout import SQSNames
from postroad.core.specs import QueueSpec

_COUNT_ATTRIBUTES = [f"ApproximateNumberOfMessages{kind}" for kind in ("", "NotVisible", "Delayed")]


class MessageCounts(NamedTuple):
    """The approximate counts of one SQS queue."""

    visible: int = 0
    hidden: int = 0
    delayed: int = 0


class QueueDepth(NamedTuple):
    """The approximate depth of a Postroad queue, including its retry queue."""

    ready: int
    unacked: int
    delayed: int
    may_be_blocked: bool = False
    """Whether every ready message may be waiting behind the retry of an earlier one."""


class SQSQueues:
    """Operates on queues by their SQS names, and caches their URLs.

    `send`, `hide` and `delete` do not raise. They return an error or None for each entry.
    """

    def __init__(self, aws: AWSClient) -> None:
        self._aws = aws
        self._urls: dict[str, str] = {}

    async def exists(self, name: str) -> bool:
        try:
            await self._look_up(name)
        except ResourceMissing:
            return False
        return True

    async def names(self, prefix: str) -> list[str]:
        urls = await self._aws.list_all(
            "sqs:ListQueues", "QueueUrls", QueueNamePrefix=prefix, MaxResults=1_000
        )
        found = {url.rpartition("/")[2]: url for url in urls}
        self._urls |= found
        return list(found)

    async def create(self, name: str, attributes: dict[str, str], tags: dict[str, str]) -> None:
        request = {"tags": tags} if tags else {}
        response = await self._aws.call(
            "sqs:CreateQueue", QueueName=name, Attributes=attributes, **request
        )
        self._urls[name] = response["QueueUrl"]

    async def call(self, operation: str, name: str, **request: Any) -> AWSDict:
        return await self._aws.call(f"sqs:{operation}", QueueUrl=await self._url(name), **request)

    async def attributes(self, name: str, *wanted: str) -> dict[str, str]:
        response = await self.call("GetQueueAttributes", name, AttributeNames=wanted)
        return dict(response.get("Attributes", {}))

    async def tags(self, name: str) -> dict[str, str]:
        return dict((await self.call("ListQueueTags", name)).get("Tags", {}))

    async def count(self, name: str) -> MessageCounts:
        """A queue that does not exist counts as empty."""
        try:
            found = await self.attributes(name, *_COUNT_ATTRIBUTES)
        except ResourceMissing:
            return MessageCounts()
        return MessageCounts(*(int(found[count]) for count in _COUNT_ATTRIBUTES))

    async def receive(
        self, name: str, limit: int, *, visibility: int, wait: int = 0
    ) -> list[AWSDict]:
        response = await self.call(
            "ReceiveMessage",
            name,
            MaxNumberOfMessages=limit,
            VisibilityTimeout=visibility,
            WaitTimeSeconds=wait,
            MessageAttributeNames=["All"],
            MessageSystemAttributeNames=["All"],
        )
        return list(response.get("Messages", ()))

    async def send(self, name: str, entries: Sequence[AWSDict]) -> list[Exception | None]:
        return await self._batch("SendMessageBatch", name, entries)

    async def hide(self, name: str, timeouts: Sequence[tuple[str, int]]) -> list[Exception | None]:
        """For each (receipt handle, seconds), hide the message for that long from now."""
        entries = [
            {"ReceiptHandle": handle, "VisibilityTimeout": seconds} for handle, seconds in timeouts
        ]
        return await self._batch("ChangeMessageVisibilityBatch", name, entries)

    async def delete(self, name: str, handles: Sequence[str]) -> list[Exception | None]:
        entries = [{"ReceiptHandle": handle} for handle in handles]
        return await self._batch("DeleteMessageBatch", name, entries)

    async def _batch(
        self, operation: str, name: str, entries: Sequence[AWSDict]
    ) -> list[Exception | None]:
        if not entries:
            return []
        try:
            url = await self._url(name)
        except Exception as error:
            return [error] * len(entries)
        return await self._aws.batch(f"sqs:{operation}", "Entries", entries, QueueUrl=url)

    async def _url(self, name: str) -> str:
        return self._urls.get(name) or await self._look_up(name)

    async def _look_up(self, name: str) -> str:
        self._urls[name] = (await self._aws.call("sqs:GetQueueUrl", QueueName=name))["QueueUrl"]
        return self._urls[name]


async def measure_depth(queues: SQSQueues, names: SQSNames, queue: QueueSpec) -> QueueDepth:
    if not queue.ordered:
        return QueueDepth(*await queues.count(names.main(queue)))
    retries = await queues.count(names.retry(queue))
    originals = await queues.count(names.main(queue))
    # Each retry copy has a hidden original, which must not be counted again. A hidden copy may be
    # waiting or running. SQS cannot tell which, so it counts as delayed.
    return QueueDepth(
        ready=originals.visible + retries.visible,
        unacked=max(originals.hidden - retries.visible - retries.hidden, 0),
        delayed=retries.hidden,
        may_be_blocked=retries.hidden > 0 and not retries.visible,
    )
