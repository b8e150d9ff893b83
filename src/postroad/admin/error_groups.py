"""Groups a queue's dead letters by their error, for the dashboard."""

import asyncio
import hashlib
import re
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache

from msgspec.structs import replace

from postroad.admin.dead_letters import Selection, visit
from postroad.client.connections import BrokerConnection
from postroad.core.envelope import DeadLetter
from postroad.core.specs import QueueSpec
from postroad.runtime.loops import spawn

MAX_GROUPS = 100
PREVIEW_BYTES = 200
_MAX_SAMPLES = 20
_MAX_SUMMARIES = 16
_WAIT_TIMEOUT = 1.5
_CACHE_FACTOR = 20
"""A summary is reused for this many times as long as it took to make."""

_NUMBER_OR_ID = re.compile(r"\b[0-9a-fA-F-]{16,}\b|\b0x[0-9a-fA-F]+|[0-9]+(?:[.,][0-9]+)*")


@dataclass
class ErrorGroup:
    """Dead letters whose errors differ only in numbers and ids."""

    id: str
    pattern: str
    first_at: float
    last_at: float = 0
    count: int = 0
    samples: deque[DeadLetter] = field(default_factory=lambda: deque(maxlen=_MAX_SAMPLES))
    """The latest letters, with their bodies cut to `PREVIEW_BYTES`."""


@dataclass
class ErrorSummary:
    """The result of one scan through a queue's dead letters."""

    started_at: float
    count: int = 0
    groups: dict[str, ErrorGroup] = field(default_factory=dict)
    """The first `MAX_GROUPS` groups found. Letters of other groups are only counted."""
    duration: float | None = None
    """The seconds that the scan took, or None while it is running."""

    def add(self, letters: list[DeadLetter]) -> None:
        self.count += len(letters)
        for letter in letters:
            group_id, pattern = _classify(letter.error)
            if group_id not in self.groups and len(self.groups) < MAX_GROUPS:
                self.groups[group_id] = ErrorGroup(group_id, pattern, letter.failed_at)
            if group := self.groups.get(group_id):
                group.count += 1
                group.last_at = max(group.last_at, letter.failed_at)
                envelope = replace(letter.envelope, body=letter.envelope.body[:PREVIEW_BYTES])
                group.samples.append(replace(letter, envelope=envelope, traceback="", receipt=None))


class ErrorGroupCache:
    """Scans dead letters in the background and keeps the results, because a scan can be slow."""

    def __init__(self, connection: BrokerConnection) -> None:
        self._connection = connection
        self._summaries: dict[tuple[str, str], tuple[ErrorSummary, asyncio.Task[None]]] = {}

    async def summary(self, queue: QueueSpec, search: str) -> ErrorSummary:
        """Summarise the letters that match `search`.

        If the scan is slow, the result has only the count so far, and the caller should ask again.
        """
        key = queue.name, search
        if key not in self._summaries or _is_stale(*self._summaries[key]):
            while len(self._summaries) >= _MAX_SUMMARIES:
                self._summaries.pop(next(iter(self._summaries)))[1].cancel()
            summary = ErrorSummary(time.time())
            self._summaries[key] = (
                summary,
                spawn("Grouping dead letters", self._scan(summary, queue, search)),
            )
        summary, scan = self._summaries[key]
        await asyncio.wait([scan], timeout=_WAIT_TIMEOUT)
        if scan.done() and not scan.cancelled():
            scan.result()
        # A running scan still changes its groups, and the caller reads them on another thread.
        return (
            summary
            if summary.duration is not None
            else ErrorSummary(summary.started_at, summary.count)
        )

    async def invalidate(self, queue: str) -> None:
        """Drop a queue's summaries, and wait for its running scans to stop."""
        for key in [key for key in self._summaries if key[0] == queue]:
            _, scan = self._summaries.pop(key)
            scan.cancel()
            with suppress(Exception, asyncio.CancelledError):
                await scan

    async def _scan(self, summary: ErrorSummary, queue: QueueSpec, search: str) -> None:
        await visit(self._connection, queue, select_letters(search=search), summary.add)
        summary.duration = time.time() - summary.started_at


def select_letters(*, search: str = "", group: str = "", until: float = float("inf")) -> Selection:
    """Select the letters of a group that failed no later than `until` and contain `search`."""
    text, raw = search.casefold(), search.encode()

    def is_wanted(letter: DeadLetter) -> bool:
        envelope = letter.envelope
        return (
            letter.failed_at <= until
            and (not group or _classify(letter.error)[0] == group)
            and (
                search in (envelope.id, envelope.tid, envelope.key)
                or text in letter.error.casefold()
                or raw in envelope.body
            )
        )

    return Selection(where=is_wanted)


def _is_stale(summary: ErrorSummary, scan: asyncio.Task[None]) -> bool:
    age = time.time() - summary.started_at
    return scan.done() and (summary.duration is None or age > _CACHE_FACTOR * summary.duration)


@lru_cache(maxsize=1_024)
def _classify(error: str) -> tuple[str, str]:
    """Return the id and pattern of an error's group. The pattern has # for each number or id."""
    kind, colon, detail = error.partition(":")
    pattern = f"{kind}{colon}{_NUMBER_OR_ID.sub('#', detail)}"
    return hashlib.sha256(pattern.encode()).hexdigest()[:16], pattern
