"""Messages and dead letters as `Admin` returns them. The fields are those of `--json` output."""

import json
from dataclasses import dataclass, field, fields
from datetime import UTC, datetime
from typing import Any, Self

import msgspec

from postroad.admin.edits import original_in
from postroad.core import app_headers
from postroad.core.envelope import Envelope, StoredLetter
from postroad.core.priorities import level_of
from postroad.core.specs import QueueSpec
from postroad.core.tenants import stated_tenant, tenant_in_body
from postroad.ports.broker import QueuedMessage


@dataclass(frozen=True, slots=True, kw_only=True)
class _MessageDetails:
    """The fields that waiting messages and dead letters have in common."""

    id: str
    tid: str
    queue: str
    name: str
    """The task's or event's name."""
    key: str | None
    parent_id: str | None
    published_at: datetime
    body: bytes = field(repr=False)

    @property
    def payload(self) -> Any:
        """The body as plain JSON values, or None if it is not JSON."""
        try:
            return json.loads(self.body)
        except (ValueError, RecursionError):
            return None

    @classmethod
    def _from_envelope(cls, queue: str, envelope: Envelope, **others: Any) -> Self:
        return cls(
            id=envelope.id,
            tid=envelope.tid,
            queue=queue,
            name=envelope.name,
            key=envelope.key,
            parent_id=envelope.parent_id,
            published_at=datetime.fromtimestamp(envelope.published_at, UTC),
            body=envelope.body,
            **others,
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class WaitingMessage(_MessageDetails):
    """A message that `peek` has found."""

    attempt: int
    """The number of the attempt that comes next."""
    due: datetime | None
    """When a delayed message may run."""
    priority: str | None
    """None if the task has no `priority`."""
    tenant: str | None
    """None if the handler has no `tenant`, and empty if the message's field is null."""


@dataclass(frozen=True, slots=True, kw_only=True)
class DeadMessage(_MessageDetails):
    """A dead letter, with the error of its last attempt."""

    error: str
    traceback: str = field(repr=False)
    attempts: int
    failed_at: datetime
    original_payload: str | None
    """If an operator has edited the payload, the one that was first sent, as text."""
    priority: str | None
    """None if the task has no `priority`."""
    headers: dict[str, str] = field(repr=False)
    """Those from `@app.headers`."""


def describe_waiting(queue: QueueSpec, message: QueuedMessage) -> WaitingMessage:
    envelope = message.envelope
    return WaitingMessage._from_envelope(
        queue.name,
        envelope,
        attempt=message.attempt,
        due=None if message.due is None else datetime.fromtimestamp(message.due, UTC),
        priority=queue.priority and level_of(envelope, queue.priority),
        tenant=queue.tenant
        and (stated_tenant(envelope) or tenant_in_body(queue.tenant, envelope.body, {})),
    )


def describe_dead(queue: QueueSpec, letter: StoredLetter) -> DeadMessage:
    original = original_in(letter.envelope)
    return DeadMessage._from_envelope(
        queue.name,
        letter.envelope,
        error=letter.error,
        traceback=letter.traceback,
        attempts=letter.attempts,
        failed_at=datetime.fromtimestamp(letter.failed_at, UTC),
        original_payload=None if original is None else original.decode(errors="backslashreplace"),
        priority=queue.priority and level_of(letter.envelope, queue.priority),
        headers=app_headers.from_wire(letter.envelope.headers),
    )


def to_json_fields(message: _MessageDetails) -> dict[str, object]:
    """The fields for JSON output. The body is copied as text, so no number loses a digit."""
    try:
        text = msgspec.json.format(message.body.decode(), indent=0)
        content: dict[str, object] = {"payload": msgspec.Raw(text)}
    except (ValueError, RecursionError):
        content = {"payload": None, "body_base64": message.body}
    others = {each.name: getattr(message, each.name) for each in fields(message)}
    del others["body"]
    return {"id": message.id, "tid": message.tid} | content | others
