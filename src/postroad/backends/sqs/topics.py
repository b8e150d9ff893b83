"""SNS topics, and the subscriptions that lead from them to queues."""

import json
from collections.abc import Collection, Sequence
from contextlib import suppress

from postroad.backends.sqs import layout, tags
from postroad.backends.sqs.aws import Aws, Record
from postroad.backends.sqs.codec import NAME
from postroad.backends.sqs.failures import Gone, Refused
from postroad.backends.sqs.layout import Layout
from postroad.core.log import log
from postroad.core.specs import EventSpec

# Always FIFO: any subscriber may want order, and such a topic feeds both kinds of queue.
_FIFO = {"FifoTopic": "true"}
_ROOMY = {
    "FifoThroughputScope": "MessageGroup",
    "MaximumMessageSize": str(layout.MAX_MESSAGE_BYTES),
}


class Topics:
    def __init__(self, aws: Aws, names: Layout) -> None:
        self._aws = aws
        self._names = names

    async def ensure(self, topic: str, events: Collection[EventSpec]) -> str:
        """Create the topic if need be, note its events on it, and return its ARN."""
        name = self._names.topic(topic)
        try:
            made = await self._aws.call("sns:CreateTopic", Name=name, Attributes=_FIFO | _ROOMY)
        except Refused as refusal:
            if refusal.code != "InvalidParameter":
                raise
            # It exists with other settings, and is left as it is.
            made = await self._aws.call("sns:CreateTopic", Name=name, Attributes=_FIFO)
        arn: str = made["TopicArn"]
        wanted = {key: value for event in events for key, value in tags.of_event(event).items()}
        if new := tags.missing(wanted, await self._tags(arn), name):
            pairs = [{"Key": key, "Value": value} for key, value in new.items()]
            try:
                await self._aws.call("sns:TagResource", ResourceArn=arn, Tags=pairs)
            except Refused as refusal:
                if refusal.code != "TagLimitExceeded":  # Its subscribers' tags still tell of it.
                    raise
        return arn

    async def publish(self, arn: str, entries: Sequence[Record]) -> list[Exception | None]:
        field = "PublishBatchRequestEntries"
        return await self._aws.batch("sns:PublishBatch", field, entries, TopicArn=arn)

    async def arns(self) -> dict[str, str]:
        """Those of the namespace's topics, by their SNS names."""
        arns = [each["TopicArn"] for each in await self._aws.list_all("sns:ListTopics", "Topics")]
        named = {arn.rpartition(":")[2]: arn for arn in arns}
        return {name: arn for name, arn in named.items() if name.startswith(self._names.prefix)}

    async def events(self) -> list[EventSpec]:
        found = []
        for name, arn in (await self.arns()).items():
            with suppress(Gone):
                found += tags.to_events(await self._tags(arn), name)
        return found

    async def subscription(self, arn: str, queue: str) -> Record | None:
        """The attributes of the queue's subscription to the topic, if it has one."""
        action = "sns:ListSubscriptionsByTopic"
        for each in await self._aws.list_all(action, "Subscriptions", TopicArn=arn):
            if each["Endpoint"] == queue_arn(arn, queue):
                own = each["SubscriptionArn"]
                found = await self._aws.call("sns:GetSubscriptionAttributes", SubscriptionArn=own)
                return {**found["Attributes"], "SubscriptionArn": own}
        return None

    async def subscribe(self, arn: str, queue: str, events: Collection[str]) -> None:
        # An event without a name is another producer's, and for every subscriber to judge.
        selection = json.dumps({NAME: [*sorted(events), {"exists": False}]})
        wanted = {"RawMessageDelivery": "true", "FilterPolicy": selection}
        present = await self.subscription(arn, queue)
        if present is None:
            try:
                await self._aws.call(
                    "sns:Subscribe",
                    TopicArn=arn,
                    Protocol="sqs",
                    Endpoint=queue_arn(arn, queue),
                    Attributes=wanted,
                )
            except Refused:  # Unless another process was first, with other events.
                if (present := await self.subscription(arn, queue)) is None:
                    raise
        for name, value in wanted.items():
            if present and json.loads(present.get(name) or "null") != json.loads(value):
                log.warning(
                    "The %s of %s is changed. SNS can take up to 15 minutes to follow, and until"
                    " then the queue can miss events that the old one left out",
                    name,
                    queue,
                )
                await self._aws.call(
                    "sns:SetSubscriptionAttributes",
                    SubscriptionArn=present["SubscriptionArn"],
                    AttributeName=name,
                    AttributeValue=value,
                )

    async def unsubscribe(self, topic: str, queue: str) -> None:
        arn = (await self.arns()).get(self._names.topic(topic))
        if arn and (present := await self.subscription(arn, queue)):
            await self._aws.call("sns:Unsubscribe", SubscriptionArn=present["SubscriptionArn"])

    async def _tags(self, arn: str) -> dict[str, str]:
        answer = await self._aws.call("sns:ListTagsForResource", ResourceArn=arn)
        return {tag["Key"]: tag["Value"] for tag in answer.get("Tags", ())}


def queue_arn(topic_arn: str, queue: str) -> str:
    _, partition, _, region, account, _ = topic_arn.split(":")
    return f"arn:{partition}:sqs:{region}:{account}:{queue}"


def admitting(topic_arns: Collection[str], queue: str, policy: str | None) -> str | None:
    """The queue's policy with these topics let in. None if it needs no change."""
    document = json.loads(policy) if policy else {"Version": "2012-10-17"}
    statements = document.get("Statement", [])
    statements = statements if isinstance(statements, list) else [statements]
    ours = [
        {
            "Sid": f"Postroad{layout.digest(arn)[:16]}",
            "Effect": "Allow",
            "Principal": {"Service": "sns.amazonaws.com"},
            "Action": "sqs:SendMessage",
            "Resource": queue_arn(arn, queue),
            "Condition": {"ArnEquals": {"aws:SourceArn": arn}},
        }
        for arn in sorted(topic_arns)
    ]
    if all(statement in statements for statement in ours):
        return None
    sids = {statement["Sid"] for statement in ours}
    others = [statement for statement in statements if statement.get("Sid") not in sids]
    return json.dumps(document | {"Statement": others + ours})
