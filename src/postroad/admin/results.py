"""Updates the records of results and workflows when an operator changes a queue.

A record is changed before its message is moved or deleted. If the command dies in between, the
message is still there, and the command can be repeated.
"""

import time
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from contextlib import aclosing, suppress
from functools import cached_property, partial

from msgspec.structs import replace

from postroad.admin.existing import store_exists
from postroad.client.connections import Connections
from postroad.client.records import PAGE
from postroad.client.results.store import Change, Updated
from postroad.client.results.tracker import ResultTracker
from postroad.client.send_buffer import DEFAULT_SEND_TIMEOUT, SendBuffer
from postroad.core.envelope import Envelope, StoredLetter, new_id
from postroad.core.errors import ConfigError, InvalidPayload, Unavailable
from postroad.core.handler import send_in
from postroad.core.results import transitions, upkeep, workflows
from postroad.core.results.lifecycle import with_workflow
from postroad.core.results.record import (
    RUN_HEADER,
    SEND_HEADER,
    Result,
    Send,
    step_names,
)
from postroad.core.results.transitions import Transition
from postroad.core.specs import QueueSpec

LetterIdentity = tuple[str, str, int]
"""The id, token and run that tell a dead letter from those of other sends."""


def identity_of(queue: str, letter: StoredLetter) -> LetterIdentity:
    send = send_in(queue, letter.envelope)
    return send.id, send.token, send.run


class QueueRecords:
    """The records of one queue's messages, for the length of one command."""

    def __init__(self, connections: Connections, queue: QueueSpec) -> None:
        self._connections = connections
        self._queue = queue
        self._may_exist = connections.store is not None and not queue.events
        self.refusals: list[str] = []
        """A sentence for each letter that must not be redriven."""
        self.obsolete: dict[str, set[LetterIdentity]] = defaultdict(set)
        """The dead letters of the steps that the redriven workflows will run again, by queue."""

    async def check_letters(self, ids: Container[str] | None = None) -> None:
        """Raise if no store was given but a letter has a record. `ids` limits which are checked."""
        if self._connections.store is not None or self._queue.events:
            return
        inspector = self._connections.connection.broker.inspector
        async with aclosing(inspector.dead_letters(self._queue)) as pages:
            async for page in pages:
                self._check_store([each for each in page if ids is None or each.envelope.id in ids])

    async def redrive(self, letters: Sequence[StoredLetter]) -> list[StoredLetter]:
        """Make the letters' records "waiting", and return the letters that may be moved."""
        found = await self._find(letters)
        records = await self._update(
            (send.name, partial(_redrive, send)) for send in found.values()
        )
        allowed = []
        for at, letter in enumerate(letters):
            send = found.get(at)
            if send and (reason := _refusal(send, records[send.name])):
                self.refusals.append(f"{send.id} was not redriven: {reason}")
                continue
            allowed.append(letter)
            if send and (record := records[send.name]) and record.workflow:
                await self._note_obsolete_steps(send.name, record)
        return allowed

    async def redrive_edited(self, letter: StoredLetter, edited: Envelope) -> None:
        """Make the letter's record "waiting", and make `edited` a copy of the letter's send."""
        if send := (await self._find([letter])).get(0):
            change = partial(_redrive_edited, send)
            record = (await self._update([(send.name, change)]))[send.name]
            if record is None or _has_begun(record, send.token):
                raise _cannot_edit(self._queue.name, send.id)
            edited.add_headers({SEND_HEADER: send.token})

    async def resend(self, envelopes: Sequence[Envelope]) -> None:
        """Prepare messages that were rebuilt from exported letters, which do not name their send.

        Each message takes over the record of its letter, so that deleting the letter later does not
        cancel it. A message whose letter is gone counts as a new send. If any message is refused,
        no record is changed.
        """
        await self.check_letters({envelope.id for envelope in envelopes})
        if not self._may_exist:
            return
        names = [self._send_in(envelope).name for envelope in envelopes]
        changes: list[Change] = []
        seen: set[str] = set()
        records = await self._tracker.read(names)
        for envelope, name, record in zip(envelopes, names, records, strict=True):
            if record is None:
                continue
            is_dead = record.state == "dead" and record.queue == self._queue.name
            if _has_begun(record, record.send):
                raise _cannot_edit(record.queue, record.id)
            if is_dead and name not in seen:
                envelope.add_headers({SEND_HEADER: record.send})
                if record.workflow and record.workflow.run:
                    envelope.add_headers({RUN_HEADER: str(record.workflow.run)})
            elif record.step:
                raise InvalidPayload(
                    f"{record.id} is a workflow's step, which can only replace its own dead letter"
                    f" in {record.queue}, once. Its state is {record.state}. Leave it out, or send"
                    " its payload alone."
                )
            else:
                envelope.add_headers({SEND_HEADER: new_id()})
            seen.add(name)
            changes.append((name, partial(_redrive_edited, self._send_in(envelope))))
        await self._update(changes)

    async def discard(self, letters: Sequence[StoredLetter]) -> None:
        """Make the letters' records "cancelled"."""
        sends = (await self._find(letters)).values()
        await self._update((send.name, partial(upkeep.discard, send)) for send in sends)

    async def read(self, envelopes: Sequence[Envelope]) -> list[Result | None]:
        """The record of each message, if it has one and the store can be read."""
        with suppress(Unavailable):
            if self._may_exist and await store_exists(self._connections):
                return await self._tracker.read([self._send_in(each).name for each in envelopes])
        return [None] * len(envelopes)

    async def cancel_waiting(self) -> None:
        await self._change_all(partial(upkeep.purge, time.time()))

    async def forget_purged(self) -> None:
        await self._change_all(upkeep.forget_purged)

    async def remove(self) -> None:
        await self._change_all(upkeep.remove)

    @cached_property
    def _tracker(self) -> ResultTracker:
        buffer = SendBuffer(self._connections.connection, DEFAULT_SEND_TIMEOUT, tuple, None)
        return ResultTracker(self._connections, buffer)

    def _send_in(self, envelope: Envelope) -> Send:
        expiry = self._connections.features.expiry
        return replace(send_in(self._queue.name, envelope), expiry=expiry)

    def _check_store(self, letters: Sequence[StoredLetter]) -> None:
        if self._connections.store is not None or self._queue.events:
            return
        for letter in letters:
            if _has_header(letter.envelope):
                raise ConfigError(
                    f"The dead letter {letter.envelope.id} of {self._queue.name} has a result in"
                    " the apps' store, which must change with it. Give that store's URL with"
                    " --store or POSTROAD_STORE."
                )

    async def _find(self, letters: Sequence[StoredLetter]) -> dict[int, Send]:
        """The sends that have a record or should have one, by the index of their letter."""
        self._check_store(letters)
        if not self._may_exist:
            return {}
        sends = [self._send_in(letter.envelope) for letter in letters]
        # Cron and other producers set no header, and the worker makes their records.
        records = await self._tracker.read([send.name for send in sends])
        return {
            at: send
            for at, send in enumerate(sends)
            if records[at] or _has_header(letters[at].envelope)
        }

    async def _update(self, changes: Iterable[Change]) -> Updated:
        """Unlike `ResultTracker.update`, this waits for the follow-up however long it takes."""
        if not (changes := list(changes)):
            return Updated()
        updated = await self._tracker.store.update(changes)
        if updated.to_follow_up:
            await self._tracker.follow_up(updated.to_follow_up)
        return updated

    async def _change_all(self, transition: Transition) -> None:
        if not self._may_exist:
            return
        records, after = self._tracker.store.records, ""
        while names := await records.names(self._queue.name, after, PAGE):
            await self._update((name, transition) for name in names)
            after = names[-1]

    async def _note_obsolete_steps(self, name: str, record: Result) -> None:
        """Call this before the workflow can run, so that its steps are still as they failed."""
        assert record.workflow is not None
        # A nested workflow is still dead here, so its failed steps are still in `uncaught`.
        positions = record.workflow.steps_to_rerun | record.workflow.uncaught
        if not positions:
            return
        names = step_names(name, record.send, record.workflow.steps)
        for step in await self._tracker.read([names[at] for at in positions]):
            if step and step.state == "dead" and workflows.can_redrive(step):
                run = step.workflow.run if step.workflow else 0
                self.obsolete[step.queue].add((step.id, step.send, run))
                if step.workflow:
                    await self._note_obsolete_steps(step.id, step)


