"""Counts, groups and lists a queue's dead letters for the dashboard, in the background."""

import asyncio
import heapq
import math
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from postroad.admin.dead_letters import Selection, visit
from postroad.admin.error_groups import ErrorGroup, ErrorGrouper, is_in_group
from postroad.admin.search import Match, Search
from postroad.client.connections import BrokerConnection
from postroad.core.envelope import StoredLetter, expires_at
from postroad.core.specs import QueueSpec
from postroad.runtime.loops import spawn

_PREVIEW_LENGTH = 200
_MAX_COUNTED_ERRORS = 1_000
_ROWS_STEP = 1_000
"""A scan keeps a multiple of this many rows, so that it serves many pages of a list."""
_MAX_SUMMARIES = 16
_WAIT_TIMEOUT = 1.5
_CACHE_FACTOR = 20
"""A summary is reused for this many times as long as it took to make."""
_LATEST_ERROR_LIFETIME = 30.0


@dataclass(frozen=True)
class LetterFilter:
    """The letters that a page shows, or that a button on it acts on."""

    search: str = ""
    exact: bool = False
    """Whether partial matches of `search` are left out."""
    group: str = ""
    until: float = math.inf
    """Letters that failed after this time do not match, because the operator has not seen them."""

    def match(self, letter: StoredLetter) -> Match:
        if letter.failed_at > self.until:
            return Match.NONE
        match = self._search.match(letter.envelope, letter.error)
        is_close_enough = match >= (Match.EXACT if self.exact else Match.PARTIAL)
        if is_close_enough and (not self.group or is_in_group(letter.error, self.group)):
            return match
        return Match.NONE

    def selection(self, limit: int | None = None) -> Selection:
        """Select the first `limit` letters that match."""
        left = math.inf if limit is None else limit

        def is_wanted(letter: StoredLetter) -> bool:
            nonlocal left
            if left > 0 and self.match(letter):
                left -= 1
                return True
            return False

        return Selection(where=is_wanted)

    @cached_property
    def _search(self) -> Search:
        return Search(self.search)


class LetterRow(NamedTuple):
    """What a list shows of a letter. Rows compare by how well they match, and then by time."""

    is_exact: bool
    failed_at: float
    position: int
    id: str
    tid: str
    key: str | None
    error: str
    payload: str


@dataclass
class LetterSummary:
    """The result of one scan through a queue's dead letters."""

    started_at: float
    count: int = 0
    exact_count: int = 0
    expired_count: int = 0
    last_at: float = 0
    groups: list[ErrorGroup] = field(default_factory=list)
    errors: Counter[str] = field(default_factory=Counter)
    """The counts of the first `_MAX_COUNTED_ERRORS` different errors."""
    rows: list[LetterRow] = field(default_factory=list)
    """The exact matches and then the others, each with the latest first."""
    duration: float | None = None
    """The seconds that the scan took, or None while it is running."""


