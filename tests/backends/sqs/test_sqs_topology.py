"""Queues, topics, policies and permissions, and what `doctor` says of them."""

import json
import re
from collections import defaultdict
from contextlib import aclosing

import pytest
from msgspec.structs import replace

from postroad.core.errors import ConfigError
from postroad.core.outcomes import Dead
from postroad.core.specs import EventSpec, QueueSpec
from postroad.runtime import io_thread
from tests.support import ledger
from tests.support.inline import work_until
from tests.support.processes import ROOT
from tests.support.scenario import Changed
from tests.support.sqs_boundary import (
    CHANGED,
    KEYED,
    PLAIN,
    REMOVED,
    WATCHER,
    aws_fixture,  # noqa: F401
    envelope,
    refusal,
)

pytestmark = pytest.mark.on("sqs")


def settings_of(rig, name):
    url = rig.queue_url(name)
    return rig.client("sqs").get_queue_attributes(QueueUrl=url, AttributeNames=["All"])[
        "Attributes"
    ]


def change(rig, name, **attributes):
    rig.client("sqs").set_queue_attributes(QueueUrl=rig.queue_url(name), Attributes=attributes)


def subscription_of(rig):
    found = rig.client("sns").list_subscriptions_by_topic(TopicArn=rig.topic_arn("thing.fifo"))
    return found["Subscriptions"][0]["SubscriptionArn"]


def findings(aws):
    return sorted((f.check, f.severity) for f in io_thread.run(aws.broker.inspector.check_health()))


def test_a_queue_is_created_with_a_policy_that_allows_only_its_topic(aws, rig):
    aws.declare(WATCHER)
    (statement,) = json.loads(aws.requests("CreateQueue")[-1]["Attributes"]["Policy"])["Statement"]
    assert re.fullmatch("[A-Za-z0-9]+", statement.pop("Sid"))
    assert statement == {
        "Effect": "Allow",
        "Principal": {"Service": "sns.amazonaws.com"},
        "Action": "sqs:SendMessage",
        "Resource": settings_of(rig, "shop-watch.fifo")["QueueArn"],
        "Condition": {"ArnEquals": {"aws:SourceArn": rig.topic_arn("thing.fifo")}},
    }


def test_a_queue_made_by_its_owner_keeps_its_settings_and_statements(aws, rig):
    own = {"Sid": "Own", "Effect": "Deny", "Principal": "*", "Action": "sqs:AddPermission"}
    policy = json.dumps({"Version": "2012-10-17", "Statement": [own]})
    rig.client("sqs").create_queue(
        QueueName=f"{rig.namespace}-shop-watch.fifo",
        Attributes={"FifoQueue": "true", "MessageRetentionPeriod": "600", "Policy": policy},
    )
    aws.declare(WATCHER)
    settings = settings_of(rig, "shop-watch.fifo")
    theirs, ours = json.loads(settings["Policy"])["Statement"]
    assert (theirs, settings["MessageRetentionPeriod"]) == (own, "600")
    assert ours["Principal"] == {"Service": "sns.amazonaws.com"}
    assert io_thread.run(aws.broker.inspector.catalog()).queues == {WATCHER.name: WATCHER}


def test_a_topic_that_exists_with_other_settings_is_used(aws):
    aws.fail("CreateTopic", refusal("InvalidParameter", "Topic already exists with different ..."))
    assert aws.send(CHANGED, envelope(key="k")) == {}
    assert aws.requests("CreateTopic")[-1]["Attributes"] == {"FifoTopic": "true"}


def test_declaring_again_changes_nothing(aws):
    aws.declare(PLAIN, WATCHER)
    aws.calls.clear()
    aws.declare(PLAIN, WATCHER)
    changes = {c.operation for c in aws.calls if not c.operation.startswith(("Get", "List"))}
    assert changes == {"CreateTopic"}  # This is how SNS looks up a topic's ARN.


def test_a_subscription_gets_its_own_events_and_an_older_deploy_takes_none_away(aws, caplog):
    def publish_both():
        for event in (CHANGED, REMOVED):
            assert aws.send(event, envelope(key="k", name=event.name)) == {}
        return aws.stats(WATCHER).ready

    aws.declare(WATCHER)
    assert publish_both() == 1
    assert caplog.text == ""
    aws.declare(replace(WATCHER, events=(CHANGED, REMOVED)))
    assert "up to 15 minutes" in caplog.text
    aws.declare(WATCHER)
    assert publish_both() == 3


def test_queues_whose_names_differ_only_in_punctuation_stay_apart(aws):
    queues = [QueueSpec(name) for name in ("a.b.c", "a.b-c", "a-b.c", "a.b.c--dead", "a.é")]
    for queue in queues:
        aws.send(queue, envelope())
    assert {(aws.stats(queue).ready, aws.stats(queue).dead) for queue in queues} == {(1, 0)}
    assert set(io_thread.run(aws.broker.inspector.catalog()).queues.values()) == set(queues)


