"""The doctor's rules about workflows that cannot go on. A workflow that merely waits is healthy."""

from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress

from postroad.admin.snapshots import Snapshot
from postroad.client.connections import Connections
from postroad.client.results.store import ResultStore
from postroad.core.errors import Unavailable
from postroad.core.results.record import Result, is_step_id
from postroad.core.text import counted, span
from postroad.ports.broker import Finding

_PAGE = 500
_MAX_PAGES = 10
"""The dashboard applies these rules every few seconds, so they read only so many records."""
_OVERDUE_AFTER = 5.0


async def check_workflows(
    connections: Connections, now: Snapshot, findings: Sequence[Finding]
) -> list[Finding]:
    """Report blocked workflows. The other rules' `findings` say which queues have no worker."""
    if connections.store is None or now.store_error:
        return []
    store, found = ResultStore(connections.store.records), []
    tasks = {queue.name for queue in now.catalog.queues.values() if not queue.events}
    unattended = tasks & {each.queue for each in findings if each.check == "no-consumers"}
    apps = {name.partition(".")[0] for name in tasks} - {each.app for each in now.heartbeats}
    with suppress(Unavailable):  # `check_store` reports a store that is down.
        for queue in sorted(unattended):
            found += [finding async for finding in _waiting_for(store, queue)]
        for app in sorted(apps):
            found += [finding async for finding in _overdue(store, app)]
    return found


async def _waiting_for(store: ResultStore, queue: str) -> AsyncIterator[Finding]:
    """Report the workflows that wait for a step in this queue, which has no worker."""
    steps = [each.step for each in await _unfinished_steps(store, queue) if each.step]
    names = sorted({step.workflow for step in steps})
    records = dict(zip(names, await store.read(names), strict=True))
    blocked: dict[str, dict[str, Result]] = defaultdict(dict)
    for step in steps:
        record = records[step.workflow]
        if record and record.send == step.workflow_send and (workflow := record.workflow):
            wait = workflow.wait if workflow.is_suspended else None
            if wait and step.position in wait.steps:
                blocked[record.queue][record.id] = record
    for workflow_queue, by_id in sorted(blocked.items()):
        oldest = min(by_id.values(), key=lambda record: record.enqueued_at)
        yield Finding(
            "problem",
            "workflow-blocked",
            f"Workflows wait for steps in {queue}, which has no worker.",
            f"At least {counted(len(by_id), 'workflow')}, such as {oldest.id}.",
            f"Start a worker that has {queue}, and they go on by themselves."
            " `postroad trace ID` shows what one waits for.",
            workflow_queue,
        )


async def _unfinished_steps(store: ResultStore, queue: str) -> list[Result]:
    """The queue's unfinished steps, from the first page of records that has any.

    A page may have none, because a step that has ended stays listed while its workflow is open.
    """
    after = "step-"
    for _ in range(_MAX_PAGES):
        names = await store.records.names(queue, after, _PAGE)
        records = await store.read(list(filter(is_step_id, names)))
        steps = [each for each in records if each and each.step and not each.has_ended]
        if steps or len(names) < _PAGE or not names[-1].startswith("step-"):
            return steps
        after = names[-1]
    return []


async def _overdue(store: ResultStore, app: str) -> AsyncIterator[Finding]:
    """Report an overdue workflow of an app that has no worker.

    Only the app's workers wake its workflows, so no waiting message would show the delay.
    """
    due = await store.records.due(app, 10)
    for record in await store.read(due.names):
        late = due.now - ((record and record.due_at()) or due.now)
        if record and record.workflow and late > _OVERDUE_AFTER:
            yield Finding(
                "problem",
                "workflow-blocked",
                f"Workflows are due to go on, and {app} has no worker to wake them.",
                f"{record.id} has been due for {span(late)}.",
                f"Start a worker of {app}: `postroad worker MODULE:APP`.",
                record.queue,
            )
            return
