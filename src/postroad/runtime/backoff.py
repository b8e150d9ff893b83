"""Waiting between attempts at something that keeps failing, such as reaching a broker."""

import asyncio
import time

from postroad.core.errors import PostroadError
from postroad.core.log import log
from postroad.core.rng import rng
from postroad.core.text import summarise

_FIRST_DELAY = 0.05
_LONGEST_DELAY = 2.0
_LOG_INTERVAL = 30.0


class Backoff:
    """Doubles the delay after each failure in a row, and logs a lasting failure only now and then.

    `activity` begins a sentence in the log, as in "Writing history".
    """

    def __init__(self, activity: str) -> None:
        self._activity = activity
        self.error: BaseException | None = None
        """The latest error, until the activity works again."""
        self._delay = _FIRST_DELAY
        self._next_log_at = 0.0

    @property
    def trouble(self) -> str | None:
        """A sentence that says what is failing, or None if all is well."""
        return None if self.error is None else f"{self._activity} fails: {summarise(self.error)}"

    async def wait(self, error: BaseException) -> None:
        """Record a failure, and sleep until it is time for the next attempt."""
        self.error = error
        if time.monotonic() >= self._next_log_at:
            self._next_log_at = time.monotonic() + _LOG_INTERVAL
            expected = isinstance(error, PostroadError)
            log.warning(
                "%s failed and will be tried again: %s",
                self._activity,
                error if expected else summarise(error),
                exc_info=None if expected else error,
            )
        await asyncio.sleep(self._delay * rng.uniform(0.5, 1))
        self._delay = min(self._delay * 2, _LONGEST_DELAY)

    def reset(self) -> None:
        """Record a success."""
        if self.error is not None:
            log.info("%s works again", self._activity)
            self.error, self._delay, self._next_log_at = None, _FIRST_DELAY, 0.0
