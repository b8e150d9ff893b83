"""Reads, redrives and deletes dead letters. To redrive is to move a letter back to its queue."""

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, aclosing
from functools import partial
from typing import NamedTuple

import msgspec

from postroad.admin.blobs import release_blobs
from postroad.admin.edits import headers_after_edit
from postroad.admin.locks import HeldLock, exclusive
from postroad.admin.message_details import describe_dead, to_json_fields
from postroad.admin.messages import lookup_of
from postroad.admin.queues import Progress, no_progress
from postroad.admin.results import LetterIdentity, QueueRecords, identity_of
from postroad.admin.send_json import MessageBuilder, object_fields
from postroad.client.connections import BrokerConnection, Connections
from postroad.core.blob_refs import addresses_in
from postroad.core.envelope import StoredLetter
from postroad.core.errors import InvalidPayload
from postroad.core.specs import Catalog, QueueSpec


class Selection:
    """A filter for dead letters. A letter must meet every condition that is given.

    `error` matches any part of a letter's error, in any case. `ids` and `key` match exactly, and
    are looked up in the broker's index, if it has one.
    """

    def __init__(
        self,
        ids: Collection[str] = (),
        error: str | None = None,
        *,
        key: str | None = None,
        where: Callable[[StoredLetter], bool] = lambda _: True,
        first_only: bool = False,
    ) -> None:
        self._ids = frozenset(ids)
        self._error = (error or "").casefold()
        self.key = key
        self._where = where
        self.lookup = lookup_of(ids, None if ids else key)
        self.first_only = first_only
        self.unseen_ids = set(ids)
        """The requested ids that `pick` has not matched so far."""

    def pick(self, letters: Sequence[StoredLetter]) -> list[StoredLetter]:
        picked = [
            letter
            for letter in letters
            if (not self._ids or letter.envelope.id in self._ids)
            and self.key in (None, letter.envelope.key)
            and self._error in letter.error.casefold()
            and self._where(letter)
        ]
        self.unseen_ids -= {letter.envelope.id for letter in picked}
        return picked[:1] if self.first_only else picked


async def visit(
    connection: BrokerConnection,
    queue: QueueSpec,
    selection: Selection,
    on_page: Callable[[list[StoredLetter]], None],
) -> int:
    """Pass the selected letters to `on_page`, a page at a time, and return their number."""

    async def read(_: QueueSpec, letters: list[StoredLetter]) -> int:
        on_page(letters)
        return len(letters)

    return await _apply(connection, queue, selection, read, no_progress)


async def find(
    connection: BrokerConnection, queue: QueueSpec, label: str, limit: int
) -> list[StoredLetter]:
    """The oldest `limit` letters whose id or key is exactly `label`."""
    found: list[StoredLetter] = []
    lookup = lookup_of([label], label)
    async with aclosing(connection.broker.inspector.dead_letters(queue, lookup)) as pages:
        async for page in pages:
            found += (each for each in page if label in (each.envelope.id, each.envelope.key))
            if len(found) >= limit:
                break
    return found[:limit]


class Redriven(NamedTuple):
    """How many letters a redrive has moved, and why it has refused any others."""

    moved: int
    refusals: list[str]
    """A sentence for each selected letter that must stay where it is."""


async def redrive(
    connections: Connections, queue: QueueSpec, selection: Selection, progress: Progress
) -> Redriven:
    """Move the selected letters to the end of their queue."""
    connection, records = connections.connection, QueueRecords(connections, queue)

    async def move(_: QueueSpec, letters: list[StoredLetter]) -> int:
        letters = await records.redrive(letters)
        # A redriven message may fail again at once, and its new dead letter must not be deleted.
        if obsolete := records.obsolete.get(queue.name):
            obsolete -= {identity_of(queue.name, letter) for letter in letters}
        return await connection.broker.inspector.redrive(queue, letters) if letters else 0

    async with lock_letters(connections, queue):
        moved = await _apply(connection, queue, selection, move, progress)
    await _discard_obsolete(connections, records.obsolete)
    return Redriven(moved, records.refusals)


