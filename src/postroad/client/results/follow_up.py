"""Carrying out what a change to a record requires of other records and of the broker."""

import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from functools import partial

from msgspec.structs import replace

from postroad.client.blobs import Blobs
from postroad.client.results.store import Change, ResultStore
from postroad.client.results.values import is_in_blob, load_value, store_value
from postroad.core.envelope import NOT_BEFORE, Envelope, Outgoing
from postroad.core.results import transitions, upkeep, workflows
from postroad.core.results.record import RUN_HEADER, SEND_HEADER, Result, StepSet, step_names
from postroad.core.specs import QueueSpec
from postroad.runtime.threads import run_blocking

SendAll = Callable[[Sequence[Outgoing]], Awaitable[None]]


class FollowUp:
    """Every part of a follow-up may be repeated, so one that fails is simply done again later."""

    def __init__(self, store: ResultStore, blobs: Blobs | None, send_all: SendAll) -> None:
        self._store = store
        self._blobs = blobs
        self._send_all = send_all

    async def run(self, records: Mapping[str, Result]) -> None:
        """Follow up these records, and then those that this changes in turn."""
        finished: dict[str, Result] = {}
        try:
            while records:
                changes = [*_reports(records), *_changes_to_steps(records)]
                changes += await self._changes_to_followers(records)
                changed = (await self._store.update(changes)).to_follow_up
                if wakes := [
                    wake for record in records.values() if (wake := _wake_message(record))
                ]:
                    await self._send_all(wakes)
                finished |= records
                records = changed
        finally:
            # This is left to the end, so that it does not delay a workflow's next run.
            await self._store.update(
                [(name, partial(upkeep.finish_follow_up, done)) for name, done in finished.items()],
                guesses=finished,
            )

    async def _changes_to_followers(self, records: Mapping[str, Result]) -> list[Change]:
        changes: list[Change] = []
        for record in records.values():
            for first in (*record.superseded, record):
                for name, token in first.followers if first.has_ended else ():
                    outcome = first
                    if is_in_blob(first.value):  # The follower may outlive the first one's blob.
                        outcome = await run_blocking(self._with_own_blob, first, name)
                    changes.append((name, partial(transitions.end_like, outcome, token)))
        return changes

    def _with_own_blob(self, first: Result, follower: str) -> Result:
        assert first.value is not None
        body, headers = load_value(self._blobs, first.value), first.value.headers
        return replace(first, value=store_value(self._blobs, first.queue, follower, body, headers))


def _reports(records: Mapping[str, Result]) -> Iterator[Change]:
    ended = defaultdict(list)
    for record in records.values():
        if record.must_report and (step := record.step):
            ended[step.workflow, step.workflow_send].append(step.position)
    for (workflow, send), positions in ended.items():
        yield workflow, partial(workflows.report, send, StepSet.of(positions))


def _changes_to_steps(records: Mapping[str, Result]) -> Iterator[Change]:
    for name, record in records.items():
        if record.workflow and record.workflow.steps_to_cancel:
            for step in step_names(name, record.send, record.workflow.steps_to_cancel):
                yield step, transitions.cancel
        for closed in record.closed:
            for at, step in enumerate(step_names(name, closed.send, closed.steps)):
                is_sent, must_cancel = at < closed.sent, at < closed.steps_to_cancel
                yield step, partial(workflows.release_step, is_sent, must_cancel)


def _wake_message(record: Result) -> Outgoing | None:
    workflow = record.workflow
    if workflow is None or not workflow.must_wake or (start := workflow.start) is None:
        return None
    headers = (start.arguments.headers or {}) | {
        SEND_HEADER: record.send,
        RUN_HEADER: str(workflow.run),
        NOT_BEFORE: f"{time.time() * 1_000:.0f}",  # The wait in the broker counts from now.
    }
    body = start.arguments.body.encode()
    envelope = Envelope(
        record.id, start.name, None, start.tid, start.parent_id, record.enqueued_at, body, headers
    )
    return Outgoing(QueueSpec(record.queue), envelope)
