"""One app's access to results in one process: recording sends, and changing records."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial

from postroad.client.connections import Connections
from postroad.client.results.follow_up import FollowUp
from postroad.client.results.store import Change, ResultStore, Updated
from postroad.client.results.waiting import Waiter
from postroad.client.send_buffer import SendBuffer
from postroad.client.transaction import Transaction
from postroad.core.envelope import Outgoing
from postroad.core.errors import ConfigError, PostroadError
from postroad.core.log import log
from postroad.core.results import transitions
from postroad.core.results.record import Result
from postroad.core.text import summarise
from postroad.runtime.callers import Caller
from postroad.runtime.loops import spawn

_FOLLOW_UP_WAIT = 2.0
"""How long a caller waits for the follow-up of its change. It then goes on in the background."""


class ResultTracker:
    """Holds an app's result store, waiter and send buffer, and follows up changes to records."""

    def __init__(self, connections: Connections, buffer: SendBuffer) -> None:
        self._connections = connections
        self.store = ResultStore(connections.require_store("keep_result").records)
        self.waiter = Waiter(self.store)
        self.buffer = _AnnouncingSendBuffer(self.store, buffer)
        """Only messages with records use this, so an outage of the store holds up no others."""
        self._follow_up = FollowUp(self.store, connections.blobs, buffer.send_all)

    async def change(
        self, caller: Caller, transaction: Transaction | None, change: Change
    ) -> Result | None:
        """Change one record for a user, inside their transaction if they have one open."""
        if transaction is None:
            return (await caller.on_io_thread(self.update([change])))[change[0]]
        # Workers follow the change up once it is committed, so it is made due at once.
        write = partial(transaction.write_records, caller, self._connections)
        name, transition = change

        def without_delay(record: Result | None, now: float) -> Result | None:
            changed = transition(record, now)
            return record if changed is record else transitions.hand_over_follow_up(changed, now)

        return await self.store.update_in_transaction((name, without_delay), write)

    async def update(self, changes: Sequence[Change]) -> Updated:
        """Change records and follow them up, on the I/O thread."""
        updated = await self.store.update(changes)
        if updated.to_follow_up:
            task = spawn("Following up results", self.follow_up(updated.to_follow_up))
            await asyncio.wait([task], timeout=_FOLLOW_UP_WAIT)
        return updated

    async def follow_up(self, records: Mapping[str, Result]) -> None:
        try:
            await self._follow_up.run(records)
        except PostroadError as error:
            text = "A workflow or a duplicate could not be updated, and a worker will try again: %s"
            log.warning(text, summarise(error))

    async def read(self, names: Sequence[str]) -> list[Result | None]:
        return await self.store.read(names)

    async def until_ended(self, names: Sequence[str]) -> list[Result | None]:
        return await self.waiter.until_ended(names)


class _AnnouncingSendBuffer(SendBuffer):
    """Stores each message's record before it sends the message, so that workers find the record."""

    def __init__(self, store: ResultStore, plain: SendBuffer) -> None:
        super().__init__(plain.connection, plain.timeout, tuple, None)
        self._store = store
        self._plain = plain
        self._direct = None  # A direct send would skip `_send`, which stores the record first.

    async def _send(self, messages: list[Outgoing]) -> dict[int, Exception]:
        sends = [message.send for message in messages if message.send]
        await self._store.update(
            [(send.name, partial(transitions.announce, send)) for send in sends],
            guesses={send.name: None for send in sends},
        )
        try:
            refused = await self._plain._send(messages)
        except ConfigError as error:
            refused = dict.fromkeys(range(len(messages)), error)
        # If the store fails here, the refused messages stay "waiting", as they would after a crash.
        with suppress(PostroadError):
            await self._store.update(
                (sends[at].name, partial(transitions.retract, sends[at])) for at in refused
            )
        return refused
