"""Sending, with the AWS errors and limits that moto does not simulate."""

import base64
import time
from itertools import count

import pytest
from botocore.exceptions import ConnectionClosedError

from postroad.backends.sqs import layout
from postroad.core.errors import ConfigError, InvalidPayload, Unavailable
from postroad.core.outcomes import Ack
from tests.support.sqs_boundary import (
    CHANGED,
    KEYED,
    PLAIN,
    WATCHER,
    aws_fixture,  # noqa: F401
    envelope,
    refusal,
)

pytestmark = pytest.mark.on("sqs")

BY_QUEUE_AND_BY_TOPIC = pytest.mark.parametrize(
    ("queue", "destination", "operation"),
    [(KEYED, KEYED, "SendMessageBatch"), (WATCHER, CHANGED, "PublishBatch")],
    ids=["task", "event"],
)


def body_of(entry):
    return entry.get("MessageBody") or entry["Message"]


def drain(consumer, how_many):
    bodies = []
    for _ in range(how_many):
        (delivery,) = consumer.take()
        consumer.settle(Ack(delivery))
        bodies.append(delivery.envelope.body)
    return bodies


def test_only_the_entry_with_a_transient_error_is_sent_again(aws):
    tries = count()
    aws.fail_entries(
        "SendMessageBatch",
        "InternalError",
        lambda entry: body_of(entry) == "1" and next(tries) < 2,
        sender_fault=False,
    )
    assert aws.send(PLAIN, envelope(b"0"), envelope(b"1"), envelope(b"2")) == {}
    assert list(map(body_of, aws.entries("SendMessageBatch"))) == ["0", "1", "2", "1", "1"]
    assert aws.stats(PLAIN).ready == 3


def test_an_entry_that_is_refused_fails_its_own_send_and_no_other(aws):
    aws.fail_entries("SendMessageBatch", "InvalidMessageContents", lambda e: body_of(e) == "13")
    refused = aws.send(PLAIN, *(envelope(b"%d" % n) for n in range(25)))
    assert list(refused) == [13]
    assert isinstance(refused[13], ConfigError)
    assert "InvalidMessageContents" in str(refused[13])
    assert aws.stats(PLAIN).ready == 24


def test_an_entry_that_the_response_leaves_out_is_not_confirmed(aws):
    aws.hooks["SendMessageBatch"] = lambda request, forward: {"Successful": []}
    with pytest.raises(Unavailable, match="unanswered"):
        aws.send(PLAIN, envelope())


@BY_QUEUE_AND_BY_TOPIC
def test_nothing_overtakes_a_failed_entry_of_its_key(aws, queue, destination, operation):
    aws.declare(queue)
    messages = [envelope(b"%d" % n, "k", CHANGED.name) for n in range(3)]
    aws.fail_entries(operation, "InternalError", lambda e: body_of(e) == "1", sender_fault=False)
    with pytest.raises(Unavailable):
        aws.send(destination, *messages)
    aws.hooks.clear()
    assert aws.send(destination, *messages) == {}
    assert drain(aws.consumer(queue), 3) == [b"0", b"1", b"2"]
    assert aws.stats(queue).ready == 0


@BY_QUEUE_AND_BY_TOPIC
def test_a_send_whose_response_was_lost_is_stored_once(aws, queue, destination, operation):
    def lose_the_response(request, forward):
        forward(request)
        aws.hooks.clear()
        raise ConnectionClosedError(endpoint_url="")

    aws.declare(queue)
    aws.hooks[operation] = lose_the_response
    assert aws.send(destination, envelope(key="k", name=CHANGED.name)) == {}
    assert len(aws.requests(operation)) == 2
    assert aws.stats(queue).ready == 1


def test_two_sends_under_one_id_are_not_taken_for_a_repeat(site):
    site.deploy(key="key")
    for _ in range(2):
        site.work.using(id="same").enqueue(1, key="k")
    assert site.stats().ready == 2


