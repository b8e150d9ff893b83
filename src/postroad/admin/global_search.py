"""Looks for a text everywhere at once: in queues, dead letters, records and history."""

import asyncio
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import aclosing, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from postroad.admin import workflows
from postroad.admin.dead_letters import lock_letters
from postroad.admin.existing import exists, store_exists
from postroad.admin.message_list import is_cancelled
from postroad.admin.messages import lookup_of
from postroad.admin.results import QueueRecords
from postroad.admin.search import Match, Search
from postroad.admin.statuses import find_records
from postroad.admin.trace_results import Trace, find_traces
from postroad.client.connections import Connections
from postroad.core.envelope import Envelope
from postroad.core.errors import Unavailable
from postroad.core.results.record import Result
from postroad.core.specs import QueueSpec
from postroad.ports.broker import Lookup, MessageState, QueueStats

MAX_HITS = 50
"""The most exact matches that are kept, and also the most partial ones."""
_TIMEOUT = 4.0
"""How long the lookups of ids and keys may take together, and then the scans of payloads."""
_CONCURRENT_READS = 4

PlaceState = Literal[MessageState, "dead", "suspended"]


class Place(NamedTuple):
    """The messages of one queue that are in one state."""

    queue: QueueSpec
    state: PlaceState


class Hit(NamedTuple):
    """A message that matches. Only a dead letter has an `error` and a `failed_at`."""

    place: Place
    envelope: Envelope
    error: str = ""
    failed_at: float | None = None
    is_cancelled: bool = False
    """A cancelled message stays in the broker until a worker drops it."""


@dataclass
class SearchResult:
    """All that was found, and where the search could not look."""

    exact: list[Hit] = field(default_factory=list)
    partial: list[Hit] = field(default_factory=list)
    ended: list[Result] = field(default_factory=list)
    """The kept results of the messages that have this id and have ended."""
    traces: list[Trace] = field(default_factory=list)
    unfinished: list[Place] = field(default_factory=list)
    """The places that were not read to their end, for lack of time or of room for their matches."""


async def search_everywhere(connections: Connections, text: str) -> SearchResult:
    if not await exists(connections.connection):
        return SearchResult()
    inspector, has_store = connections.connection.broker.inspector, await store_exists(connections)
    queues = (await inspector.catalog()).queues
    stats = await inspector.stats([queues[name] for name in sorted(queues)])
    places = [
        Place(queues[each.name], state)
        for each in stats
        for state in _states_to_search(each, connections.features.peek)
    ]
    searcher = _Searcher(connections, Search(text))
    if connections.features.peek:  # The other brokers have no faster way than the scan.
        await searcher.read_all(places, lookup_of([text], text))
    if has_store:
        places += (Place(queue, "suspended") for queue in queues.values() if not queue.events)
    result = searcher.result
    result.unfinished = await searcher.read_all(places, None)
    if has_store:
        with suppress(Unavailable):  # The messages in the broker are still worth showing.
            result.ended = [r for r in await find_records(connections, [text]) if r.has_ended]
            result.traces = await find_traces(connections, text)
            if not result.traces and (value := searcher.search.field_value):
                result.traces = await find_traces(connections, value)
            result.exact = await _mark_cancelled(connections, result.exact)
            result.partial = await _mark_cancelled(connections, result.partial)
    result.exact.sort(key=lambda hit: text not in (hit.envelope.id, hit.envelope.key))
    return result


async def _mark_cancelled(connections: Connections, hits: list[Hit]) -> list[Hit]:
    marked = list(hits)
    for place in {hit.place for hit in hits if hit.place.state in ("waiting", "delayed")}:
        here = {at: hit.envelope for at, hit in enumerate(hits) if hit.place == place}
        records = await QueueRecords(connections, place.queue).read(list(here.values()))
        for (at, envelope), record in zip(here.items(), records, strict=True):
            marked[at] = hits[at]._replace(is_cancelled=is_cancelled(place.queue, envelope, record))
    return marked


