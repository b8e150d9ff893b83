"""The `aws` fixture, which lets a test see and change every request that the backend makes.

It also checks each request against botocore's model and AWS's documented limits, because moto does
not enforce them.
"""

import re
import time
from types import SimpleNamespace

import pytest
from botocore.exceptions import ClientError
from botocore.validate import validate_parameters

from postroad.backends import create_broker
from postroad.backends.sqs import received, sender, settler
from postroad.backends.sqs.aws import AWSClient
from postroad.core.envelope import Envelope, Outgoing, new_id
from postroad.core.specs import EventSpec, QueueSpec
from postroad.core.urls import BrokerURL
from postroad.ports.broker import ConsumerSpec, Credit
from postroad.runtime import io_thread
from tests.support.waiting import until

PLAIN = QueueSpec("shop.work")
KEYED = QueueSpec("shop.keyed", key="key", ordered=True)
CHANGED = EventSpec("thing.changed", "thing", key="key")
REMOVED = EventSpec("thing.removed", "thing", key="key")
WATCHER = QueueSpec("shop.watch", events=(CHANGED,), ordered=True)

_TEXT = re.compile("[\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]+")
_TOKEN = re.compile("[!-~]{1,128}")


def check_entry(entry):
    """Assert that AWS would accept the entry, and return its size as AWS counts it."""
    attributes = entry["MessageAttributes"]
    texts = [entry.get("MessageBody") or entry["Message"]]
    texts += [text for name, value in attributes.items() for text in (name, *value.values())]
    assert all(map(_TEXT.fullmatch, texts))
    if "Message" in entry:  # SNS's filters are reported to drop an event with such an attribute.
        assert not any(re.search(r'["\\]', text) for text in texts[1:])
    assert len(attributes) <= 10
    assert 0 <= entry.get("DelaySeconds", 0) <= 900
    for token in ("MessageGroupId", "MessageDeduplicationId"):
        assert _TOKEN.fullmatch(entry.get(token, "-"))
    return sum(len(text.encode()) for text in texts)


def _check_limits(operation, request):
    entries = request.get("Entries") or request.get("PublishBatchRequestEntries") or []
    assert len(entries) <= 10
    assert all(0 <= each.get("VisibilityTimeout", 0) <= 43_200 for each in (request, *entries))
    assert request.get("WaitTimeSeconds", 0) <= 20
    if operation in ("SendMessageBatch", "PublishBatch"):
        assert sum(map(check_entry, entries)) <= 2**20
        assert "DelaySeconds" not in entries[0] or not request["QueueUrl"].endswith(".fifo")


def refusal(code, message="No.", status=400):
    """Build the exception that botocore raises for an error response."""
    response = {"Error": {"Code": code, "Message": message}}
    return ClientError(response | {"ResponseMetadata": {"HTTPStatusCode": status}}, "Operation")


def envelope(body=b"{}", key=None, name="work"):
    return Envelope(new_id(), name, key, "tid", None, time.time(), body)


class AWSInterceptor:
    """An SQS broker with blocking methods. It records its requests in `calls`."""

    def __init__(self, rig, monkeypatch):
        self.broker = create_broker(BrokerURL(rig.url))
        self.calls = []
        self.hooks = {}
        """By operation name, a `hook(request, forward)` that returns the response."""
        self.violations = []
        self.consumers = []
        self._skipped = 0
        make_client = AWSClient._client
        monkeypatch.setattr(
            AWSClient, "_client", lambda *args: _InterceptedClient(self, make_client(*args))
        )
        clock = SimpleNamespace(time=lambda: time.time() + self._skipped, monotonic=time.monotonic)
        for module in (received, sender, settler):
            monkeypatch.setattr(module, "time", clock)

    def skip(self, seconds):
        """Move the backend's wall clock forward."""
        self._skipped += seconds

    def requests(self, operation):
        return [call.request for call in self.calls if call.operation == operation]

    def entries(self, operation):
        return [entry for request in self.requests(operation) for entry in request["Entries"]]

    def fail(self, operation, error, times=1):
        """Make the next `times` requests for the operation raise the error."""
        errors = [error] * times

        def hook(request, forward):
            if errors:
                raise errors.pop()
            return forward(request)

        self.hooks[operation] = hook

    def fail_entries(self, operation, code, which=lambda entry: True, *, sender_fault=True):
        """Fail some entries of each batch. As on AWS, the rest succeed and the status is 200."""

        def hook(request, forward):
            field = next(name for name in request if name.endswith("Entries"))
            bad = [entry for entry in request[field] if which(entry)]
            good = [entry for entry in request[field] if entry not in bad]
            response = forward(request | {field: good}) if good else {}
            failed = [{"Id": e["Id"], "Code": code, "SenderFault": sender_fault} for e in bad]
            return response | {"Failed": response.get("Failed", []) + failed}

        self.hooks[operation] = hook

    def declare(self, *queues):
        io_thread.run(self.broker.declare(queues))

    def send(self, destination, *envelopes, due=None):
        return io_thread.run(self.broker.send([Outgoing(destination, e, due) for e in envelopes]))

    def stats(self, queue):
        return io_thread.run(self.broker.inspector.stats([queue]))[0]

    def consumer(self, queue, lease=30, ack_first=False):
        self.consumers.append(_BlockingConsumer(self.broker, ConsumerSpec(queue, lease, ack_first)))
        return self.consumers[-1]


class _InterceptedClient:
    """Wraps a botocore client, to record, check and hook its requests."""

    def __init__(self, interceptor, client):
        self._interceptor, self._client = interceptor, client

    def __getattr__(self, method):
        interceptor, meta = self._interceptor, self._client.meta
        operation = meta.method_to_api_mapping[method]

        def forward(request):
            return getattr(self._client, method)(**request)

        def call(**request):
            service = meta.service_model
            interceptor.calls.append(
                SimpleNamespace(service=service.service_name, operation=operation, request=request)
            )
            try:
                validate_parameters(request, service.operation_model(operation).input_shape)
                _check_limits(operation, request)
            except Exception as violation:
                # The backend might swallow an exception, so the fixture reports it at the end.
                interceptor.violations.append((operation, violation))
            hook = interceptor.hooks.get(operation)
            return hook(request, forward) if hook else forward(request)

        return call


class _BlockingConsumer:
    """Drives a consumer from the test's thread, and acts as its listener."""

    def __init__(self, broker, source):
        async def open_consumer():
            return broker.consumer([source], self)

        self.port = io_thread.run(open_consumer())
        self.queue = source.spec.name
        self.lost_deliveries = []

    def wake(self):
        """Tests poll, so they need no wake-up."""

    def lost(self, deliveries):
        self.lost_deliveries += deliveries

    def poll(self, limit=1):
        return io_thread.run(
            self.port.settle_and_fetch([], [Credit(self.queue, limit, 2**24, limit)])
        )

    def take(self, count=1):
        taken = []
        until(lambda: taken.extend(self.poll(count - len(taken))) or len(taken) == count)
        return taken

    def settle(self, *outcomes):
        io_thread.run(self.port.settle_and_fetch(outcomes, []))

    def extend(self, *deliveries):
        io_thread.run(self.port.extend(deliveries))

    def close(self):
        io_thread.run(self.port.close())


@pytest.fixture(name="aws")
def aws_fixture(rig, monkeypatch):
    interceptor = AWSInterceptor(rig, monkeypatch)
    yield interceptor
    for consumer in interceptor.consumers:
        consumer.close()
    io_thread.run(interceptor.broker.close())
    assert interceptor.violations == []
