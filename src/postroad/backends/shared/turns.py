"""Round robin among a queue's tenants, as SQLite, PostgreSQL and Redis do it.

A message that may run is *filed* under its tenant, and a claim goes round the tenants that have
filed messages, in the order of their names. The broker remembers where the last claim stopped.

A sender files a task's message as it stores it. Every other message first becomes ready as in any
queue, and a consumer then files it. That covers events, whose publisher does not know the
subscriber's field, as well as delays, retries, redrives and senders with older code. Since a
delayed message is not filed, a claim spends no time on a tenant whose messages are all delayed.
"""

from postroad.core.envelope import Outgoing
from postroad.core.specs import QueueSpec
from postroad.core.tenants import stated_tenant

FILED_OFFSET = 2**32
"""In SQL, filing a row subtracts this from its `due`, which makes that negative. So the index on
`due` finds the rows that are not filed yet, and other queues need no second index. To a worker
without `tenant`, a filed row is just a ready one."""


def tenant_at_send(message: Outgoing) -> str | None:
    """The tenant under which the sender files the message. None leaves that to a consumer."""
    queue = message.destination
    is_ready_task = isinstance(queue, QueueSpec) and not queue.events and message.due is None
    return stated_tenant(message.envelope) if is_ready_task else None
