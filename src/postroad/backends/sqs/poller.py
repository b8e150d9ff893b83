"""Receiving from one SQS queue."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from postroad.backends.sqs import layout
from postroad.backends.sqs.aws import MAX_BATCH_ENTRIES, AWSDict
from postroad.backends.sqs.queues import SQSQueues
from postroad.backends.sqs.received import ReceivedMessage, parse_received
from postroad.core.errors import ConfigError
from postroad.core.log import log
from postroad.core.text import summarise
from postroad.ports.broker import ConsumerSpec
from postroad.runtime.loops import spawn

_MAX_LONG_POLL = 20
_MAX_CONCURRENT_RECEIVES = 10
_BUFFER_TIMEOUT = 1.0
"""How long the messages from a long poll wait to be fetched before they are given back."""
_LONG_POLL_VISIBILITY = 3, 10
"""The bounds of a long poll's visibility timeout, in seconds.

It is short because SQS can answer a long poll after its process has ended.
"""


class SQSPoller:
    """Makes short polls on demand while a queue has messages, and one long poll once it is empty.

    A long poll runs in the background. It buffers what it receives, and calls `wake`. Messages
    that the worker does not fetch from the buffer in time are passed to `give_back`.
    """

    def __init__(
        self,
        queues: SQSQueues,
        name: str,
        source: ConsumerSpec,
        visibility: int,
        wake: Callable[[], None],
        give_back: Callable[[list[ReceivedMessage]], Awaitable[None]],
    ) -> None:
        self._queues = queues
        self._name = name
        self._queue = source.spec.name
        self._visibility = visibility
        self._wake = wake
        self._give_back = give_back
        # A FIFO batch can contain several messages of one key. If the first failed, the others
        # would have to go back, and their extra receive would look like a crash.
        self._batch_size = 1 if layout.is_fifo(name) else MAX_BATCH_ENTRIES
        # A long poll must end before a lease does. Otherwise the poll of a frozen worker would
        # receive that worker's own messages when their leases expire.
        self._wait = min(max(math.floor(source.lease * 2 / 3), 1), _MAX_LONG_POLL)
        self._concurrency = 1
        """How many short polls to make at once. It is zero while the queue seems empty."""
        self._buffer: list[ReceivedMessage] = []
        self._buffer_is_done = asyncio.Event()
        """Set when the worker has emptied the buffer, or will fetch no more from it."""
        self._error: Exception | None = None
        self._is_stopped = False
        self.long_poll: asyncio.Task[None] | None = None
        self._long_poll_ended_at = math.inf
        self.buffer_tasks: set[asyncio.Task[None]] = set()
        """Each runs until the messages of one long poll have been fetched or given back."""

    async def fetch(self, limit: int) -> list[ReceivedMessage]:
        """Return what is available now. If nothing is, `wake` is called when there may be more."""
        if error := self._error:
            self._error, self._concurrency = None, 1
            raise error
        if self._buffer:
            messages, self._buffer = self._buffer[:limit], self._buffer[limit:]
            if not self._buffer:
                self._buffer_is_done.set()
            return messages
        if self.long_poll or self._is_stopped:
            return []
        if time.monotonic() - self._long_poll_ended_at > _BUFFER_TIMEOUT:
            # Nothing has watched the queue for a while, so it may no longer be empty.
            self._concurrency, self._long_poll_ended_at = max(self._concurrency, 1), math.inf
        messages = await self._short_poll(limit) if self._concurrency else []
        if not messages:
            poll = self._long_poll(min(limit, self._batch_size))
            self.long_poll = spawn(f"Polling {self._name}", poll)
        return messages

    @property
    def has_more(self) -> bool:
        """Whether the last poll was full, so that the next fetch is likely to find messages."""
        return bool(self._buffer or self._concurrency) and not (self.long_poll or self._is_stopped)

    def stop(self) -> None:
        self._is_stopped = True
        self._buffer_is_done.set()

    async def _short_poll(self, limit: int) -> list[ReceivedMessage]:
        starts = range(0, limit, self._batch_size)[: self._concurrency]
        sizes = [min(self._batch_size, limit - start) for start in starts]
        visible_at = time.monotonic() + self._visibility
        results = await asyncio.gather(
            *(self._queues.receive(self._name, n, visibility=self._visibility) for n in sizes),
            return_exceptions=True,
        )
        messages = [message for batch in results if isinstance(batch, list) for message in batch]
        for result in results:
            if isinstance(result, BaseException) and not messages:
                raise result
        all_full = len(messages) == sum(sizes)
        self._concurrency = min(2 * len(sizes), _MAX_CONCURRENT_RECEIVES) if all_full else 0
        return self._parse(messages, visible_at, is_estimate=False)

    async def _long_poll(self, limit: int) -> None:
        shortest, longest = _LONG_POLL_VISIBILITY
        visibility = min(max(self._visibility, shortest), longest)
        ends_by = time.monotonic() + self._wait
        try:
            messages = await self._queues.receive(
                self._name, limit, visibility=visibility, wait=self._wait
            )
            self._concurrency = int(len(messages) == limit)
            # If this process was suspended, the response may have arrived long before now.
            received_by = min(time.monotonic(), ends_by)
            self._buffer = self._parse(messages, received_by + visibility - 1, is_estimate=True)
        except Exception as error:
            self._error = error
        self.long_poll, self._long_poll_ended_at = None, time.monotonic()
        if self._buffer:
            self._buffer_is_done.clear()
            task = spawn(f"Giving messages back to {self._name}", self._give_back_unfetched())
            self.buffer_tasks.add(task)
            task.add_done_callback(self.buffer_tasks.discard)
        self._wake()

    async def _give_back_unfetched(self) -> None:
        timeout = 0 if self._is_stopped else _BUFFER_TIMEOUT
        with suppress(TimeoutError):
            await asyncio.wait_for(self._buffer_is_done.wait(), timeout)
        unfetched, self._buffer = self._buffer, []
        try:
            await self._give_back(unfetched)
        except Exception as error:
            log.warning("Could not give messages back to %s: %s", self._queue, summarise(error))

    def _parse(
        self, messages: list[AWSDict], visible_at: float, *, is_estimate: bool
    ) -> list[ReceivedMessage]:
        parsed, is_retry = [], not layout.is_main(self._name)
        for message in messages:
            try:
                parsed.append(
                    parse_received(message, self._queue, is_retry, visible_at, is_estimate)
                )
            except ConfigError as error:
                log.error("A message stays in %s for another worker: %s", self._queue, error)
        return parsed
