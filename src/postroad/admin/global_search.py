"""Looks for a text everywhere at once: in every queue, among dead letters, and in history."""

import asyncio
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from postroad.admin.messages import lookup_of
from postroad.admin.search import Match, Search
from postroad.admin.trace_results import Trace, find_traces
from postroad.client.connections import Connections
from postroad.core.envelope import Envelope
from postroad.core.errors import Unavailable
from postroad.core.specs import QueueSpec
from postroad.ports.broker import Inspector, Lookup, MessageState, QueueStats

MAX_HITS = 50
"""The most exact matches that are kept, and also the most partial ones."""
_TIMEOUT = 4.0
"""How long the lookups of ids and keys may take together, and then the scans of payloads."""
_CONCURRENT_READS = 4

PlaceState = Literal[MessageState, "dead"]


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


@dataclass
class SearchResult:
    """All that was found, and where the search could not look."""

    exact: list[Hit] = field(default_factory=list)
    partial: list[Hit] = field(default_factory=list)
    traces: list[Trace] = field(default_factory=list)
    unfinished: list[Place] = field(default_factory=list)
    """The places that were not read to their end, for lack of time or because of `MAX_HITS`."""


async def search_everywhere(connections: Connections, text: str) -> SearchResult:
    inspector = connections.connection.broker.inspector
    queues = (await inspector.catalog()).queues
    stats = await inspector.stats([queues[name] for name in sorted(queues)])
    places = [
        Place(queues[each.name], state)
        for each in stats
        for state in _states_to_search(each, connections.features.peek)
    ]
    searcher = _Searcher(inspector, Search(text))
    if connections.features.peek:  # The other brokers have no faster way than the scan.
        await searcher.read_all(places, lookup_of([text], text))
    result = searcher.result
    result.unfinished = await searcher.read_all(places, None)
    if connections.store is not None:
        with suppress(Unavailable):  # The messages in the broker are still worth showing.
            result.traces = await find_traces(connections, text)
            if not result.traces and (value := searcher.search.field_value):
                result.traces = await find_traces(connections, value)
    result.exact.sort(key=lambda hit: text not in (hit.envelope.id, hit.envelope.key))
    return result


def _states_to_search(stats: QueueStats, can_peek: bool) -> Iterator[PlaceState]:
    if stats.dead != 0:
        yield "dead"
    # A message may move on between the count and the search, so no single state is skipped.
    if can_peek and (stats.unacked, stats.delayed, stats.ready) != (0, 0, 0):
        yield from ("running", "delayed", "waiting")


class _Searcher:
    """Collects the messages that match a search, each one once."""

    def __init__(self, inspector: Inspector, search: Search) -> None:
        self._inspector = inspector
        self.search = search
        self.result = SearchResult()
        self._seen: set[tuple[str, str, float, float | None]] = set()

    async def read_all(self, places: list[Place], lookup: Lookup | None) -> list[Place]:
        """Read the places by turns, so that a deep queue does not use up the others' time.

        Returns the places that were not read to their end.
        """
        turns, finished = asyncio.Semaphore(_CONCURRENT_READS), set()

        async def read(place: Place) -> None:
            async with aclosing(self._pages(place, lookup)) as pages:
                while len(self.result.exact) < MAX_HITS:
                    async with turns:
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
        is_full = len(self.result.exact) == MAX_HITS
        return places if is_full else [place for place in places if place not in finished]

    async def _pages(self, place: Place, lookup: Lookup | None) -> AsyncGenerator[list[Hit], None]:
        queue, state = place
        if state == "dead":
            async with aclosing(self._inspector.dead_letters(queue, lookup)) as letters:
                async for page in letters:
                    yield [Hit(place, each.envelope, each.error, each.failed_at) for each in page]
        else:
            async with aclosing(self._inspector.peek(queue, state, lookup)) as queued:
                async for messages in queued:
                    yield [Hit(place, message.envelope) for message in messages]

    def _add(self, candidates: Iterable[Hit]) -> None:
        for hit in candidates:
            if match := self.search.match(hit.envelope, hit.error):
                hits = self.result.exact if match is Match.EXACT else self.result.partial
                envelope = hit.envelope
                identity = hit.place.queue.name, envelope.id, envelope.published_at, hit.failed_at
                if len(hits) < MAX_HITS and identity not in self._seen:
                    self._seen.add(identity)
                    hits.append(hit)
