"""Encoding messages as JSON text, which any driver can pass to `postroad.store(text)`."""

import time
from collections.abc import Sequence
from itertools import groupby

from postroad.backends.shared.records import to_json
from postroad.backends.shared.sql import to_columns
from postroad.backends.shared.turns import tenant_at_send
from postroad.core.envelope import Envelope, Outgoing
from postroad.core.specs import EventSpec


def to_batch(messages: Sequence[Outgoing]) -> str:
    """Encode the messages as runs. A run is consecutive messages with the same destination."""
    now = time.time()
    runs = []
    for destination, same in groupby(messages, lambda message: message.destination):
        group = list(same)
        run: dict[str, object]
        if isinstance(destination, EventSpec):
            run = {"event": destination.name, "retention": destination.retention}
        else:
            run = {"queue": destination.name, "ordered": destination.ordered}
            if destination.tenant:
                run["tenants"] = list(map(tenant_at_send, group))
        # Send delays instead of due times, so that a server with a fast clock delivers nothing
        # early.
        packed = [pack(m.envelope, 0 if m.due is None else max(m.due - now, 0)) for m in group]
        runs.append(run | {"spec": to_json(destination), "messages": packed})
    return to_json(runs)


def pack(envelope: Envelope, delay: float = 0) -> tuple[object, ...]:
    """A message as `postroad.unpack` reads it."""
    return delay, *to_columns(envelope)
