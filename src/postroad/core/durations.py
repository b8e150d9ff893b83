"""Parsing the durations and points in time that users give."""

import math
import re
import time
from datetime import UTC, datetime, timedelta, tzinfo

from postroad.core.errors import ConfigError

Duration = float | timedelta | str
"""Seconds, a timedelta, or text such as "90s", "1h30m" or "7d"."""
Moment = datetime | timedelta | str
"""A datetime with a time zone, an age, or text such as "2026-03-01" or "30d"."""

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3_600, "d": 86_400, "w": 604_800}
_PART = re.compile(r"\s*([0-9]+(?:\.[0-9]+)?|\.[0-9]+)\s*(ms|min|s|m|h|d|w|$)\s*")
_LONGEST = 100 * 365 * 86_400


def to_seconds(what: str, value: object, *, least: float = 0) -> float:
    """Convert a `Duration` of at least `least` seconds. `what` names the option in errors."""
    seconds = _read(value)
    if seconds is None:
        raise ConfigError(
            f"{what}={value!r} is not a duration. Give seconds, a timedelta, or text such as"
            ' "90s", "1h30m" or "7d" (the units are ms, s, m, h, d and w).'
        )
    if not least <= seconds <= _LONGEST:
        raise ConfigError(f"{what}={value!r} is out of range. Give {least:g} s to 100 years.")
    return float(seconds)


def to_timestamp(what: str, value: object) -> float:
    if not isinstance(value, datetime) or value.utcoffset() is None:
        raise ConfigError(
            f"{what}={value!r} is not a datetime with a time zone. Give one such as"
            " datetime.now(UTC), or call .astimezone() on a local time."
        )
    return value.timestamp()


def to_delay(what: str, value: object) -> float:
    """Convert a `Duration`, or the time from now until a datetime. A past moment gives 0."""
    if isinstance(value, datetime):
        seconds = max(to_timestamp(what, value) - time.time(), 0)
        if seconds > _LONGEST:
            raise ConfigError(f"{what}={value!r} is out of range. Give a moment within 100 years.")
        return seconds
    return to_seconds(what, value)


def to_period(
    names: tuple[str, str], since: Moment, until: Moment | None, zone: tzinfo | None = None
) -> tuple[float, float]:
    """The start and end of a period that an operator typed. `names` are the two flags.

    A time without a zone is in `zone`, or else is local time.
    """
    start = _to_moment(names[0], since, zone)
    end = math.inf if until is None else _to_moment(names[1], until, zone)
    if start >= end:
        raise ConfigError(
            f"{names[0]} {since} is not before {names[1]} {until}. Swap them; a date stands for"
            " the midnight at which it begins."
        )
    return start, end


def _to_moment(what: str, text: Moment, zone: tzinfo | None = None) -> float:
    """Parse a date, a time or an age into a timestamp, in any form that Postroad prints them."""
    if isinstance(text, timedelta):
        return time.time() - to_seconds(what, text)
    if not isinstance(text, str):
        return to_timestamp(what, text)
    words = " ".join(text.lower().split())
    if words == "earliest":
        return 0
    if words in ("now", "just now"):
        return time.time()
    if in_utc := re.fullmatch(r"(.*[0-9]) ?(utc|gmt|z)", words):
        words, zone = in_utc[1], UTC
    try:
        if words[-1:].isalpha():
            # An age keeps its case, so that "1M" is not taken for a minute.
            return time.time() - to_seconds(what, text.strip().removesuffix("ago"))
        today = datetime.now(zone).date()
        if re.match(r"[0-9]{1,2}:", words):
            hour, _, rest = words.partition(":")
            words = f"{today} {hour.zfill(2)}:{rest}"
        elif re.match(r"[0-9]{2}-[0-9]{2} ", words):
            # A date without a year, as `postroad dead list` prints it, is never after today.
            is_last_year = words[:5] > f"{today:%m-%d}"
            words = f"{today.year - 1 if is_last_year else today.year}-{words}"
        moment = datetime.fromisoformat(words.upper())
        return moment.replace(tzinfo=moment.tzinfo or zone).timestamp()
    except (ValueError, OverflowError, OSError):
        raise ConfigError(
            f"{what} {text.strip()!r} is not a moment. Give a date (2026-03-01), a time (09:30 or"
            " 2026-03-01 09:30 UTC), an age (30d, 2h), now or earliest."
        ) from None


def _read(value: object) -> float | None:
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, int | float) and not isinstance(value, bool):
        return value
    if isinstance(value, str) and value and not _PART.sub("", value):
        parts = _PART.findall(value)
        # A bare number is seconds, but the "30" of "1h30" could be anything.
        if len(parts) == 1 or parts[-1][1]:
            return sum(float(number) * _UNITS[unit or "s"] for number, unit in parts)
    return None