def _states_to_search(stats: QueueStats, can_peek: bool) -> Iterator[PlaceState]:
    if stats.dead != 0:
        yield "dead"
    # A message may move on between the count and the search, so no single state is skipped.
    if can_peek and (stats.unacked, stats.delayed, stats.ready) != (0, 0, 0):
        yield from ("running", "delayed", "waiting")


class _Searcher:
    """Collects the messages that match a search, each one once."""

    def __init__(self, connections: Connections, search: Search) -> None:
        self._connections = connections
        self._inspector = connections.connection.broker.inspector
        self.search = search
        self.result = SearchResult()
        self._overflowing: set[Place] = set()
        """The places that have more exact matches than the result has room for."""
        self._seen: set[tuple[str, str, float, float | None]] = set()

    async def read_all(self, places: list[Place], lookup: Lookup | None) -> list[Place]:
        """Read a page of each place in turn, so that a deep queue cannot use up the others' time.

        Returns the places that were not read to their end.
        """
        reading, finished = asyncio.Semaphore(_CONCURRENT_READS), set()

        async def read(place: Place) -> None:
            async with aclosing(self._pages(place, lookup)) as pages:
                while place not in self._overflowing:
                    async with reading:
                        page = await anext(pages, None)
                    if page is None:
                        finished.add(place)
                        return
                    self._add(page)

        with suppress(TimeoutError):
            async with asyncio.timeout(_TIMEOUT):
                outcomes = await asyncio.gather(*map(read, places), return_exceptions=True)
            for error in filter(None, outcomes):
                raise error
        return [p for p in places if p not in finished or p in self._overflowing]

    def _pages(self, place: Place, lookup: Lookup | None) -> AsyncGenerator[list[Hit], None]:
        queue, state = place
        if state == "dead":
            return self._dead_letters(queue, lookup)
        if state == "suspended":
            return self._suspended_workflows(queue)
        return self._messages(queue, state, lookup)

    async def _messages(
        self, queue: QueueSpec, state: MessageState, lookup: Lookup | None
    ) -> AsyncGenerator[list[Hit], None]:
        async with aclosing(self._inspector.peek(queue, state, lookup)) as pages:
            async for page in pages:
                yield [Hit(Place(queue, state), message.envelope) for message in page]

    async def _dead_letters(
        self, queue: QueueSpec, lookup: Lookup | None
    ) -> AsyncGenerator[list[Hit], None]:
        # Where a broker cannot peek, reading a letter hides it, and a redrive would then miss it.
        can_peek, place = self._connections.features.peek, Place(queue, "dead")
        lock = nullcontext() if can_peek else lock_letters(self._connections, queue)
        async with lock, aclosing(self._inspector.dead_letters(queue, lookup)) as pages:
            async for page in pages:
                yield [Hit(place, each.envelope, each.error, each.failed_at) for each in page]

    async def _suspended_workflows(self, queue: QueueSpec) -> AsyncGenerator[list[Hit], None]:
        """A suspended workflow has no message in the broker, so its record stands in for one."""
        with suppress(Unavailable):
            async with aclosing(workflows.scan_open(self._connections, queue.name)) as pages:
                async for page in pages:
                    envelopes = filter(None, map(_message_if_suspended, page))
                    yield [Hit(Place(queue, "suspended"), each) for each in envelopes]

    def _add(self, candidates: Iterable[Hit]) -> None:
        for hit in candidates:
            if match := self.search.match(hit.envelope, hit.error):
                hits = self.result.exact if match is Match.EXACT else self.result.partial
                envelope = hit.envelope
                identity = hit.place.queue.name, envelope.id, envelope.published_at, hit.failed_at
                if identity in self._seen:
                    continue
                if len(hits) < MAX_HITS:
                    self._seen.add(identity)
                    hits.append(hit)
                elif match is Match.EXACT:
                    self._overflowing.add(hit.place)


def _message_if_suspended(record: Result) -> Envelope | None:
    workflow = record.workflow
    if not (workflow and workflow.is_suspended and (start := workflow.start)):
        return None
    body = start.arguments.body.encode()
    return Envelope(record.id, start.name, None, start.tid, None, record.enqueued_at, body)
