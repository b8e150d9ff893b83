"""Lists schedules: those that tasks declare with `cron` or `every`, and those in the store."""

from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing, suppress
from datetime import UTC, datetime
from typing import NamedTuple

import msgspec
from msgspec import Struct

from postroad.admin.existing import read_catalog, require_existing_store
from postroad.client.connections import Connections
from postroad.client.records import PAGE
from postroad.client.registry import Registry
from postroad.client.schedules import SavedSchedule, Timing, listing_of, record_name, schedule_store
from postroad.core.errors import ConfigError
from postroad.core.schedule import Schedule, to_schedule
from postroad.ports.store import LAST_TICKS, SCHEDULED_QUEUES, TICKS, TIMINGS, Store

OVERDUE_AFTER = 30.0
"""A tick that has not been sent after this many seconds is shown as overdue."""

Position = tuple[str, str]
"""A schedule's queue and name, by which schedules are listed. A declared one has the name ""."""


class ScheduleStatus(Struct, frozen=True, gc=False):
    """A schedule, with its next and last ticks."""

    queue: str
    name: str | None
    """A stored schedule's name. None for the schedule that the task itself declares."""
    cron: str | None
    timezone: str | None
    every: float | None
    """In seconds."""
    next_tick: datetime | None
    """It lies in the past while no worker sends it. None if its time zone is unknown here."""
    last_tick: datetime | None

    @property
    def position(self) -> Position:
        return self.queue, self.name or ""

    @property
    def when(self) -> str:
        """The timing for people, such as "0 9 * * * Europe/Paris" or "every 90m"."""
        if self.every is None:
            return f"{self.cron} {self.timezone}"
        units = ("d", 86_400), ("h", 3_600), ("m", 60)
        unit, length = next((each for each in units if self.every % each[1] == 0), ("s", 1))
        return f"every {self.every / length:.12g}{unit}"


class SchedulePage(NamedTuple):
    """A part of the list. The next part comes after the `position` of the last schedule."""

    schedules: list[ScheduleStatus]
    has_more: bool


async def read_page(
    connections: Connections,
    registries: Iterable[Registry] = (),
    *,
    limit: int,
    queue: str | None = None,
    after: Position = ("", ""),
) -> SchedulePage:
    """Up to `limit` schedules. The cost does not grow with the number of the others."""
    found: list[ScheduleStatus] = []
    async with aclosing(scan(connections, registries, queue=queue, after=after)) as pages:
        async for page in pages:
            found += page
            if len(found) > limit:
                break
    return SchedulePage(found[:limit], has_more=len(found) > limit)


async def scan(
    connections: Connections,
    registries: Iterable[Registry] = (),
    *,
    queue: str | None = None,
    after: Position = ("", ""),
) -> AsyncGenerator[list[ScheduleStatus], None]:
    """Yield the schedules of one queue or of all, in pages, ordered by their `position`.

    `registries` adds the tasks that no worker has declared yet. Without any, a missing SQLite
    store is an error.
    """
    store = connections.require_store("Listing schedules")
    handlers = {h.spec.name: h for registry in registries for h in registry.handlers.values()}
    if not handlers:
        await require_existing_store(connections)
    declared = await _read_declared(store, {n: h.options.schedule for n, h in handlers.items()})
    if queue is None:
        specs = (await read_catalog(connections.connection)).queues.values()
        queues = {*declared, *handlers, *(spec.name for spec in specs if not spec.events)}
        queues.update((await store.marks(SCHEDULED_QUEUES)).values)
    else:
        queues = {queue}
    saved = schedule_store(store.records)
    for name in sorted(each for each in queues if each >= after[0]):
        if name in declared and name > after[0]:
            yield [declared[name]]
        last = record_name(*after) if name == after[0] else ""
        while names := await store.records.names(listing_of(name), last, PAGE):
            yield [_status_of(each) for each in await saved.read(names) if each]
            last = names[-1]


async def _read_declared(
    store: Store, in_code: dict[str, Schedule | None]
) -> dict[str, ScheduleStatus]:
    """The declared schedules by queue. Where workers have stored one, that is the one in effect."""
    timings = {queue: Timing(*each.as_written()) for queue, each in in_code.items() if each}
    for queue, text in (await store.marks(TIMINGS)).values.items():
        timings[queue] = msgspec.json.decode(text, type=Timing)
    sent_until, last_ticks = await store.marks(TICKS), (await store.marks(LAST_TICKS)).values
    statuses = {}
    for queue, timing in timings.items():
        schedule = in_code.get(queue)
        with suppress(ConfigError):  # Only the code has a time zone that is not an IANA name.
            schedule = to_schedule(timing.cron, timing.every, timing.timezone)
        since = float(sent_until.values.get(queue, sent_until.now))
        next_tick = schedule.next_after(since) if schedule else None
        last_tick = float(last_ticks[queue]) if queue in last_ticks else None
        statuses[queue] = _status(queue, None, timing, next_tick, last_tick)
    return statuses


def _status_of(saved: SavedSchedule) -> ScheduleStatus:
    return _status(saved.queue.name, saved.name, saved.timing, saved.next_tick, saved.last_tick)


def _status(
    queue: str, name: str | None, timing: Timing, next_tick: float | None, last_tick: float | None
) -> ScheduleStatus:
    timezone = timing.cron and (timing.timezone or "UTC")
    ticks = (
        None if at is None else datetime.fromtimestamp(at, UTC) for at in (next_tick, last_tick)
    )
    return ScheduleStatus(queue, name, timing.cron, timezone, timing.every, *ticks)
