"""Carrying out what a change to a record requires of other records and of the broker."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from functools import partial

from msgspec.structs import replace

from postroad.client.blobs import Blobs
from postroad.client.results.store import Change, ResultStore, Updated
from postroad.client.results.values import is_in_blob, load_value, store_value
from postroad.core.envelope import NOT_BEFORE, Envelope, Outgoing
from postroad.core.results import duplicates, transitions, upkeep, workflows
from postroad.core.results.record import (
    RUN_HEADER,
    SEND_HEADER,
    Result,
    Send,
    StepSet,
    is_once_record,
    record_name,
    step_names,
)
from postroad.core.specs import QueueSpec
from postroad.runtime.threads import run_blocking

SendAll = Callable[[Sequence[Outgoing]], Awaitable[None]]


class FollowUp:
    """Reports and cancels steps, ends followers, passes signals on and wakes workflows.

    Each of these is safe to repeat, so a follow-up that fails is done again later as a whole.
    """

    def __init__(self, store: ResultStore, blobs: Blobs | None, send_all: SendAll) -> None:
        self._store = store
        self._blobs = blobs
        self._send_all = send_all

    async def run(self, records: Mapping[str, Result]) -> None:
        """Follow up these records, and then those that this changes in turn.

        A blob that cannot be copied or a message that the broker refuses holds up no other record.
        The first such error is raised at the end.
        """
        finished: dict[str, Result] = {}
        errors: list[Exception] = []
        while records:
            failed: dict[str, Exception] = {}
            changes = [*_reports(records), *_changes_to_steps(records), *_once_followers(records)]
            changes += _signals_to_pass(records)
            changes += await self._changes_to_followers(records, failed)
            updated = await self._store.update(changes)
            late = await self._store.update(await self._end_once_records(records, updated))
            await self._wake(records, failed)
            finished |= {name: each for name, each in records.items() if name not in failed}
            errors += failed.values()
            records = updated.to_follow_up | late.to_follow_up
        # This is left to the end, so that it does not delay a workflow's next run.
        await self._store.update(
            [(name, partial(upkeep.finish_follow_up, done)) for name, done in finished.items()],
            guesses=finished,
        )
        if errors:
            raise errors[0]

    async def _wake(self, records: Mapping[str, Result], failed: dict[str, Exception]) -> None:
        by_queue: dict[str, dict[str, Outgoing]] = defaultdict(dict)
        for name, record in records.items():
            if message := _wake_message(record):
                by_queue[record.queue][name] = message

        async def send(messages: dict[str, Outgoing]) -> None:
            try:
                await self._send_all(list(messages.values()))
            except Exception as error:
                failed.update(dict.fromkeys(messages, error))

        if len(by_queue) == 1:  # This is the usual case, and needs no task.
            await send(*by_queue.values())
        elif by_queue:
            await asyncio.gather(*map(send, by_queue.values()))

    async def _changes_to_followers(
        self, records: Mapping[str, Result], failed: dict[str, Exception]
    ) -> list[Change]:
        changes: list[Change] = []
        for name, record in records.items():
            try:
                ended = [each for each in (*record.superseded, record) if each.has_ended]
                for first in ended:
                    for follower in first.followers:
                        changes.append(await self._end_follower(first, *follower))
            except Exception as error:
                failed[name] = error
        return changes

    async def _end_once_records(
        self, records: Mapping[str, Result], firsts: Updated
    ) -> list[Change]:
        """End each `once` record that was taken too late to be told of its send's end."""
        changes: list[Change] = []
        for name, once in records.items():
            if once.must_follow:
                record = firsts[record_name(once.queue, once.id)]
                sends = (record, *record.superseded) if record else ()
                first = next((each for each in sends if each.send == once.send), None)
                if first is None:
                    changes.append((name, partial(duplicates.abandon, once.send)))
                elif first.has_ended:
                    changes.append(await self._end_follower(first, name, once.send))
        return changes

    async def _end_follower(self, first: Result, name: str, token: str) -> Change:
        if is_in_blob(first.value):  # The follower may outlive the first one's blob.
            first = await run_blocking(self._with_own_blob, first, name)
        end = duplicates.end_once_like if is_once_record(name) else duplicates.end_like
        return name, partial(end, first, token)

    def _with_own_blob(self, first: Result, follower: str) -> Result:
        assert first.value is not None
        body, headers = load_value(self._blobs, first.value), first.value.headers
        return replace(first, value=store_value(self._blobs, first.queue, follower, body, headers))


def _reports(records: Mapping[str, Result]) -> Iterator[Change]:
    """Tell each workflow which of its steps have ended."""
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
                must_cancel = at < closed.steps_to_cancel
                if at in closed.unsent:
                    send = Send(step, record.queue, step, step, record.enqueued_at, record.keep)
                    yield step, partial(workflows.release_unsent_step, send, must_cancel)
                else:
                    yield step, partial(workflows.release_step, must_cancel)


def _signals_to_pass(records: Mapping[str, Result]) -> Iterator[Change]:
    for record in records.values():
        if first := record.duplicate_of:
            for signal in record.signals_to_pass:
                yield first, partial(workflows.add_signal, signal)


def _once_followers(records: Mapping[str, Result]) -> Iterator[Change]:
    """Make each newly taken `once` record a follower of the send that took it."""
    for name, once in records.items():
        if once.must_follow:
            yield record_name(once.queue, once.id), partial(duplicates.follow, name, once.send)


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
