"""Reading the records of messages, and changing them by compare-and-set."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from postroad.core.results.record import Result
from postroad.core.results.transitions import Transition
from postroad.core.rng import rng
from postroad.ports.records import Conflicts, Record, Records, RecordWrite

T = TypeVar("T")

Change = tuple[str, Transition]
"""The name of a record, and what to do to it."""
Write = Callable[[Sequence[RecordWrite]], Awaitable[Conflicts]]

PAGE = 1_000
_CLOCK_LIFETIME = 10.0
_LOCKED_RETRY_DELAY = 0.02

_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(Result).decode


class Updated(dict[str, Result | None]):
    """The records after an update, by name."""

    def __init__(self) -> None:
        self.to_follow_up: dict[str, Result] = {}
        """Those whose follow-up this update has made the caller's duty."""


class ResultStore:
    """The store's records as `Result`s. Use it on the I/O thread."""

    def __init__(self, records: Records) -> None:
        self.records = records
        self._clock_offset = time.time() - time.monotonic()
        self._clock_read_at = -_CLOCK_LIFETIME

    def now(self) -> float:
        """The store's clock, counted on from the latest read."""
        return time.monotonic() + self._clock_offset

    async def read(self, names: Sequence[str]) -> list[Result | None]:
        results: list[Result | None] = []
        for page in pages(names):
            asked_at = time.monotonic()
            answer = await self.records.read(page)
            self._set_clock(answer.now, asked_at)
            results += map(_to_result, answer.records)
        return results

    async def update(
        self,
        changes: Iterable[Change],
        guesses: Mapping[str, Result | None] | None = None,
    ) -> Updated:
        """Apply each change to the current record, however often another process gets in between.

        A guess at a record saves reading it. It is checked only if the change then writes, so give
        one only where an outdated guess cannot make the change do nothing.
        """
        transitions = defaultdict(list)
        for name, transition in changes:
            transitions[name].append(transition)
        known = {name: guesses[name] for name in transitions if name in guesses} if guesses else {}
        unknown = [name for name in transitions if name not in known]
        if not unknown and time.monotonic() > self._clock_read_at + _CLOCK_LIFETIME:
            unknown = list(transitions)[:1]
        known.update(zip(unknown, await self.read(unknown), strict=True))
        updated = Updated()
        for names in pages(list(transitions)):
            current = {name: known[name] for name in names}
            await self._apply(transitions, current, self.records.write, updated)
        return updated

    async def update_in_transaction(self, change: Change, write: Write) -> Result | None:
        """Like `update`, on a user's own connection and thread."""
        name, transition = change
        current, updated = None, Updated()
        if transition(None, self.now()) is None:
            # Deleting a record that is expected not to exist changes nothing, and so reads it.
            current = _to_result((await write([RecordWrite(name, None, None, "", "")])).get(name))
        await self._apply({name: [transition]}, {name: current}, write, updated)
        return updated[name]

    def _set_clock(self, store_time: float, asked_at: float) -> None:
        """The store read its clock at some moment of the request, which may have taken long.

        So the estimate moves only as far as it must. Otherwise one slow read would put it ahead,
        and claims and timers would end early.
        """
        least, most = store_time - time.monotonic(), store_time - asked_at
        self._clock_offset = min(max(self._clock_offset, least), most)
        self._clock_read_at = asked_at

    async def _apply(
        self,
        transitions: Mapping[str, list[Transition]],
        current: dict[str, Result | None],
        write: Write,
        updated: Updated,
    ) -> None:
        while current:
            now, writes = self.now(), []
            for name, before in current.items():
                after = before
                for transition in transitions[name]:
                    after = transition(after, now)
                if after is not None and after is not before:
                    after = replace(after, version=rng.getrandbits(52))
                    writes.append(_to_write(name, before, after, now))
                    if after.follow_up_at not in (None, before and before.follow_up_at):
                        updated.to_follow_up[name] = after
                updated[name] = after
            conflicts = await write(writes) if writes else {}
            for name in conflicts:
                updated.to_follow_up.pop(name, None)
            stale, current = current, {n: _to_result(r) for n, r in conflicts.items()}
            if current and all(current[name] == stale[name] for name in current):
                await asyncio.sleep(_LOCKED_RETRY_DELAY)  # A user's transaction has locked them.


def _to_result(record: Record | None) -> Result | None:
    return None if record is None else _decode(record.value)


def _to_write(name: str, before: Result | None, after: Result, now: float) -> RecordWrite:
    expires_at = after.expires_at()
    return RecordWrite(
        name,
        None if before is None else before.version,
        Record(after.version, _encode(after)),
        after.queue.partition(".")[0],
        after.queue,
        None if expires_at is None else max(expires_at - now, 0.001),
        after.due_at() if expires_at is None else None,
        notify=after.has_ended and not (before and before.has_ended),
    )


def pages(items: Sequence[T], size: int = PAGE) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))