def test_batches_are_filled_but_stay_within_ten_entries_and_their_bytes(aws):
    assert aws.send(PLAIN, *(envelope() for _ in range(25))) == {}
    assert sorted(len(each["Entries"]) for each in aws.requests("SendMessageBatch")) == [5, 10, 10]
    assert aws.send(PLAIN, *(envelope("€".encode() * 40_000) for _ in range(10))) == {}
    assert aws.stats(PLAIN).ready == 35


def test_a_body_over_the_limit_is_refused_by_its_bytes_with_the_remedy(site):
    with pytest.raises(InvalidPayload, match=r"over the limit of 983,040\. Set POSTROAD_BLOBS"):
        site.work.enqueue(1, pad="€" * (layout.MAX_BODY_BYTES // 3))


def test_attributes_count_towards_the_limit(aws):
    heavy = envelope(b"x" * layout.MAX_BODY_BYTES)
    heavy.headers = {"baggage": "x" * 20_000}
    (error,) = aws.send(PLAIN, heavy).values()
    assert isinstance(error, InvalidPayload)
    assert aws.requests("SendMessageBatch") == []


def test_a_topic_is_created_with_the_size_limit_of_a_queue(aws):
    assert aws.send(CHANGED, envelope(key="k")) == {}
    assert aws.requests("CreateTopic")[0]["Attributes"]["MaximumMessageSize"] == str(2**20)


def test_a_delay_to_an_ordered_queue_is_refused(aws):
    (error,) = aws.send(KEYED, envelope(), due=time.time() + 60).values()
    assert "cannot delay" in str(error)


@pytest.mark.parametrize(
    ("operation", "code"),
    [
        ("SendMessageBatch", "RequestThrottled"),
        ("CreateQueue", "AWS.SimpleQueueService.QueueDeletedRecently"),
    ],
)
def test_a_send_outlasts_throttling_and_a_name_that_is_not_free_yet(site, aws, operation, code):
    aws.fail(operation, refusal(code), times=4 if code == "RequestThrottled" else 2)
    site.work.enqueue(1)
    assert site.stats().ready == 1


def test_a_missing_permission_fails_the_send_at_once_and_is_named(site, aws):
    aws.fail("SendMessageBatch", refusal("AccessDenied", "Not authorized to sqs:sendmessage", 403))
    with pytest.raises(ConfigError, match=r"sqs:sendmessage\. Allow it in the caller's IAM policy"):
        site.work.enqueue(1)


def test_a_sender_recreates_a_deleted_queue(site, rig):
    site.work.enqueue(1)
    rig.client("sqs").delete_queue(QueueUrl=rig.queue_url("shop-work"))
    site.deploy(send_timeout=90)  # SQS reserves a deleted name for a minute.
    site.work.enqueue(2)
    assert site.stats().ready == 1


def test_the_postroad_attribute_is_read_as_json_or_as_base_64(aws, rig):
    sent = envelope(key="k")
    aws.send(PLAIN, sent)
    (entry,) = aws.entries("SendMessageBatch")
    attributes = entry["MessageAttributes"]
    meta = attributes["postroad"]
    meta["StringValue"] = base64.b64encode(meta["StringValue"].encode()).decode()
    rig.client("sqs").send_message(
        QueueUrl=rig.queue_url("shop-work"),
        MessageBody=entry["MessageBody"],
        MessageAttributes=attributes,
    )
    assert [delivery.envelope for delivery in aws.consumer(PLAIN).take(2)] == [sent, sent]


def test_an_event_has_no_attribute_that_a_filter_would_drop_it_for(aws):
    """The `aws` fixture checks the attributes."""
    sent = envelope(key='"é"', name=CHANGED.name)
    sent.headers = {"traceparent": "00-ab-cd-01", "tracestate": 'a="b\\"'}
    aws.declare(WATCHER)
    assert aws.send(CHANGED, sent) == {}
    assert [delivery.envelope for delivery in aws.consumer(WATCHER).take()] == [sent]