def test_adding_a_key_to_an_existing_queue_is_refused_with_the_way_to_migrate(aws):
    aws.declare(PLAIN)
    keyed = replace(PLAIN, key="key", ordered=True)
    with pytest.raises(ConfigError, match="under a new name"):
        aws.declare(keyed)
    assert "under a new name" in str(aws.send(keyed, envelope(key="k"))[0])


def test_a_queue_of_a_newer_version_is_refused_before_anything_is_changed(aws, rig):
    rig.client("sqs").create_queue(
        QueueName=f"{rig.namespace}-shop-work", tags={"postroad:version": "2"}
    )
    with pytest.raises(ConfigError, match=r"format version 2.*Upgrade Postroad"):
        aws.declare(PLAIN)
    with pytest.raises(ConfigError, match="format version 2"):
        io_thread.run(aws.broker.inspector.catalog())
    assert "format version 2" in str(aws.send(PLAIN, envelope())[0])
    assert all(call.operation.startswith(("Get", "List")) for call in aws.calls)


def test_a_topic_of_a_newer_version_is_refused(aws, rig):
    aws.declare(WATCHER)
    newer = [{"Key": "postroad:version", "Value": "2"}]
    rig.client("sns").tag_resource(ResourceArn=rig.topic_arn("thing.fifo"), Tags=newer)
    assert "format version 2" in str(aws.send(CHANGED, envelope(key="k"))[0])
    with pytest.raises(ConfigError, match="format version 2"):
        aws.declare(WATCHER)


def test_replay_is_refused_at_start_up_and_on_the_command_line(site):
    site.deploy(groups={"late": {"start": "earliest"}})
    worker = site.worker(wait=False)
    assert worker.wait() != 0
    assert "shop.late has start=, which needs an event log" in worker.log
    with pytest.raises(ConfigError, match="needs an event log"):
        site.app.publish(Changed(1, "k"))
    site.deploy(groups={"late": {}})
    site.app.publish(Changed(1, "k"))
    refused = site.cli("replay", "shop.late", "--since", "1h")
    assert refused.returncode != 0
    assert "Replay needs an event log" in refused.stderr


def test_replay_is_refused_before_it_can_jam_the_outbox(site):
    site.use_store(transactional=True)
    site.deploy(groups={"late": {"start": "earliest"}})
    with (
        ledger.connect(site.database) as db,
        site.app.transaction(db),
        pytest.raises(ConfigError, match="has start=, which needs an event log"),
    ):
        site.app.publish(Changed(1, "k"))


def test_health_checks_name_each_setting_that_weakens_a_guarantee(aws, rig):
    aws.declare(PLAIN, KEYED, WATCHER)
    assert findings(aws) == []
    target = settings_of(rig, "shop-work--dead")["QueueArn"]
    change(
        rig,
        "shop-work",
        MessageRetentionPeriod="600",
        MaximumMessageSize="2048",
        RedrivePolicy=json.dumps({"deadLetterTargetArn": target, "maxReceiveCount": 3}),
    )
    rig.client("sqs").delete_queue(QueueUrl=rig.queue_url("shop-keyed--retry.fifo"))
    assert findings(aws) == [
        ("sqs-missing-queue", "problem"),
        ("sqs-redrive-policy", "warning"),
        ("sqs-short-retention", "warning"),
        ("sqs-small-messages", "warning"),
    ]


@pytest.mark.parametrize(
    ("key", "finding"),
    [
        ("alias/aws/sqs", ("sqs-encryption", "problem")),
        ("arn:aws:kms:eu-west-1:123456789012:alias/aws/sqs", ("sqs-encryption", "problem")),
        ("alias/ours", ("unchecked-settings", "note")),
    ],
)
def test_health_checks_name_a_key_that_keeps_events_out(aws, rig, key, finding):
    aws.declare(PLAIN, WATCHER)
    for name in ("shop-work", "shop-watch--dead"):  # SNS sends nothing to these.
        change(rig, name, KmsMasterKeyId=key)
    assert findings(aws) == []
    policy = settings_of(rig, "shop-watch.fifo")["Policy"]  # moto drops one that is not repeated.
    change(rig, "shop-watch.fifo", KmsMasterKeyId=key, Policy=policy)
    assert findings(aws) == [finding]


def test_health_checks_warn_before_the_in_flight_limit(aws):
    def crowd(request, forward):
        crowded = {"ApproximateNumberOfMessagesNotVisible": "110000"}
        return {"Attributes": forward(request)["Attributes"] | crowded}

    aws.declare(PLAIN)
    aws.hooks["GetQueueAttributes"] = crowd
    assert set(findings(aws)) == {("sqs-crowded", "warning")}


