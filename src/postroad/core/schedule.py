"""A cron expression in a time zone."""

from datetime import UTC, datetime, tzinfo
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

from postroad.core.errors import ConfigError

TICK_ID_PREFIX = "cron:"


class Schedule:
    def __init__(self, expression: object, timezone: object = UTC) -> None:
        self._expression = str(expression)
        self._zone = _to_zone(timezone)
        try:
            self.next_after(datetime.now(UTC).timestamp())
        except (CronSimError, StopIteration) as error:
            raise ConfigError(
                f"cron={expression!r} is not a schedule: {str(error) or 'it never comes'}. Give"
                ' minute, hour, day, month and weekday, as in "30 9 * * MON-FRI".'
            ) from None

    def next_after(self, moment: float) -> float:
        ticks = CronSim(self._expression, datetime.fromtimestamp(moment, self._zone))
        # In the hour that a clock change repeats, the first tick found may lie in its first pass.
        return next(at for tick in ticks if (at := tick.timestamp()) > moment)


def tick_id(queue: str, tick: float) -> str:
    return f"{TICK_ID_PREFIX}{queue}:{datetime.fromtimestamp(tick, UTC):%Y-%m-%dT%H:%M:%SZ}"


def _to_zone(timezone: object) -> tzinfo:
    if isinstance(timezone, tzinfo):
        return timezone
    try:
        return ZoneInfo(str(timezone))
    except (KeyError, ValueError, OSError):
        raise ConfigError(
            f'timezone={timezone!r} is not a time zone. Give an IANA name, such as "Europe/Paris".'
        ) from None
