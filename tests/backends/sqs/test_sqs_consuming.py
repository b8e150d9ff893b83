"""Receiving, renewing and settling, with the AWS errors and limits that moto does not simulate."""

import json
import time

import pytest
from botocore.exceptions import ConnectionClosedError
from msgspec.structs import astuple

from postroad.backends.sqs import layout
from postroad.core.errors import ConfigError, Unavailable
from postroad.core.outcomes import Ack, Dead, Release, RetryLater
from postroad.runtime import io_thread
from tests.support.sqs_boundary import (
    KEYED,
    PLAIN,
    aws_fixture,  # noqa: F401
    envelope,
    refusal,
)
from tests.support.waiting import until

pytestmark = pytest.mark.on("sqs")

HOURS = 3_600
EITHER_KIND = pytest.mark.parametrize("queue", [PLAIN, KEYED], ids=["plain", "keyed"])


def counts(aws, queue):
    """Return the numbers of ready, unacked, delayed and dead messages."""
    return astuple(aws.stats(queue))[1:5]


def dead_letters(aws, queue):
    async def read():
        return [each async for page in aws.broker.inspector.dead_letters(queue) for each in page]

    return io_thread.run(read())


def expire_original(rig, aws):
    """Make the first hidden original visible, as SQS does when its 12 hours are over."""
    handle = aws.entries("ChangeMessageVisibilityBatch")[0]["ReceiptHandle"]
    rig.client("sqs").change_message_visibility(
        QueueUrl=rig.queue_url("shop-keyed.fifo"), ReceiptHandle=handle, VisibilityTimeout=0
    )


def test_a_delete_that_fails_within_a_batch_can_be_repeated(aws):
    aws.send(PLAIN, envelope(), envelope())
    consumer = aws.consumer(PLAIN)
    acks = [Ack(delivery) for delivery in consumer.take(2)]
    aws.fail_entries(
        "DeleteMessageBatch", "InternalError", lambda e: e["Id"] == "1", sender_fault=False
    )
    with pytest.raises(Unavailable):
        consumer.settle(*acks)
    assert counts(aws, PLAIN) == (0, 1, 0, 0)
    aws.hooks.clear()
    consumer.settle(*acks)
    assert counts(aws, PLAIN) == (0, 0, 0, 0)


def test_a_renewal_that_fails_within_a_batch_loses_that_message_alone(aws):
    aws.send(PLAIN, envelope(), envelope())
    consumer = aws.consumer(PLAIN)
    kept, lost = consumer.take(2)
    aws.fail_entries("ChangeMessageVisibilityBatch", "MessageNotInflight", lambda e: e["Id"] == "1")
    consumer.extend(kept, lost)
    assert consumer.lost_deliveries == [lost]
    consumer.settle(Ack(kept), Dead(lost, "Error", "", 1))
    assert counts(aws, PLAIN) == (0, 1, 0, 0)


@EITHER_KIND
def test_an_original_stays_until_its_copy_is_stored_and_is_copied_once(aws, queue):
    aws.send(queue, envelope(b"1", "a"), envelope(b"2", "b"))
    consumer = aws.consumer(queue)
    outcomes = [Dead(delivery, "Error", "", 1) for delivery in consumer.take(2)]
    # This code also stands for a bad receipt. On a send it must not be ignored.
    aws.fail_entries("SendMessageBatch", "InvalidParameterValue", lambda e: e["MessageBody"] == "2")
    with pytest.raises(ConfigError):
        consumer.settle(*outcomes)
    assert counts(aws, queue) == (0, 1, 0, 1)
    aws.hooks.clear()
    aws.fail("DeleteMessageBatch", refusal("ExpiredToken"))
    with pytest.raises(Unavailable):
        consumer.settle(*outcomes)
    consumer.settle(*outcomes)
    assert counts(aws, queue) == (0, 0, 0, 2)


def test_at_most_once_runs_only_what_was_surely_deleted(aws):
    aws.send(PLAIN, envelope(), envelope())
    aws.fail_entries("DeleteMessageBatch", "ReceiptHandleIsInvalid", lambda e: e["Id"] == "1")
    assert len(aws.consumer(PLAIN, ack_first=True).poll(2)) == 1
    assert counts(aws, PLAIN) == (0, 1, 0, 0)


