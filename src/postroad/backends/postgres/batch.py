"""Messages as the one parameter of `postroad.store(text)`, which any driver can call."""

import time
from collections.abc import Sequence
from itertools import groupby

from postroad.backends.shared.records import to_json
from postroad.backends.shared.sql import to_columns
from postroad.core.envelope import Envelope, Outgoing
from postroad.core.specs import EventSpec


def to_batch(messages: Sequence[Outgoing]) -> str:
    now = time.time()
    runs = []
    for destination, group in groupby(messages, lambda message: message.destination):
        run: dict[str, object]
        if isinstance(destination, EventSpec):
            run = {"event": destination.name, "retention": destination.retention}
        else:
            run = {"queue": destination.name, "ordered": destination.ordered}
        # Delays and not moments, so that a server whose clock is ahead delivers nothing early.
        packed = [pack(m.envelope, 0 if m.due is None else max(m.due - now, 0)) for m in group]
        runs.append(run | {"spec": to_json(destination), "messages": packed})
    return to_json(runs)


def pack(envelope: Envelope, delay: float = 0) -> tuple[object, ...]:
    """A message as `postroad.unpack` reads it."""
    return delay, *to_columns(envelope)