class _Scan:
    """One pass through a queue's dead letters. It starts at once, and fills `summary`."""

    def __init__(
        self, connection: BrokerConnection, queue: QueueSpec, wanted: LetterFilter, max_rows: int
    ) -> None:
        self.summary = LetterSummary(time.time())
        self._wanted, self._max_rows = wanted, max_rows
        self._grouper = ErrorGrouper()
        self.task = spawn("Reading dead letters", self._run(connection, queue))

    def is_stale(self, lifetime: float = 0) -> bool:
        age, duration = time.time() - self.summary.started_at, self.summary.duration
        return self.task.done() and (duration is None or age > lifetime + _CACHE_FACTOR * duration)

    async def stop(self) -> None:
        self.task.cancel()
        with suppress(Exception, asyncio.CancelledError):
            await self.task

    async def _run(self, connection: BrokerConnection, queue: QueueSpec) -> None:
        await visit(connection, queue, Selection(), self._add_page)
        self.summary.rows.sort(reverse=True)
        self.summary.groups, self._grouper = self._grouper.groups(), ErrorGrouper()
        self.summary.duration = time.time() - self.summary.started_at

    def _add_page(self, letters: list[StoredLetter]) -> None:
        for letter in letters:
            if match := self._wanted.match(letter):
                self._add(letter, match is Match.EXACT)

    def _add(self, letter: StoredLetter, is_exact: bool) -> None:
        summary, envelope = self.summary, letter.envelope
        summary.count += 1
        summary.exact_count += is_exact
        summary.expired_count += expires_at(envelope, None) < summary.started_at
        summary.last_at = max(summary.last_at, letter.failed_at)
        self._grouper.add(letter.error, letter.failed_at)
        if letter.error in summary.errors or len(summary.errors) < _MAX_COUNTED_ERRORS:
            summary.errors[letter.error] += 1
        row = LetterRow(
            is_exact,
            letter.failed_at,
            summary.count,
            envelope.id,
            envelope.tid,
            envelope.key,
            letter.error[:_PREVIEW_LENGTH],
            envelope.body[:_PREVIEW_LENGTH].decode(errors="replace"),
        )
        push = heapq.heappush if len(summary.rows) < self._max_rows else heapq.heappushpop
        push(summary.rows, row)


class LetterSummaries:
    """Scans dead letters in the background and keeps the results, because a scan can be slow."""

    def __init__(self, connection: BrokerConnection) -> None:
        self._connection = connection
        self._scans: dict[tuple[str, LetterFilter, int], _Scan] = {}
        self._latest: dict[str, _Scan] = {}
        self._latest_errors: dict[str, str] = {}

    async def summary(self, queue: QueueSpec, wanted: LetterFilter, rows: int = 1) -> LetterSummary:
        """Summarise the letters that match, and list at least the first `rows` of them.

        If the scan is slow, the result has only the count so far, and the caller should ask again.
        """
        max_rows = math.ceil(rows / _ROWS_STEP) * _ROWS_STEP
        key = queue.name, wanted, max_rows
        scan = self._scans.pop(key, None)  # It is put back last, as the most recently used.
        if scan is None or scan.is_stale():
            while len(self._scans) >= _MAX_SUMMARIES:
                self._scans.pop(next(iter(self._scans))).task.cancel()
            scan = _Scan(self._connection, queue, wanted, max_rows)
        self._scans[key] = scan
        await asyncio.wait([scan.task], timeout=_WAIT_TIMEOUT)
        if scan.task.done() and not scan.task.cancelled():
            scan.task.result()
            return scan.summary
        # A running scan still changes its summary, and the caller reads it on another thread.
        return LetterSummary(scan.summary.started_at, scan.summary.count)

    async def latest_errors(self, dead_counts: Sequence[tuple[QueueSpec, int]]) -> dict[str, str]:
        """The error of each queue's latest letter, as far as the scans have come.

        A queue is read again only if its count of dead letters has changed.
        """
        started = []
        for queue, count in dead_counts:
            scan = self._latest.get(queue.name)
            if not scan or (scan.summary.count != count and scan.is_stale(_LATEST_ERROR_LIFETIME)):
                scan = self._latest[queue.name] = _Scan(self._connection, queue, LetterFilter(), 1)
                started.append(scan.task)
        if started:
            await asyncio.wait(started, timeout=_WAIT_TIMEOUT)
        for name, scan in self._latest.items():
            if scan.summary.duration is not None and scan.summary.rows:
                self._latest_errors[name] = scan.summary.rows[0].error
        return dict(self._latest_errors)

    async def invalidate(self, queue: str) -> None:
        """Drop a queue's summaries, and wait for its running scans to stop."""
        scans = [self._scans.pop(key) for key in list(self._scans) if key[0] == queue]
        self._latest_errors.pop(queue, None)
        for scan in filter(None, [*scans, self._latest.pop(queue, None)]):
            await scan.stop()
