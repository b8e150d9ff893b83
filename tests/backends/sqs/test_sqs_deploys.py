"""Processes that declare the same subscription differently, while AWS's reads lag."""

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
