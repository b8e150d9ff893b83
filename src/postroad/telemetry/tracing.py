"""OpenTelemetry spans around sends and calls. There are none until the user sets up a tracer."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from postroad.core.envelope import Envelope, Outgoing
from postroad.core.message import Message
from postroad.core.retry import Snooze, unwrap_group

if TYPE_CHECKING:
    from opentelemetry.trace import Span

_SYSTEMS = {"sqs": "aws_sqs", "postgres": "postgresql"}


def is_set_up() -> bool:
    """Whether the user has set up a tracer provider. Asking does not import OpenTelemetry."""
    trace = sys.modules.get("opentelemetry.trace")
    return trace is not None and not isinstance(
        trace.get_tracer_provider(), trace.ProxyTracerProvider | trace.NoOpTracerProvider
    )


@contextmanager
def sending(backend: str, message: Outgoing) -> Iterator[None]:
    """A span around a send. Its context is added to the message's headers."""
    from opentelemetry import propagate, trace

    destination, envelope = message.destination.name, message.envelope
    attributes = _attributes(backend, "send", destination, envelope)
    with (
        trace.get_tracer("postroad").start_as_current_span(
            f"send {destination}", kind=trace.SpanKind.PRODUCER, attributes=attributes
        ) as span,
        _recording_error_type(span),
    ):
        envelope.headers = envelope.headers or {}
        propagate.inject(envelope.headers)
        yield


@contextmanager
def processing(backend: str, message: Message) -> Iterator[None]:
    """A span around a handler's call, which continues the sender's trace."""
    from opentelemetry import context, propagate, trace

    envelope = message._delivery.envelope
    attributes = _attributes(backend, "process", message.queue, envelope)
    attributes["postroad.attempt"] = message.attempt
    # Attaching the sender's context lets its baggage reach the handler and what the handler sends.
    token = context.attach(propagate.extract(envelope.headers or {}, context.Context()))
    sender = trace.get_current_span().get_span_context()
    snooze = None
    try:
        with (
            trace.get_tracer("postroad").start_as_current_span(
                f"process {message.queue}",
                kind=trace.SpanKind.CONSUMER,
                attributes=attributes,
                links=[trace.Link(sender)] if sender.is_valid else [],
            ) as span,
            _recording_error_type(span),
        ):
            try:
                yield
            except Exception as error:
                if not isinstance(unwrap_group(error), Snooze):
                    raise
                span.set_attribute("postroad.snoozed", True)
                snooze = error
    finally:
        context.detach(token)
    if snooze is not None:  # It is raised only now, so that the span does not count as failed.
        raise snooze


def _attributes(
    backend: str, operation: str, destination: str, envelope: Envelope
) -> dict[str, str | int]:
    return {
        "messaging.system": _SYSTEMS.get(backend, backend),
        "messaging.operation.name": operation,
        "messaging.operation.type": operation,
        "messaging.destination.name": destination,
        "messaging.message.id": envelope.id,
        "messaging.message.conversation_id": envelope.tid,
        "messaging.message.body.size": len(envelope.body),
    }


@contextmanager
def _recording_error_type(span: "Span") -> Iterator[None]:
    try:
        yield
    except Exception as error:
        span.set_attribute("error.type", type(error).__qualname__)
        raise
