"""Names, URLs, tags, attributes and errors. These tests need no server."""

import re

import pytest
from botocore import exceptions as boto
from botocore.parsers import ResponseParserError
from hypothesis import example, given
from hypothesis import strategies as st

from postroad.backends import create_broker
from postroad.backends.sqs import aws, codec, layout, tags
from postroad.backends.sqs.codec import DeadLetterReason, DeliveryState, OriginalReceipt
from postroad.backends.sqs.errors import (
    RequestRefused,
    ResourceMissing,
    TransientError,
    from_exception,
)
from postroad.backends.sqs.layout import SQSNames
from postroad.core.envelope import Envelope
from postroad.core.errors import ConfigError, Unavailable
from postroad.core.specs import EventSpec, QueueSpec
from postroad.core.urls import BrokerURL
from tests.support.sqs_boundary import check_entry, envelope, refusal

pytestmark = pytest.mark.xdist_group("sqs")

words = st.sampled_from(["a", "A", "-", "_", "dead", "-dead", "retry", "fifo", "é", "è", "x" * 70])
names = st.lists(st.lists(words, min_size=1, max_size=2).map("".join), min_size=1, max_size=3)
names = names.map(".".join)


def received(entry):
    attributes = {"SentTimestamp": "1000"}
    return entry | {"MessageId": "m", "Body": entry["MessageBody"], "Attributes": attributes}


@given(st.sets(names, min_size=2, max_size=30))
@example({"a.b", "a-b", "a_b", "a.b.dead", "a.b--dead", "a.b.-dead", "a.b.fifo", "a.b--retry"})
@example({"a." + "x" * 150 + "1", "a." + "x" * 150 + "2"})
def test_names_are_legal_and_never_collide(chosen):
    namespaces = [SQSNames(prefix) for prefix in ("a", "a_a", "n" * 24)]
    ordered = [QueueSpec(name, ordered=True) for name in chosen]
    queues = [
        name
        for namespace in namespaces
        for queue in ordered
        for name in namespace.all_queues(queue)
    ]
    queues += [namespace.main(QueueSpec(name)) for namespace in namespaces for name in chosen]
    topics = [namespace.topic(name) for namespace in namespaces for name in chosen]
    for made in (queues, topics):
        assert len(set(made)) == len(made)
        assert all(re.fullmatch(r"[\w-]+(\.fifo)?", n, re.ASCII) and len(n) <= 80 for n in made)
    assert sum(map(layout.is_main, queues)) == 2 * len(topics)


def test_the_names_of_version_1_stay_as_they_are():
    namespace = SQSNames("postroad")
    assert namespace.all_queues(QueueSpec("billing.card.charge", ordered=True)) == [
        "postroad-billing-card-charge--dead",
        "postroad-billing-card-charge--retry.fifo",
        "postroad-billing-card-charge.fifo",
    ]
    assert namespace.main(QueueSpec("my-app.run")) == "postroad-my-app-run--901fa1737d8508db"
    assert namespace.topic("order.created") == "postroad-order-created.fifo"


@pytest.mark.parametrize(
    ("url", "hint"),
    [
        ("sqs://AKIA:hunter2@eu-west-1", "takes no user or password"),
        ("sqs://localhost:4566", "AWS_ENDPOINT_URL"),
        ("sqs://sqs.eu-west-1.amazonaws.com", "does not name a region"),
        ("sqs://eu-west-1/my-stage", "cannot be a namespace"),
        ("sqs://?endpoint=hunter2", "Did you mean 'endpoint_url'"),
    ],
)
def test_a_bad_url_is_refused_with_the_remedy_and_without_its_secret(url, hint):
    with pytest.raises(ConfigError, match=hint) as caught:
        create_broker(BrokerURL(url))
    assert "hunter2" not in str(caught.value)


def test_a_missing_client_library_names_the_extra(monkeypatch):
    monkeypatch.setattr(aws, "find_spec", lambda name: None)
    with pytest.raises(ConfigError, match=r"postroad\[sqs\]"):
        create_broker(BrokerURL("sqs://"))


