"""SNS topics, and the subscriptions that deliver their events to queues."""

import json
from collections.abc import Collection, Sequence
from contextlib import suppress

from postroad.backends.sqs import layout, tags
from postroad.backends.sqs.aws import AWSClient, AWSDict
from postroad.backends.sqs.codec import NAME_ATTRIBUTE
from postroad.backends.sqs.errors import RequestRefused, ResourceMissing
from postroad.backends.sqs.layout import SQSNames
from postroad.core.log import log
from postroad.core.specs import EventSpec

# Every topic is FIFO, because any subscriber may want order. A FIFO topic can deliver to standard
# queues too.
_FIFO = {"FifoTopic": "true"}
_HIGH_LIMITS = {
    "FifoThroughputScope": "MessageGroup",
    "MaximumMessageSize": str(layout.MAX_MESSAGE_BYTES),
}


class SNSTopics:
    """Creates, lists and publishes to one namespace's topics, and subscribes queues to them."""

    def __init__(self, aws: AWSClient, names: SQSNames) -> None:
        self._aws = aws
        self._names = names

    async def create(self, topic: str) -> str:
        """Create the topic if it is missing, and return its ARN."""
        name = self._names.topic(topic)
        try:
            response = await self._aws.call(
                "sns:CreateTopic", Name=name, Attributes=_FIFO | _HIGH_LIMITS
            )
        except RequestRefused as refusal:
            if refusal.code != "InvalidParameter":
                raise
            # The topic exists with other settings. Use it as it is.
            response = await self._aws.call("sns:CreateTopic", Name=name, Attributes=_FIFO)
        return str(response["TopicArn"])

    async def ensure(self, topic: str, events: Collection[EventSpec], *, overwrite: bool) -> str:
        """Like `create`, and record the events in the topic's tags.

        An event that is recorded already is changed only with `overwrite`.
        """
        arn = await self.create(topic)
        wanted = {key: value for event in events for key, value in tags.of_event(event).items()}
        select = tags.changed if overwrite else tags.missing
        if new := select(wanted, await self._tags(arn), self._names.topic(topic)):
            pairs = [{"Key": key, "Value": value} for key, value in new.items()]
            try:
                await self._aws.call("sns:TagResource", ResourceArn=arn, Tags=pairs)
            except RequestRefused as refusal:
                # A topic may run out of tags. Its subscribers' tags still record the event.
                if refusal.code != "TagLimitExceeded":
                    raise
        return arn

    async def publish(self, arn: str, entries: Sequence[AWSDict]) -> list[Exception | None]:
        field = "PublishBatchRequestEntries"
        return await self._aws.batch("sns:PublishBatch", field, entries, TopicArn=arn)

    async def arns(self) -> dict[str, str]:
        """Return the ARNs of the namespace's topics, by their SNS names."""
        arns = [each["TopicArn"] for each in await self._aws.list_all("sns:ListTopics", "Topics")]
        named = {arn.rpartition(":")[2]: arn for arn in arns}
        return {name: arn for name, arn in named.items() if name.startswith(self._names.prefix)}

    async def events(self) -> list[EventSpec]:
        """The events recorded on the topics. There are none for a caller that may not use SNS."""
        try:
            arns = await self.arns()
        except RequestRefused:
            return []  # An app that has only tasks needs no permission on SNS.
        found = []
        for name, arn in arns.items():
            with suppress(ResourceMissing):
                found += tags.to_events(await self._tags(arn), name)
        return found

    async def subscribers(self, arn: str) -> dict[str, str]:
        """Return the ARNs of the topic's subscriptions, by the ARN of each one's queue."""
        found = await self._aws.list_all(
            "sns:ListSubscriptionsByTopic", "Subscriptions", TopicArn=arn
        )
        return {each["Endpoint"]: each["SubscriptionArn"] for each in found}

    async def subscription(
        self, arn: str, queue: str, subscribers: dict[str, str] | None = None
    ) -> AWSDict | None:
        """The attributes of the queue's subscription to the topic, if it has one.

        Passing the topic's `subscribers` saves a request.
        """
        subscribers = await self.subscribers(arn) if subscribers is None else subscribers
        if not (subscription_arn := subscribers.get(queue_arn(arn, queue))):
            return None
        found = await self._aws.call(
            "sns:GetSubscriptionAttributes", SubscriptionArn=subscription_arn
        )
        return {**found["Attributes"], "SubscriptionArn": subscription_arn}

    async def subscribe(self, arn: str, queue: str, events: Collection[str]) -> bool:
        """Add these events to the queue's subscription. Return whether anything was changed."""
        current = await self.subscription(arn, queue)
        if current is None:
            try:
                await self._aws.call(
                    "sns:Subscribe",
                    TopicArn=arn,
                    Protocol="sqs",
                    Endpoint=queue_arn(arn, queue),
                    Attributes=_subscription_attributes(events),
                )
            except RequestRefused:
                # Another process may have just subscribed the queue, with other events.
                if (current := await self.subscription(arn, queue)) is None:
                    raise
            else:
                return True
        # The caller's events come from tags, which can be out of date. So the filter only grows.
        names = _filter_of(current).get(NAME_ATTRIBUTE, ())
        wanted = _subscription_attributes({*events, *(n for n in names if isinstance(n, str))})
        changes = {
            name: value
            for name, value in wanted.items()
            if json.loads(current.get(name) or "null") != json.loads(value)
        }
        for name, value in changes.items():
            log.warning(
                "The %s of %s is changed. SNS can take up to 15 minutes to follow, and until"
                " then the queue can miss events that the old one left out",
                name,
                queue,
            )
            await self._aws.call(
                "sns:SetSubscriptionAttributes",
                SubscriptionArn=current["SubscriptionArn"],
                AttributeName=name,
                AttributeValue=value,
            )
        return bool(changes)

    async def unsubscribe(self, topic: str, queue: str) -> None:
        arn = (await self.arns()).get(self._names.topic(topic))
        if arn and (current := await self.subscription(arn, queue)):
            await self._aws.call("sns:Unsubscribe", SubscriptionArn=current["SubscriptionArn"])

    async def _tags(self, arn: str) -> dict[str, str]:
        response = await self._aws.call("sns:ListTagsForResource", ResourceArn=arn)
        return {tag["Key"]: tag["Value"] for tag in response.get("Tags", ())}