async def _discard_obsolete(
    connections: Connections, obsolete: Mapping[str, set[LetterIdentity]]
) -> None:
    """Delete the letters of steps that will run again, and leave their records to the workflow."""
    if not obsolete:
        return

    def is_obsolete(queue: str, letter: StoredLetter) -> bool:
        return identity_of(queue, letter) in obsolete[queue]

    connection = connections.connection
    queues = (await connection.broker.inspector.catalog()).queues
    for name in obsolete.keys() & queues.keys():
        selection = Selection(where=partial(is_obsolete, name))
        await _apply(
            connection, queues[name], selection, partial(_delete, connections), no_progress
        )


async def redrive_edited(
    connections: Connections, queue: QueueSpec, selection: Selection, payload: bytes
) -> int:
    """Redrive the selected letters with a new payload, keeping their ids and headers.

    A letter is deleted only after its replacement has been sent, so a crash loses nothing. The
    replacement carries the original payload.
    """
    broker = connections.connection.broker
    builder = MessageBuilder.for_queue(Catalog({queue.name: queue}, {}), queue.name, None, False)
    try:
        object_fields(payload)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InvalidPayload(f"The payload was not sent: {error}. Fix it and try again.") from None

    async def resend(_: QueueSpec, letters: list[StoredLetter]) -> int:
        changes = {"payload": msgspec.Raw(payload), "headers": None}  # Headers are copied below.
        records = (to_record(queue, each) | changes for each in letters)
        limit = connections.features.max_body_bytes
        messages = [builder.compose(msgspec.json.encode(record), limit) for record in records]
        for message, letter in zip(messages, letters, strict=True):
            message.envelope.headers = await headers_after_edit(
                connections, queue, letter.envelope, message.envelope.body
            )
            await QueueRecords(connections, queue).redrive_edited(letter, message.envelope)
        for error in (await broker.send(messages)).values():
            raise error
        return await _delete(connections, queue, letters)

    async with lock_letters(connections, queue):
        return await _apply(connections.connection, queue, selection, resend, no_progress)


async def discard(
    connections: Connections, queue: QueueSpec, selection: Selection, progress: Progress
) -> int:
    """Delete the selected letters, and return their number."""
    records = QueueRecords(connections, queue)

    async def delete(_: QueueSpec, letters: list[StoredLetter]) -> int:
        await records.discard(letters)
        return await _delete(connections, queue, letters)

    async with lock_letters(connections, queue):
        return await _apply(connections.connection, queue, selection, delete, progress)


def lock_letters(
    connections: Connections, queue: QueueSpec
) -> AbstractAsyncContextManager[HeldLock]:
    """Reading a letter and acting on it are two steps, between which nobody else may act on it."""
    return exclusive(connections, f"dead letters of {queue.name}")


async def _delete(connections: Connections, queue: QueueSpec, letters: list[StoredLetter]) -> int:
    count = await connections.connection.broker.inspector.discard(queue, letters)
    # If some were gone already, somebody may have redriven them, and they still need their blobs.
    if count == len(letters):
        await release_blobs(connections.blobs, queue, addresses_in(letters))
    return count


async def _apply(
    connection: BrokerConnection,
    queue: QueueSpec,
    selection: Selection,
    action: Callable[[QueueSpec, list[StoredLetter]], Awaitable[int]],
    progress: Progress,
) -> int:
    """Run `action` on the selected letters of each page, and sum the counts that it returns."""
    total = 0
    async with aclosing(connection.broker.inspector.dead_letters(queue, selection.lookup)) as pages:
        async for page in pages:
            if letters := selection.pick(page):
                total += await action(queue, letters)
                if selection.first_only:
                    break
            progress(len(page))
    return total


def to_record(queue: QueueSpec, letter: StoredLetter) -> dict[str, object]:
    """Describe a letter for JSON output."""
    return to_json_fields(describe_dead(queue, letter))