@given(
    body=st.binary(max_size=30) | st.text(max_size=30).map(str.encode),
    key=st.none() | st.text(max_size=200),
    headers=st.dictionaries(st.sampled_from(["traceparent", "AWS.x"]), st.text(max_size=9)),
    error=st.text(max_size=30),
)
@example(body='"\uffff"'.encode(), key="", headers={"traceparent": ""}, error="\ufffe")
def test_any_message_travels_in_characters_that_sqs_allows(body, key, headers, error):
    sent = Envelope("id", "work", key, "tid", "parent", 1e9 + 0.1, body, headers or None)
    progress = DeliveryState(3, 1, True, failure=DeadLetterReason(error, error, 3, 1.5))
    entry = codec.to_entry(sent, progress)
    check_entry(entry | {"MessageGroupId": codec.group_id(key or "")})
    assert codec.from_message(received(entry)) == (sent, progress)


def test_the_largest_message_still_fits_as_a_retry_or_dead_letter():
    largest = envelope(b"x" * layout.MAX_BODY_BYTES, key="\1" * 255)
    failure = DeadLetterReason("\1" * 2_000, "\1" * 16_000, 15, 1e9)
    for progress in (
        DeliveryState(anchor=OriginalReceipt("h" * 1_024, 1e9)),
        DeliveryState(failure=failure),
    ):
        entry = codec.to_entry(largest, progress)
        assert check_entry(entry) <= 2**20
        assert codec.from_message(received(entry))[0] == largest


@given(names, st.text(max_size=300))
def test_a_spec_round_trips_through_legal_tags_even_when_it_replaces_a_longer_one(name, key):
    spec = QueueSpec(name, (EventSpec(name, name, key),), key)
    longer = QueueSpec(name, (EventSpec(name, name, key + "x" * 500),), key + "x" * 500)
    written = tags.of_queue(spec)
    for tag, value in written.items():
        assert re.fullmatch(r"[\w+=.:/@-]{1,128}", tag, re.ASCII)
        assert re.fullmatch(r"[\w+=.:/@-]{1,256}", value, re.ASCII)
    assert tags.to_queue(tags.of_queue(longer) | written, "q") == spec


@pytest.mark.parametrize(
    ("cause", "kind"),
    [
        (refusal("RequestThrottled", status=403), TransientError),
        (refusal("KMS.ThrottlingException"), TransientError),
        (refusal("", status=502), TransientError),
        (refusal("AWS.SimpleQueueService.NonExistentQueue"), ResourceMissing),
        (refusal("NotFound", status=404), ResourceMissing),
        (refusal("AWS.SimpleQueueService.QueueDeletedRecently"), Unavailable),
        (refusal("OverLimit", status=403), Unavailable),
        (refusal("ExpiredToken", status=403), Unavailable),
        (refusal("AccessDenied", status=403), RequestRefused),
        (refusal("SignatureDoesNotMatch", "x-amz-security-token:hunter2", 403), RequestRefused),
        (boto.ConnectionClosedError(endpoint_url="http://me:hunter2@host"), TransientError),
        (boto.ReadTimeoutError(endpoint_url="http://me:hunter2@host"), Unavailable),
        (boto.ProxyConnectionError(proxy_url="http://me:hunter2@host"), Unavailable),
        (boto.CredentialRetrievalError(provider="process", error_msg="hunter2"), Unavailable),
        (boto.IncompleteReadError(actual_bytes=1, expected_bytes=2), TransientError),
        (ResponseParserError("<html>hunter2"), TransientError),
        (boto.ProfileNotFound(profile="typo"), ConfigError),
    ],
)
def test_errors_are_classified_and_contain_no_secret(cause, kind):
    error = from_exception("sqs:SendMessage", cause)
    assert type(error) is kind
    assert "sqs:SendMessage" in str(error)
    assert "hunter2" not in str(error)