@pytest.mark.parametrize("cause", ["delay", "backoff"])
def test_a_wait_past_fifteen_minutes_is_split_into_delays_and_is_never_early(aws, cause):
    delays = []

    def skip_the_delay(request, forward):
        (entry,) = request["Entries"]
        delays.append(entry["DelaySeconds"])
        aws.skip(entry["DelaySeconds"])
        return forward(request | {"Entries": [entry | {"DelaySeconds": 0}]})

    sent, consumer = envelope(), aws.consumer(PLAIN)
    aws.hooks["SendMessageBatch"] = skip_the_delay
    started = time.time()
    if cause == "delay":
        aws.send(PLAIN, sent, due=started + 3_000)
    else:
        aws.send(PLAIN, sent)
        consumer.settle(RetryLater(*consumer.take(), 3_000))
    (delivery,) = consumer.take()
    assert [delay for delay in delays if delay][:-1] == [900, 900, 900]
    assert 3_000 - (time.time() - started) <= sum(delays) <= 3_000
    assert (delivery.envelope, delivery.crashes, delivery.redelivered) == (sent, 0, False)
    assert delivery.attempt == (1 if cause == "delay" else 2)
    assert counts(aws, PLAIN) == (0, 1, 0, 0)


@EITHER_KIND
def test_a_message_is_reported_lost_before_a_lease_would_pass_twelve_hours(aws, queue):
    aws.send(queue, envelope(key="k"))
    consumer = aws.consumer(queue, lease=HOURS)
    (delivery,) = consumer.take()
    aws.skip(10.5 * HOURS)
    consumer.extend(delivery)
    assert consumer.lost_deliveries == []
    aws.skip(0.5 * HOURS)
    aws.calls.clear()
    consumer.extend(delivery)
    assert consumer.lost_deliveries == [delivery]
    consumer.settle(Ack(delivery))
    assert {call.operation for call in aws.calls} <= {"ReceiveMessage"}


def test_a_lease_that_sqs_cannot_renew_is_refused_at_start_up(site):
    worker = site.worker(lease="7h", wait=False)
    assert worker.wait() != 0
    assert "shop.work has a lease of 7 h, and on SQS the longest is 6 h" in worker.log
    assert "Traceback" not in worker.log


def test_a_keyed_retry_hides_its_original_for_no_more_than_is_left(aws):
    aws.send(KEYED, envelope(key="k"))
    consumer = aws.consumer(KEYED)
    (delivery,) = consumer.take()
    aws.skip(5 * HOURS)
    consumer.settle(RetryLater(delivery, 0))
    hidden = aws.entries("ChangeMessageVisibilityBatch")[-1]
    assert 6.5 * HOURS < hidden["VisibilityTimeout"] < 7 * HOURS


def test_a_key_that_fails_past_twelve_hours_resumes_at_the_same_message(aws, rig):
    first = envelope(b"1", "k")
    aws.send(KEYED, first, envelope(b"2", "k"))
    consumer = aws.consumer(KEYED)
    consumer.settle(RetryLater(*consumer.take(), 24 * HOURS))
    aws.skip(layout.MAX_HOLD)
    # Wait until the retry copy has been deleted.
    until(lambda: not consumer.poll() and counts(aws, KEYED) == (1, 1, 0, 0))
    expire_original(rig, aws)
    (again,) = consumer.take()
    assert (again.envelope, again.attempt, again.redelivered) == (first, 1, True)


def test_a_retry_copy_never_runs_beside_an_original_that_came_back(aws, rig):
    aws.send(KEYED, envelope(b"1", "k"), envelope(b"2", "k"))
    consumer = aws.consumer(KEYED)
    consumer.settle(RetryLater(*consumer.take(), 0))
    expire_original(rig, aws)
    taken = []
    until(lambda: taken.extend(consumer.poll(5)) or counts(aws, KEYED) == (1, 1, 0, 0))
    assert [(each.envelope.body, each.attempt) for each in taken] == [(b"1", 1)]


def test_a_keyed_backoff_outlives_its_consumer_and_is_neither_early_nor_a_crash(aws):
    aws.send(KEYED, envelope(b"1", "k"), envelope(b"2", "k"))
    stopped = aws.consumer(KEYED)
    (delivery,) = stopped.take()
    failed_at = time.time()
    stopped.settle(RetryLater(delivery, 2.5))
    stopped.close()
    (retry,) = aws.consumer(KEYED).take()
    assert time.time() - failed_at >= 2.5
    assert (retry.envelope.body, retry.attempt, retry.crashes) == (b"1", 2, 0)


