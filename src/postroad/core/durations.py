"""Parsing the durations and points in time that users give."""

import math
import re
import time
from datetime import datetime, timedelta

from postroad.core.errors import ConfigError

Duration = float | timedelta | str
"""Seconds, a timedelta, or text such as "90s", "1h30m" or "7d"."""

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


def to_period(names: tuple[str, str], since: str, until: str | None) -> tuple[float, float]:
    """The start and end of a period that an operator typed. `names` are the two flags."""
    start = _to_moment(names[0], since)
    end = math.inf if until is None else _to_moment(names[1], until)
    if start >= end:
        raise ConfigError(
            f"{names[0]} {since} is not before {names[1]} {until}. Swap them; a date stands for"
            " the midnight at which it begins."
        )
    return start, end


def _to_moment(what: str, text: str) -> float:
    """Parse a date, a time or an age into a timestamp. A time without a zone is local time."""
    text = text.strip()
    if text == "earliest":
        return 0
    try:
        if text[-1:].isalpha() and not text.endswith("Z"):
            return time.time() - to_seconds(what, text)
        if text[1:3].count(":"):
            text = f"{datetime.now().astimezone().date()}T{text.zfill(5)}"
        return datetime.fromisoformat(text).timestamp()
    except (ValueError, OverflowError):
        raise ConfigError(
            f"{what} {text!r} is not a moment. Give a date (2026-03-01), a time (09:30 or"
            " 2026-03-01T09:30Z), an age (30d, 2h) or earliest."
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
