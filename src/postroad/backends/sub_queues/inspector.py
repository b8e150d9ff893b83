"""Admin operations on all the sub-queues of a queue."""

from collections import Counter
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing
from typing import Any, NamedTuple

from msgspec.structs import replace

from postroad.backends.sub_queues.layout import SubQueueDirectory, queue_of, split_name
from postroad.core.envelope import Envelope, StoredLetter
from postroad.core.specs import Catalog, QueueSpec
from postroad.ports.broker import (
    Finding,
    Inspector,
    Lookup,
    MessageState,
    QueuedMessage,
    QueueStats,
    TenantBacklog,
)

_TENANTS_SUMMED = 1_000
"""A tenant's backlog in a sub-queue counts if it is among this many deepest ones there."""


class _LetterReceipt(NamedTuple):
    """The receipt of a sub-queue's dead letter."""

    sub_queue: QueueSpec
    receipt: Any


class SubQueueInspector(Inspector):
    """Messages and dead letters are listed one sub-queue after another, highest level first."""

    def __init__(self, backend: Inspector, directory: SubQueueDirectory) -> None:
        self._backend = backend
        self._directory = directory

    async def require_existing(self) -> None:
        await self._backend.require_existing()

    async def catalog(self) -> Catalog:
        catalog = await self._backend.catalog()
        self._directory.note(catalog.queues)
        queues: dict[str, QueueSpec] = {}
        for name, spec in catalog.queues.items():
            queue = queue_of(name)
            # A sender creates only the sub-queue that it sends to.
            queues[queue] = catalog.queues.get(queue) or replace(spec, name=queue)
        return Catalog(queues, catalog.events)

    async def stats(self, queues: Sequence[QueueSpec]) -> list[QueueStats]:
        specs = [self._directory.specs(queue) for queue in queues]
        found = await self._backend.stats([spec for own in specs for spec in own])
        by_name = {stats.name: stats for stats in found}
        return [
            _combined(by_name[queue.name], [by_name[spec.name] for spec in own])
            for queue, own in zip(queues, specs, strict=True)
        ]

    async def check_health(self) -> list[Finding]:
        findings = await self._backend.check_health()
        return [replace(each, queue=each.queue and queue_of(each.queue)) for each in findings]

    async def peek(
        self, queue: QueueSpec, state: MessageState, lookup: Lookup | None = None
    ) -> AsyncGenerator[list[QueuedMessage], None]:
        for spec in self._directory.specs(queue):
            async with aclosing(self._backend.peek(spec, state, lookup)) as pages:
                async for page in pages:
                    yield page

    async def tenants(self, queue: QueueSpec, limit: int) -> list[TenantBacklog]:
        specs = self._directory.specs(queue)
        if len(specs) == 1:
            return await self._backend.tenants(queue, limit)
        totals = Counter[str]()
        for spec in specs:
            for tenant in await self._backend.tenants(spec, max(limit, _TENANTS_SUMMED)):
                totals[tenant.name] += tenant.ready
        deepest = sorted(totals, key=lambda name: (-totals[name], name))[:limit]
        return [TenantBacklog(name, totals[name]) for name in deepest]

    async def dead_letters(
        self, queue: QueueSpec, lookup: Lookup | None = None
    ) -> AsyncGenerator[list[StoredLetter], None]:
        for spec in self._directory.specs(queue):
            async with aclosing(self._backend.dead_letters(spec, lookup)) as pages:
                async for page in pages:
                    for letter in page if spec.name != queue.name else ():
                        letter.receipt = _LetterReceipt(spec, letter.receipt)
                    yield page

    async def redrive(self, queue: QueueSpec, letters: Sequence[StoredLetter]) -> int:
        return await self._backend.redrive(*_in_sub_queue(queue, letters))

    async def discard(self, queue: QueueSpec, letters: Sequence[StoredLetter]) -> int:
        return await self._backend.discard(*_in_sub_queue(queue, letters))

    def read_log(
        self, queue: QueueSpec, since: float, until: float
    ) -> AsyncGenerator[list[Envelope], None]:
        return self._backend.read_log(queue, since, until)

    async def purge(self, queue: QueueSpec) -> AsyncGenerator[int, None]:
        for spec in self._directory.specs(queue):
            async with aclosing(self._backend.purge(spec)) as steps:
                async for count in steps:
                    yield count

    async def remove(self, queue: QueueSpec) -> None:
        for spec in self._directory.specs(queue):
            await self._backend.remove(spec)


def _in_sub_queue(
    queue: QueueSpec, letters: Sequence[StoredLetter]
) -> tuple[QueueSpec, Sequence[StoredLetter]]:
    """The sub-queue of one page's letters, and those letters as the backend gave them."""
    if not letters or not isinstance(first := letters[0].receipt, _LetterReceipt):
        return queue, letters
    return first.sub_queue, [replace(each, receipt=each.receipt.receipt) for each in letters]


def _combined(main: QueueStats, parts: Sequence[QueueStats]) -> QueueStats:
    # A worker that reads only some sub-queues must not hide that another one's messages wait.
    consumers = _known(each.consumers for each in parts if each.ready)
    return QueueStats(
        main.name,
        ready=_sum(each.ready for each in parts),
        unacked=_sum(each.unacked for each in parts),
        delayed=_sum(each.delayed for each in parts),
        dead=_sum(each.dead for each in parts),
        consumers=min(consumers, default=main.consumers),
        oldest_age=max(_known(each.oldest_age for each in parts), default=None),
        priorities=_ready_by_level(parts),
    )


def _ready_by_level(parts: Sequence[QueueStats]) -> dict[str, int]:
    totals = Counter[str]()
    for each in parts:
        if each.ready is not None:
            totals[split_name(each.name)[1].level] += each.ready
    return dict(totals) if len(totals) > 1 else {}


def _known(figures: Iterable[Any]) -> list[Any]:
    return [each for each in figures if each is not None]


def _sum(counts: Iterable[int | None]) -> int | None:
    known = _known(counts)
    return sum(known) if known else None
