"""The statements that store messages, on Postroad's connection or in a user's transaction."""

import time
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from postroad.backends.shared.records import to_json
from postroad.backends.shared.sql import load_statements, to_columns
from postroad.backends.shared.turns import FILED_OFFSET, tenant_at_send
from postroad.core.envelope import Outgoing
from postroad.core.specs import EventSpec, QueueSpec

SQL = load_statements(__package__, "produce.sql")


def statements_for(messages: Sequence[Outgoing]) -> Iterator[tuple[str, list[Any]]]:
    """Yield each statement to run, with a list that has the parameters for each of its runs."""
    now = time.time()
    for destination, run in groupby(messages, lambda message: message.destination):
        if isinstance(destination, EventSpec):
            rows = [(now + destination.retention, *to_columns(m.envelope)) for m in run]
            yield SQL["save_event"], [(destination.name, to_json(destination))]
            yield SQL["append_to_log"], rows
            yield SQL["fan_out"], [{"count": len(rows), "now": now}]
        else:
            declared = destination.name, to_json(destination), destination.ordered
            yield SQL["add_queue"], [declared]
            yield SQL["enqueue"], [task_row(destination, message, now) for message in run]


def task_row(queue: QueueSpec, message: Outgoing, now: float) -> tuple[Any, ...]:
    lane = message.envelope.key if queue.ordered else None
    due = now if message.due is None else max(message.due, now)
    tenant = tenant_at_send(message) if queue.tenant else None
    if tenant is not None:
        due -= FILED_OFFSET
    return queue.name, lane, due, tenant, *to_columns(message.envelope)