def subscription_fault(
    arn: str, queue: str, events: Collection[EventSpec], subscription: AWSDict | None, policy: str
) -> str:
    """Say why these events of the topic do not reach the queue, or return "" if they do."""
    topic = arn.rpartition(":")[2]
    if not subscription:
        return f"{queue} is not subscribed to {topic}."
    if f'"{arn}"' not in policy:
        return f"The policy of {queue} does not name {topic}."
    if subscription.get("RawMessageDelivery") != "true":
        return f"The subscription of {queue} does not have RawMessageDelivery."
    filter_policy = _filter_of(subscription)
    omitted = [e.name for e in events if e.name not in filter_policy.get(NAME_ATTRIBUTE, ())]
    if filter_policy and omitted:
        return f"The subscription of {queue} filters out {', '.join(sorted(omitted))}."
    return ""


def _subscription_attributes(events: Collection[str]) -> dict[str, str]:
    # An event without a name comes from another producer. Every subscriber gets it.
    filter_policy = json.dumps({NAME_ATTRIBUTE: [*sorted(events), {"exists": False}]})
    return {"RawMessageDelivery": "true", "FilterPolicy": filter_policy}


def _filter_of(subscription: AWSDict) -> AWSDict:
    """The subscription's filter policy. An empty one lets every event through."""
    return dict(json.loads(subscription.get("FilterPolicy") or "{}"))


def queue_arn(topic_arn: str, queue: str) -> str:
    """The ARN of a queue in the same account and region as the topic."""
    _, partition, _, region, account, _ = topic_arn.split(":")
    return f"arn:{partition}:sqs:{region}:{account}:{queue}"


def policy_allowing(topic_arns: Collection[str], queue: str, policy: str | None) -> str | None:
    """Return the queue's policy with these topics allowed to send, or None if they already are."""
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