def _redrive(send: Send, record: Result | None, now: float) -> Result | None:
    if record is not None and record.send != send.token and not send.run:
        # The id has been used again since, so the letter counts as a new send.
        return transitions.announce(send, record, now)
    return upkeep.redrive(send, record, now)


def _redrive_edited(send: Send, record: Result | None, now: float) -> Result | None:
    if record is not None and _has_begun(record, send.token):
        return record
    if record is not None and record.workflow and upkeep.is_dead_letter_of(send, record):
        # Otherwise the messages that wake it would carry the old payload.
        record = with_workflow(record, start=None)
    return _redrive(send, record, now)


def _refusal(send: Send, record: Result | None) -> str | None:
    """Why a letter cannot be redriven, given its record after the attempt. None if it can."""
    if record is None:
        return (
            "the store has no record of this workflow. Check that --store is the apps' own. If it"
            " is, purge the letter and enqueue the workflow again."
        )
    if upkeep.is_dead_letter_of(send, record):
        return (
            "this workflow went on after the wait that failed, so it may have compensated for the"
            " failed steps already. Purge the letter, and enqueue a new workflow if the work is"
            " still needed."
        )
    return None


def _cannot_edit(queue: str, message_id: str) -> InvalidPayload:
    return InvalidPayload(
        f"The workflow {message_id} has begun, and its recorded steps depend on its payload, so it"
        f" cannot be edited or sent again. Redrive it unchanged with `postroad dead redrive"
        f" {queue}`, or purge its letter and enqueue a new workflow."
    )


def _has_begun(record: Result, token: str) -> bool:
    return record.send == token and record.has_begun


def _has_header(envelope: Envelope) -> bool:
    return SEND_HEADER in (envelope.headers or {})
