"""Schedules that are kept in the store, such as one for each customer."""

import hashlib
from datetime import UTC, tzinfo
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from postroad.client.records import PAGE, Placement, RecordStore
from postroad.core.durations import to_seconds
from postroad.core.envelope import EXPIRES_AT, SCHEDULE, Envelope, Outgoing, new_id
from postroad.core.errors import ConfigError
from postroad.core.schedule import CronSchedule, tick_id, to_schedule
from postroad.core.specs import QueueSpec
from postroad.ports.records import Records

_SEND_TIMEOUT = 5.0
"""How long the worker that took a tick gets to send it, before another does."""


class Timing(Struct, frozen=True, omit_defaults=True):
    """When a stored schedule ticks: by `cron` in `timezone`, or `every` so many seconds."""

    cron: str | None = None
    timezone: str | None = None
    every: float | None = None

    @classmethod
    def of(cls, cron: str | None, every: object, timezone: str | tzinfo | None) -> "Timing":
        if to_schedule(cron, every, timezone) is None:
            raise ConfigError('A schedule needs a time. Give cron="0 9 * * *" or every="90m".')
        if isinstance(timezone, tzinfo):
            name = "UTC" if timezone is UTC else getattr(timezone, "key", None)
            if name is None:
                raise ConfigError(
                    f'timezone={timezone!r} cannot be stored. Give a name, such as "Europe/Paris".'
                )
            timezone = name
        return cls(cron, timezone, None if every is None else to_seconds("every", every))

    def check(self) -> None:
        """Raise if this process cannot compute the ticks, as when it lacks the time zone."""
        to_schedule(self.cron, self.every, self.timezone)

    def next_tick(self, previous: float, now: float) -> float:
        """The first tick after `now`. An interval counts from the `previous` tick."""
        if self.every is None:
            return CronSchedule(self.cron, self.timezone or UTC).next_after(max(now, previous))
        return previous + (max(now - previous, 0) // self.every + 1) * self.every


class SavedSchedule(Struct, frozen=True, omit_defaults=True, kw_only=True, gc=False):
    """A schedule's record. It is stored as JSON, so never remove or rename a field."""

    version: int = 0
    name: str
    timing: Timing
    queue: QueueSpec
    task: str
    key: str | None
    body: str
    headers: dict[str, str] | None
    expires: float | None = None
    next_tick: float = 0
    last_tick: float | None = None
    sender: str | None = None
    """The worker that has taken `next_tick`, and has until `taken_until` to send it."""
    taken_until: float = 0

    def message(self, now: float) -> Outgoing:
        """The message of `next_tick`. Its id is the same however often it is sent."""
        digest = hashlib.sha256(self.name.encode()).hexdigest()[:16]
        message_id = tick_id(f"{self.queue.name}:{digest}", self.next_tick)
        headers = (self.headers or {}) | {SCHEDULE: digest}
        if self.expires is not None:
            headers[EXPIRES_AT] = f"{(now + self.expires) * 1_000:.0f}"
        body = self.body.encode()
        return Outgoing(
            self.queue,
            Envelope(message_id, self.task, self.key, new_id(), None, now, body, headers),
        )


def schedule_store(records: Records) -> RecordStore[SavedSchedule]:
    return RecordStore(records, SavedSchedule, _place)


def record_name(queue: str, name: str) -> str:
    return f"schedule {queue} {name}"


def listing_of(app_or_queue: str) -> str:
    """The name under which the store lists schedules. It keeps them apart from messages."""
    return f"{app_or_queue} schedules"


def save(new: SavedSchedule, old: SavedSchedule | None, now: float) -> SavedSchedule:
    """Create or replace a schedule. If its timing stays the same, it keeps its next tick."""
    if old is None or old.timing != new.timing:
        return replace(
            new, next_tick=new.timing.next_tick(now, now), last_tick=old and old.last_tick
        )
    kept: dict[str, Any] = {
        name: getattr(old, name)
        for name in ("version", "next_tick", "last_tick", "sender", "taken_until")
    }
    return old if (saved := replace(new, **kept)) == old else saved


def delete(old: SavedSchedule | None, now: float) -> None:
    return None


async def delete_all(records: Records, queue: str) -> None:
    store, after = schedule_store(records), ""
    while names := await records.names(listing_of(queue), after, PAGE):
        await store.update((name, delete) for name in names)
        after = names[-1]


def take_tick(sender: str, schedule: SavedSchedule | None, now: float) -> SavedSchedule | None:
    if schedule is None or now < max(schedule.next_tick, schedule.taken_until):
        return schedule
    return replace(schedule, sender=sender, taken_until=now + _SEND_TIMEOUT)


def advance(tick: float, schedule: SavedSchedule | None, now: float) -> SavedSchedule | None:
    """Move on, now that the broker has this tick. Ticks that were missed since it are skipped."""
    if schedule is None or schedule.next_tick != tick:
        return schedule
    next_tick = schedule.timing.next_tick(tick, now)
    return replace(schedule, next_tick=next_tick, last_tick=tick, sender=None, taken_until=0)


def _place(before: SavedSchedule | None, schedule: SavedSchedule, now: float) -> Placement:
    queue, due = schedule.queue.name, max(schedule.next_tick, schedule.taken_until)
    return Placement(listing_of(queue.partition(".")[0]), listing_of(queue), due=due)
