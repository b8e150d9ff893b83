"""Receiving from one SQS queue: on demand while it has messages, else by one long poll."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from postroad.backends.sqs import layout
from postroad.backends.sqs.aws import BATCH, Record
from postroad.backends.sqs.holds import Hold, to_hold
from postroad.backends.sqs.queues import Queues
from postroad.core.errors import ConfigError
from postroad.core.log import log
from postroad.core.text import summarise
from postroad.ports.broker import ConsumerSpec

_LONGEST_POLL = 20
_MOST_AT_ONCE = 10
_PATIENCE = 1.0
"""How long what a poll has caught waits for a demand."""
_CATCH_VISIBILITY = 3, 10
"""The least and most seconds. Short, since a poll can catch messages after its process ends."""


class Poller:
    def __init__(
        self,
        queues: Queues,
        name: str,
        source: ConsumerSpec,
        visibility: int,
        wake: Callable[[], None],
        give_back: Callable[[list[Hold]], Awaitable[None]],
    ) -> None:
        self._queues = queues
        self._name = name
        self._queue = source.spec.name
        self._visibility = visibility
        self._wake = wake
        self._give_back = give_back
        # A FIFO batch can hold several of one key. Those behind a failure would have to go back,
        # and SQS would count that like a crash.
        self._batch = 1 if layout.is_fifo(name) else BATCH
        # Over before any lease, or a frozen worker's poll would catch its own lapsed messages.
        self._wait = min(max(math.floor(source.lease * 2 / 3), 1), _LONGEST_POLL)
        self._width = 1
        """How many receives to make at once. Zero once the queue has run dry."""
        self._caught: list[Hold] = []
        self._released = asyncio.Event()
        self._error: Exception | None = None
        self._stopped = False
        self.polling: asyncio.Task[None] | None = None
        self.minding: asyncio.Task[None] | None = None
        """Lasts until what the poll caught is taken or given back."""

    async def fetch(self, most: int) -> list[Hold]:
        """What is there now. If that is nothing, `wake` is called when there may be more."""
        if error := self._error:
            self._error, self._width = None, 1
            raise error
        if self._caught:
            taken, self._caught = self._caught[:most], self._caught[most:]
            if not self._caught:
                self._released.set()
            return taken
        if self.polling or self._stopped:
            return []
        taken = await self._receive_now(most) if self._width else []
        if not taken:
            self.polling = asyncio.create_task(self._poll(min(most, self._batch)))
        return taken

    def stop(self) -> None:
        self._stopped = True
        self._released.set()

    async def _receive_now(self, most: int) -> list[Hold]:
        sizes = [min(self._batch, most - at) for at in range(0, most, self._batch)][: self._width]
        expires = time.monotonic() + self._visibility
        answers = await asyncio.gather(
            *(self._queues.receive(self._name, size, hide=self._visibility) for size in sizes),
            return_exceptions=True,
        )
        batches = [answer for answer in answers if isinstance(answer, list)]
        messages = [message for batch in batches for message in batch]
        for answer in answers:
            if isinstance(answer, BaseException) and not messages:
                raise answer
        self._width = min(2 * len(sizes), _MOST_AT_ONCE) if len(messages) == sum(sizes) else 0
        return self._hold(messages, expires, is_sure=True)

    async def _poll(self, most: int) -> None:
        least, longest = _CATCH_VISIBILITY
        hide = min(max(self._visibility, least), longest)
        ends_by = time.monotonic() + self._wait
        try:
            messages = await self._queues.receive(self._name, most, hide=hide, wait=self._wait)
            self._width = int(len(messages) == most)
            # The answer may have lain unread while this process was suspended.
            caught_by = min(time.monotonic(), ends_by)
            self._caught = self._hold(messages, caught_by + hide - 1, is_sure=False)
        except Exception as error:
            self._error = error
        self.polling = None
        if self._caught:
            self._released.clear()
            self.minding = asyncio.create_task(self._mind(self.minding))
        self._wake()

    async def _mind(self, predecessor: asyncio.Task[None] | None) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._released.wait(), 0 if self._stopped else _PATIENCE)
        unwanted, self._caught = self._caught, []
        try:
            await self._give_back(unwanted)
        except Exception as error:
            log.warning("Could not give messages back to %s: %s", self._queue, summarise(error))
        if predecessor:
            await predecessor

    def _hold(self, messages: list[Record], expires: float, *, is_sure: bool) -> list[Hold]:
        holds, is_ticket = [], not layout.is_main(self._name)
        for message in messages:
            try:
                holds.append(
                    to_hold(
                        message, self._queue, is_ticket=is_ticket, expires=expires, is_sure=is_sure
                    )
                )
            except ConfigError as error:
                log.error("A message stays in %s for another worker: %s", self._queue, error)
        return holds
