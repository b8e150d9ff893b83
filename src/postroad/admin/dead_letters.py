"""Reading, redriving and deleting dead letters."""

from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import aclosing
from datetime import UTC, datetime

import msgspec

from postroad.admin.queues import Progress
from postroad.client.connections import BrokerConnection
from postroad.core.envelope import DeadLetter
from postroad.core.specs import QueueSpec

RECORD_FIELDS = frozenset({"id", "tid", "payload", "error", "attempts", "failed_at"})
"""An object with all of these is taken for a dead letter that is being fed back."""


class Selection:
    """The letters that pass every test that is given. `error` is any part of theirs."""

    def __init__(
        self,
        ids: Collection[str] = (),
        error: str | None = None,
        *,
        where: Callable[[DeadLetter], bool] = lambda _: True,
        first_only: bool = False,
    ) -> None:
        self._ids = frozenset(ids)
        self._error = (error or "").casefold()
        self._where = where
        self.first_only = first_only
        self.unseen_ids = set(ids)

    def pick(self, letters: Sequence[DeadLetter]) -> list[DeadLetter]:
        picked = [
            letter
            for letter in letters
            if (not self._ids or letter.envelope.id in self._ids)
            and self._error in letter.error.casefold()
            and self._where(letter)
        ]
        self.unseen_ids -= {letter.envelope.id for letter in picked}
        return picked[:1] if self.first_only else picked


async def visit(
    connection: BrokerConnection,
    queue: QueueSpec,
    selection: Selection,
    see: Callable[[list[DeadLetter]], None],
) -> int:
    async def look(_: QueueSpec, letters: list[DeadLetter]) -> int:
        see(letters)
        return len(letters)

    return await apply(connection, queue, selection, look, lambda _: None)


async def redrive(
    connection: BrokerConnection, queue: QueueSpec, selection: Selection, progress: Progress
) -> int:
    return await apply(connection, queue, selection, connection.broker.inspector.redrive, progress)


async def discard(
    connection: BrokerConnection, queue: QueueSpec, selection: Selection, progress: Progress
) -> int:
    return await apply(connection, queue, selection, connection.broker.inspector.discard, progress)


async def apply(
    connection: BrokerConnection,
    queue: QueueSpec,
    selection: Selection,
    action: Callable[[QueueSpec, list[DeadLetter]], Awaitable[int]],
    progress: Progress,
) -> int:
    total = 0
    async with aclosing(connection.broker.inspector.dead_letters(queue)) as pages:
        async for page in pages:
            if letters := selection.pick(page):
                total += await action(queue, letters)
                if selection.first_only:
                    break
            progress(len(page))
    return total


def to_record(queue: str, letter: DeadLetter) -> dict[str, object]:
    """A letter as JSON. The payload is the body's own text, so no number loses a digit."""
    envelope = letter.envelope
    try:
        text = msgspec.json.format(envelope.body.decode(), indent=0)
        content: dict[str, object] = {"payload": msgspec.Raw(text)}
    except (ValueError, RecursionError):
        content = {"payload": None, "body_base64": envelope.body}
    return {
        "id": envelope.id,
        "tid": envelope.tid,
        **content,
        "error": letter.error,
        "attempts": letter.attempts,
        "failed_at": datetime.fromtimestamp(letter.failed_at, UTC),
        "queue": queue,
        "name": envelope.name,
        "key": envelope.key,
        "parent_id": envelope.parent_id,
        "published_at": datetime.fromtimestamp(envelope.published_at, UTC),
        "traceback": letter.traceback,
    }
