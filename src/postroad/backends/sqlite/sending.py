"""The statements that store messages, on Postroad's connection or in a user's transaction."""

import time
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from postroad.backends.shared.records import to_json
from postroad.backends.shared.sql import load_statements, to_columns
from postroad.backends.shared.turns import FILED_OFFSET, tenant_at_send
from postroad.core.envelope import Outgoing
from postroad.core.specs import EventSpec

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
            queue, ordered, tasks = destination.name, destination.ordered, list(run)
            rows = [
                (
                    queue,
                    m.envelope.key if ordered else None,
                    now if m.due is None else max(m.due, now),
                    *to_columns(m.envelope),
                )
                for m in tasks
            ]
            yield SQL["add_queue"], [(queue, to_json(destination), ordered)]
            if destination.tenant:
                yield SQL["enqueue_filed"], list(map(_with_tenant, tasks, rows))
            else:
                yield SQL["enqueue"], rows


def _with_tenant(message: Outgoing, row: tuple[Any, ...]) -> tuple[Any, ...]:
    queue, lane, due, *columns = row
    tenant = tenant_at_send(message)
    return queue, lane, due if tenant is None else due - FILED_OFFSET, tenant, *columns
