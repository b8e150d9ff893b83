"""Reading typed records from the store, and changing them by compare-and-set."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from postroad.core.rng import rng
from postroad.ports.records import Conflicts, Record, Records, RecordWrite

T = TypeVar("T")
R = TypeVar("R", bound=Struct)
"""A kind of record. It is a frozen Struct with the field `version: int`."""

Transition = Callable[[R | None, float], R | None]
"""Given a record and the store's time, returns the new record, or the same object for no change."""
Change = tuple[str, Transition[R]]
"""The name of a record, and what to do to it."""
Write = Callable[[Sequence[RecordWrite]], Awaitable[Conflicts]]

PAGE = 1_000
_CLOCK_LIFETIME = 10.0
_LOCKED_RETRY_DELAY = 0.02

_encode = msgspec.json.Encoder().encode


class Placement(Struct, gc=False):
    """Where a record is listed, and when it expires or is due. `RecordWrite` has the details."""

    app: str
    queue: str
    keep: float | None = None
    due: float | None = None
    notify: bool = False
    needs_follow_up: bool = False


class Updated(dict[str, R | None]):
    """The records after an update, by name."""

    def __init__(self) -> None:
        self.to_follow_up: dict[str, R] = {}
        """The records whose follow-up the caller must now carry out."""


class RecordStore(Generic[R]):
    """The store's records of one kind. Use it on the I/O thread."""

    def __init__(
        self, records: Records, kind: type[R], place: Callable[[R | None, R, float], Placement]
    ) -> None:
        """`place` is given a record before and after a change, and the time."""
        self.records = records
        self._decode = msgspec.json.Decoder(kind).decode
        self._place = place
        self._clock_offset = time.time() - time.monotonic()
        self._clock_read_at = -_CLOCK_LIFETIME

    def now(self) -> float:
        """The store's time, estimated from the latest read."""
        return time.monotonic() + self._clock_offset

    async def read(self, names: Sequence[str]) -> list[R | None]:
        results: list[R | None] = []
        for page in pages(names):
            asked_at = time.monotonic()
            answer = await self.records.read(page)
            self._set_clock(answer.now, asked_at)
            results += map(self._from_record, answer.records)
        return results

    async def update(
        self,
        changes: Iterable[Change[R]],
        guesses: Mapping[str, R | None] | None = None,
        *,
        skip_locked: bool = False,
    ) -> Updated[R]:
        """Apply each change to the current record, and try again after each conflict.

        `guesses` has records that the caller expects to be current, which saves reading them. Only
        a write finds a guess to be outdated. So give none if an outdated record could make the
        change do nothing.

        With `skip_locked`, a record that someone has locked is left as it is, not waited for.
        """
        transitions = defaultdict(list)
        for name, transition in changes:
            transitions[name].append(transition)
        known = {name: guesses[name] for name in transitions if name in guesses} if guesses else {}
        unknown = [name for name in transitions if name not in known]
        if not unknown and time.monotonic() > self._clock_read_at + _CLOCK_LIFETIME:
            unknown = list(transitions)[:1]
        known.update(zip(unknown, await self.read(unknown), strict=True))
        updated = Updated[R]()
        for names in pages(list(transitions)):
            current = {name: known[name] for name in names}
            await self._apply(transitions, current, self.records.write, updated, skip_locked)
        return updated

    async def update_in_transaction(self, change: Change[R], write: Write) -> R | None:
        """Like `update`, on a user's own connection and thread."""
        name, transition = change
        current, updated = None, Updated[R]()
        if transition(None, self.now()) is None:
            # Deleting a record that is expected not to exist changes nothing, and so reads it.
            current = self._from_record(
                (await write([RecordWrite(name, None, None, "", "")])).get(name)
            )
        await self._apply({name: [transition]}, {name: current}, write, updated)
        return updated[name]

    def _set_clock(self, store_time: float, asked_at: float) -> None:
        """Move the estimate of the store's clock just far enough to agree with this read.

        The store read its clock at an unknown moment of the request. If the estimate moved further,
        one slow read could put it ahead, and claims and timers would end early.
        """
        least, most = store_time - time.monotonic(), store_time - asked_at
        self._clock_offset = min(max(self._clock_offset, least), most)
        self._clock_read_at = asked_at

    async def _apply(
        self,
        transitions: Mapping[str, list[Transition[R]]],
        current: dict[str, R | None],
        write: Write,
        updated: Updated[R],
        skip_locked: bool = False,
    ) -> None:
        while current:
            now, writes = self.now(), []
            for name, before in current.items():
                after = before
                for transition in transitions[name]:
                    after = transition(after, now)
                updated[name] = after
                if after is not before:
                    writes.append(self._to_write(name, before, now, updated))
            conflicts = await write(writes) if writes else {}
            for name in conflicts:
                updated.to_follow_up.pop(name, None)
            stale, current = current, {n: self._from_record(r) for n, r in conflicts.items()}
            if current and all(current[name] == stale[name] for name in current):
                if skip_locked:
                    updated.update(current)
                    return
                await asyncio.sleep(_LOCKED_RETRY_DELAY)  # A user's transaction has locked them.

    def _to_write(self, name: str, before: Any, now: float, updated: Updated[R]) -> RecordWrite:
        """Give the updated record its new version, and describe the write that stores it."""
        expected = None if before is None else before.version
        if (after := updated[name]) is None:
            place = self._place(None, before, now)
            return RecordWrite(name, expected, None, place.app, place.queue)
        version = rng.getrandbits(52)
        after = updated[name] = replace(after, version=version)
        place = self._place(before, after, now)
        if place.needs_follow_up:
            updated.to_follow_up[name] = after
        record = Record(version, _encode(after))
        return RecordWrite(
            name, expected, record, place.app, place.queue, place.keep, place.due, place.notify
        )

    def _from_record(self, record: Record | None) -> R | None:
        return None if record is None else self._decode(record.value)


def pages(items: Sequence[T], size: int = PAGE) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))
