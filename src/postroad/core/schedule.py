"""Schedules, by cron expression or by interval. Each moment that a schedule matches is a tick."""

import hashlib
import re
from contextlib import suppress
from datetime import UTC, datetime, tzinfo
from typing import Protocol
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

from postroad.core.durations import to_seconds
from postroad.core.errors import ConfigError

TICK_ID_PREFIX = "cron:"

_ALIASES = {
    "@YEARLY": "0 0 1 1 *",
    "@ANNUALLY": "0 0 1 1 *",
    "@MONTHLY": "0 0 1 * *",
    "@WEEKLY": "0 0 * * 0",
    "@DAILY": "0 0 * * *",
    "@MIDNIGHT": "0 0 * * *",
    "@HOURLY": "0 * * * *",
}
_WEEKDAYS = "SUNDAY MONDAY TUESDAY WEDNESDAY THURSDAY FRIDAY SATURDAY"
_MONTHS = "JANUARY FEBRUARY MARCH APRIL MAY JUNE JULY AUGUST SEPTEMBER OCTOBER NOVEMBER DECEMBER"
_CYCLES = {-1: (range(7), _WEEKDAYS), -2: (range(1, 13), _MONTHS), -4: (range(24), "")}
"""The values and names of weekday, month and hour, in which a range such as FRI-MON may wrap
around. They are indexed from the end, because an expression may start with a field for seconds."""


class Schedule(Protocol):
    def next_after(self, moment: float) -> float:
        """The first tick that is later than this moment."""

    def fingerprint(self) -> str:
        """A text that is the same for two ways of writing one schedule. It is stored."""

    def as_written(self) -> tuple[str | None, str | None, float | None]:
        """Its `cron`, the name of its `timezone`, and its `every` in seconds."""


def to_schedule(cron: object, every: object, timezone: object) -> Schedule | None:
    """The schedule that these options describe. None stands for an option that is not given."""
    if cron is not None and every is not None:
        raise ConfigError(f"cron={cron!r} and every={every!r} both say when to run. Give one.")
    if cron is None and timezone is not None:
        raise ConfigError(f"timezone={timezone!r} means nothing without cron=. Add that.")
    if cron is not None:
        return CronSchedule(cron, UTC if timezone is None else timezone)
    return None if every is None else IntervalSchedule(to_seconds("every", every, least=1))


class IntervalSchedule:
    """Ticks at each multiple of an interval since 1970, so that restarts do not shift them."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds

    def next_after(self, moment: float) -> float:
        count = moment // self._seconds
        ticks = ((count + more) * self._seconds for more in (1, 2))
        return next(tick for tick in ticks if tick > moment)  # Rounding can make the first equal.

    def fingerprint(self) -> str:
        return f"every {self._seconds!r}"

    def as_written(self) -> tuple[None, None, float]:
        return None, None, self._seconds


class CronSchedule:
    """A cron expression in a time zone."""

    def __init__(self, expression: object, timezone: object = UTC) -> None:
        self._written = str(expression)
        self._expression = _normalise(str(expression))
        self._zone = _to_zone(timezone)
        try:
            self.next_after(datetime.now(UTC).timestamp())
        except (CronSimError, StopIteration) as error:
            raise ConfigError(
                f"cron={expression!r} is not a schedule: {str(error) or 'it never comes'}. Give"
                ' minute, hour, day, month and weekday, as in "30 9 * * MON-FRI", or one of'
                " @hourly, @daily, @weekly, @monthly and @yearly."
            ) from None

    def next_after(self, moment: float) -> float:
        ticks = CronSim(self._expression, datetime.fromtimestamp(moment, self._zone))
        # When the clocks go back, an hour occurs twice. cronsim may then return a tick from its
        # first occurrence, which is already past.
        return next(at for tick in ticks if (at := tick.timestamp()) > moment)

    def fingerprint(self) -> str:
        cron = CronSim(self._expression, datetime.now(UTC))
        weekdays = {0 if day == 7 else day for day in cron.weekdays}
        fields = cron.seconds, cron.minutes, cron.hours, cron.days, cron.months, weekdays
        offsets = [datetime(2026, month, 1, tzinfo=self._zone).utcoffset() for month in (1, 7)]
        text = f"{[sorted(map(str, field)) for field in fields]} {cron.day_and} {offsets}"
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def as_written(self) -> tuple[str, str, None]:
        return self._written, str(self._zone), None


def tick_id(queue: str, tick: float) -> str:
    return f"{TICK_ID_PREFIX}{queue}:{datetime.fromtimestamp(tick, UTC):%Y-%m-%dT%H:%M:%SZ}"


def tick_of(message_id: str) -> float | None:
    """The time in an id from `tick_id`. None for any other id."""
    if message_id.startswith(TICK_ID_PREFIX):
        with suppress(ValueError):
            return datetime.strptime(message_id[-20:], "%Y-%m-%dT%H:%M:%S%z").timestamp()
    return None


def _normalise(expression: str) -> str:
    """Rewrite the forms that other crons accept and cronsim does not."""
    expression = expression.strip().upper()
    fields = [
        "*" if field == "?" else field for field in _ALIASES.get(expression, expression).split()
    ]
    if len(fields) >= 5:
        for index, (values, names) in _CYCLES.items():
            field = fields[index]
            for value, name in zip(values, names.split(), strict=False):
                field = re.sub(rf"\b({name}|{name[:3]})\b", str(value), field)
            fields[index] = ",".join(_unwrap(term, values) for term in field.split(","))
    return " ".join(fields)


def _unwrap(term: str, values: range) -> str:
    """Turn a range that wraps around, such as Saturday to Sunday, into a list."""
    parts = re.fullmatch(r"([0-9]{1,2})-([0-9]{1,2})(?:/([1-9][0-9]?))?", term)
    if parts is None:
        return term
    first, last, step = int(parts[1]), int(parts[2]), int(parts[3] or 1)
    if first <= last or first not in values or last not in values:
        return term
    return ",".join(map(str, [*range(first, values.stop), *range(values.start, last + 1)][::step]))


def _to_zone(timezone: object) -> tzinfo:
    if isinstance(timezone, tzinfo):
        return timezone
    try:
        return ZoneInfo(str(timezone))
    except (KeyError, ValueError, OSError):
        raise ConfigError(
            f'timezone={timezone!r} is not a time zone. Give an IANA name, such as "Europe/Paris".'
        ) from None
