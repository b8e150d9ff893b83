"""Processes that declare the same subscription differently, while AWS's reads lag."""

from collections import Counter

import pytest
from msgspec.structs import replace

from postroad.backends.sqs import topology
from postroad.core.specs import EventSpec
from postroad.runtime import io_thread
from tests.support.sqs_boundary import (
    CHANGED,
    REMOVED,
    WATCHER,
    aws_fixture,  # noqa: F401
    envelope,
)

pytestmark = pytest.mark.on("sqs")

ADDED = EventSpec("thing.added", "thing", key="key")


def watching(*events):
    return replace(WATCHER, events=events)


def freeze(aws, operation):
    """Answer every later request for the operation as the next one is answered."""
    responses = []

    def hook(request, forward):
        responses.append(forward(request))
        return responses[0]

    aws.hooks[operation] = hook


def delivered(aws, *events):
    for event in events:
        assert aws.send(event, envelope(key="k", name=event.name)) == {}
    return aws.stats(WATCHER).ready


def test_tags_that_lag_take_no_event_out_of_a_filter(aws):
    aws.declare(WATCHER)
    freeze(aws, "ListQueueTags")
    aws.declare(watching(CHANGED, REMOVED))
    assert delivered(aws, REMOVED) == 1
    aws.declare(WATCHER)
    assert delivered(aws, REMOVED) == 2


def test_a_filter_that_was_overwritten_from_stale_reads_is_repaired(aws, monkeypatch):
    aws.declare(WATCHER)
    freeze(aws, "ListQueueTags")
    freeze(aws, "GetSubscriptionAttributes")
    aws.declare(watching(CHANGED, REMOVED))
    aws.declare(watching(CHANGED, ADDED))
    aws.hooks.clear()
    monkeypatch.setattr(topology, "_RECHECK_AFTER", 0)
    for _ in range(2):  # A repair is a change, so it is checked too.
        io_thread.run(aws.broker.prune())
    assert delivered(aws, CHANGED, REMOVED, ADDED) == 3
    aws.calls.clear()
    io_thread.run(aws.broker.prune())
    assert aws.calls == []


def test_a_queue_that_was_removed_is_not_subscribed_again(aws, rig, monkeypatch):
    aws.declare(WATCHER)
    io_thread.run(aws.broker.inspector.remove(WATCHER))
    monkeypatch.setattr(topology, "_RECHECK_AFTER", 0)
    io_thread.run(aws.broker.prune())
    found = rig.client("sns").list_subscriptions_by_topic(TopicArn=rig.topic_arn("thing.fifo"))
    assert found["Subscriptions"] == []


def declare_as_sender(aws, *queues):
    io_thread.run(aws.broker.declare(queues, by_sender=True))


@pytest.mark.parametrize("ordered", [True, False])
def test_a_sender_adds_events_and_changes_nothing_else(aws, ordered):
    other = replace(CHANGED, key=None, retention=60)
    aws.declare(WATCHER)
    declare_as_sender(aws, replace(watching(other, REMOVED), ordered=ordered, partitions=2))
    assert delivered(aws, other, REMOVED) == 2
    catalog = io_thread.run(aws.broker.inspector.catalog())
    assert catalog.queues == {WATCHER.name: watching(CHANGED, REMOVED)}
    assert catalog.events == {CHANGED.name: CHANGED, REMOVED.name: REMOVED}


def test_a_sender_subscribes_a_queue_whose_creator_died_before_it_could(aws):
    aws.fail("Subscribe", RuntimeError("killed"))
    with pytest.raises(RuntimeError):
        aws.declare(WATCHER)
    declare_as_sender(aws, WATCHER)
    assert delivered(aws, CHANGED) == 1


def test_a_first_publish_reads_one_tag_however_many_subscriptions_there_are(aws):
    queues = [replace(WATCHER, name=f"shop.watch{n}") for n in range(10)]
    aws.declare(*queues)
    aws.calls.clear()
    declare_as_sender(aws, *queues)
    assert aws.send(CHANGED, envelope(key="k", name=CHANGED.name)) == {}
    assert Counter(call.operation for call in aws.calls) == {
        "GetQueueUrl": 10,
        "GetQueueAttributes": 10,
        "GetSubscriptionAttributes": 10,
        "CreateTopic": 2,
        "ListSubscriptionsByTopic": 1,
        "ListTagsForResource": 1,
        "PublishBatch": 1,
    }
    aws.calls.clear()
    aws.declare(*queues)
    assert sum("Tags" in call.operation for call in aws.calls) == 11