@EITHER_KIND
def test_giving_back_is_never_counted_as_a_crash(aws, queue):
    aws.send(queue, envelope(key="k"))
    consumer = aws.consumer(queue)
    for _ in range(3):
        consumer.settle(Release(*consumer.take()))
    (delivery,) = consumer.take()
    assert (delivery.attempt, delivery.crashes, delivery.redelivered) == (1, 0, True)


def test_a_redrive_gets_a_new_deduplication_id_and_keeps_refused_letters(aws):
    async def redrive_all():
        async for page in aws.broker.inspector.dead_letters(KEYED):
            try:
                await aws.broker.inspector.redrive(KEYED, page)
            except ConfigError as error:
                refused.append(error)

    refused = []
    aws.send(KEYED, envelope(b"1", "a"), envelope(b"2", "b"))
    consumer = aws.consumer(KEYED)
    consumer.settle(*(Dead(delivery, "Error", "", 1) for delivery in consumer.take(2)))
    consumer.close()
    aws.fail_entries("SendMessageBatch", "AccessDenied", lambda e: e["MessageBody"] == "2")
    io_thread.run(redrive_all())
    assert len(refused) == 1
    assert [letter.envelope.body for letter in dead_letters(aws, KEYED)] == [b"2"]
    # Check the ids themselves. SQS remembers a deduplication id for five minutes, but moto forgets
    # it when the message is deleted.
    sends = [r for r in aws.requests("SendMessageBatch") if r["QueueUrl"].endswith("keyed.fifo")]
    assert len({e["MessageDeduplicationId"] for r in sends for e in r["Entries"]}) == 4


def test_dead_letters_are_found_though_a_short_poll_misses_them(aws):
    aws.send(PLAIN, envelope())
    consumer = aws.consumer(PLAIN)
    consumer.settle(Dead(*consumer.take(), "Error", "", 1))
    aws.hooks["ReceiveMessage"] = lambda request, forward: (
        forward(request) if request["WaitTimeSeconds"] else {}
    )
    assert len(dead_letters(aws, PLAIN)) == 1


def test_an_idle_queue_costs_one_long_poll_however_often_it_is_asked(aws):
    aws.declare(PLAIN)
    consumer = aws.consumer(PLAIN)
    aws.calls.clear()
    assert not any(consumer.poll(10) for _ in range(50))
    until(lambda: len(aws.calls) > 1)
    assert [call.request["WaitTimeSeconds"] for call in aws.calls] == [0, 20]


def test_a_long_poll_that_is_cut_does_not_wait_its_whole_length_again(aws):
    def drop_long_polls(request, forward):
        if request["WaitTimeSeconds"] == 20:
            raise ConnectionClosedError(endpoint_url="")
        return forward(request)

    aws.declare(PLAIN)
    aws.hooks["ReceiveMessage"] = drop_long_polls
    assert aws.consumer(PLAIN).poll() == []
    until(lambda: len(aws.requests("ReceiveMessage")) == 3)
    assert [each["WaitTimeSeconds"] for each in aws.requests("ReceiveMessage")] == [0, 20, 1]


def test_a_message_received_after_the_stop_goes_back_unchanged(aws):
    aws.declare(PLAIN)
    stopped = aws.consumer(PLAIN)
    assert stopped.poll() == []
    until(lambda: len(aws.requests("ReceiveMessage")) == 2)
    stopped.close()
    aws.send(PLAIN, envelope())
    until(lambda: aws.requests("DeleteMessageBatch"))
    (delivery,) = aws.consumer(PLAIN).take()
    assert (delivery.crashes, delivery.redelivered) == (0, False)


def test_a_message_of_a_newer_version_is_left_for_a_newer_worker(aws, rig, caplog):
    aws.declare(PLAIN)
    newer = {"postroad": {"DataType": "String", "StringValue": json.dumps({"version": 2})}}
    rig.client("sqs").send_message(
        QueueUrl=rig.queue_url("shop-work"), MessageBody="?", MessageAttributes=newer
    )
    aws.send(PLAIN, envelope(b"1"))
    consumer = aws.consumer(PLAIN)
    (delivery,) = consumer.take()
    consumer.settle(Ack(delivery))
    assert delivery.envelope.body == b"1"
    assert "has format version 2" in caplog.text
    assert counts(aws, PLAIN) == (0, 1, 0, 0)