@pytest.mark.parametrize("damage", ["unsubscribed", "policy", "wrapped", "filter"])
def test_a_broken_subscription_is_found_and_a_restart_repairs_it(aws, rig, damage):
    aws.declare(WATCHER)
    sns, arn = rig.client("sns"), subscription_of(rig)
    if damage == "unsubscribed":
        sns.unsubscribe(SubscriptionArn=arn)
    elif damage == "policy":
        (ours,) = json.loads(settings_of(rig, "shop-watch.fifo")["Policy"])["Statement"]
        ours["Condition"]["ArnEquals"]["aws:SourceArn"] += "-not"
        change(rig, "shop-watch.fifo", Policy=json.dumps({"Statement": [ours]}))
    else:
        name, value = {
            "wrapped": ("RawMessageDelivery", "false"),
            "filter": ("FilterPolicy", '{"postroad-name": ["other"]}'),
        }[damage]
        sns.set_subscription_attributes(
            SubscriptionArn=arn, AttributeName=name, AttributeValue=value
        )
    assert findings(aws) == [("sqs-subscription", "problem")]
    aws.declare(WATCHER)
    assert findings(aws) == []


def test_queues_dead_and_doctor_need_no_store(site, rig):
    site.work.enqueue(1, script=["reject:no"])
    site.burst()
    change(rig, "shop-work--dead", MessageRetentionPeriod="600")
    (queue,) = site.json("queues")
    assert (queue["dead"], queue["consumers"], queue["oldest_age"]) == (1, None, None)
    assert [letter["error"] for letter in site.dead()] == ["Reject: no"]
    doctor = site.cli("doctor", "--window", "0.1s", "--json")
    assert doctor.returncode == 1, doctor.stderr
    checks = {finding["check"] for finding in json.loads(doctor.stdout)}
    assert {"dead-letters", "sqs-short-retention", "no-store"} <= checks


def test_the_documented_iam_policy_has_what_each_role_uses_and_no_more(aws, rig):
    def used():
        actions = {f"{c.service}:{c.operation.removesuffix('Batch')}" for c in aws.calls}
        aws.calls.clear()
        return actions

    async def operate():
        await inspector.check_health()
        async with aclosing(inspector.dead_letters(WATCHER)) as pages:
            async for page in pages:
                await inspector.redrive(WATCHER, page)
        assert [count async for count in inspector.purge(WATCHER)] == [1]
        await inspector.remove(WATCHER)

    text = re.search(r"```json\n(.*?)```", (ROOT / "docs/sqs.md").read_text(), re.DOTALL)[1]
    allowed = defaultdict(set)
    for statement in json.loads(text)["Statement"]:
        allowed[statement["Sid"].removesuffix("Unscoped")].update(statement["Action"])
    inspector = aws.broker.inspector

    aws.send(PLAIN, envelope())
    aws.declare(WATCHER)
    aws.declare(replace(WATCHER, events=(CHANGED, REMOVED, EventSpec("other.done", "other"))))
    aws.send(CHANGED, envelope(key="k", name=CHANGED.name))
    aws.stats(PLAIN)
    assert used() == allowed["Send"]

    consumer = aws.consumer(WATCHER)
    (delivery,) = consumer.take()
    consumer.extend(delivery)
    consumer.settle(Dead(delivery, "Error", "", 1))
    consumer.close()
    assert used() - allowed["Send"] == allowed["Work"]

    io_thread.run(operate())
    assert used() - allowed["Send"] - allowed["Work"] == allowed["Operate"] | allowed["List"]


def test_an_app_that_has_only_tasks_needs_no_permission_on_sns(aws, site, rig):
    for operation in rig.client("sns").meta.service_model.operation_names:
        aws.fail(operation, refusal("AuthorizationError", status=403), times=100)
    site.deploy(key="key", attempts=2)
    site.work.enqueue(1, "k", ["fail:2"])
    work_until(site.app, lambda: aws.stats(site.work._handler.spec).dead)
    assert {call.service for call in aws.calls} == {"sqs"}

    site.json("enqueue", "shop.work", '{"n": 2, "key": "k"}')
    assert site.json("dead", "redrive", "shop.work", "--all")["count"] == 1
    assert [(queue["name"], queue["ready"]) for queue in site.json("queues")] == [("shop.work", 2)]
    assert io_thread.run(aws.broker.inspector.check_health()) == []
    site.json("remove", "shop.work", "--yes")
    assert {call.operation for call in aws.calls if call.service == "sns"} == {"ListTopics"}
