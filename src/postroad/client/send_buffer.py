"""Passing messages from any thread to the broker. Sends that overlap share one round trip."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

from postroad.client.connections import BrokerConnection
from postroad.core.envelope import Outgoing
from postroad.core.errors import PostroadError, QueueFull, SendTimeout, Unavailable
from postroad.core.specs import EventSpec, QueueSpec
from postroad.runtime import io_thread, native
from postroad.runtime.callers import ASYNC, Caller
from postroad.runtime.loops import SupervisedLoop
from postroad.telemetry.history import HistoryRecorder

_E = TypeVar("_E", bound=Exception)

DEFAULT_SEND_TIMEOUT = 30
_MAX_MESSAGES = 1_000
_MAX_BYTES = 4 * 2**20
_YIELD_EVERY = 50
"""A loop of sends releases the GIL after this many messages. Otherwise the I/O thread would wait
5 ms for the GIL at each of its steps, and the broker would sit idle meanwhile."""


class PendingSend:
    """One message, or several of one batch, whose sender waits for a single confirmation."""

    __slots__ = ("buffer", "bytes", "deadline", "is_sealed", "messages", "result")

    def __init__(self, buffer: "SendBuffer", deadline: float | None = None) -> None:
        self.buffer = buffer
        self.messages: list[Outgoing] = []
        self.bytes = 0
        self.is_sealed = False
        """Whether it takes no more messages, because it is full or has left the buffer."""
        self.deadline = deadline or time.monotonic() + buffer.timeout
        self.result: Future[Exception | None] = native.new_future()
        # A running future cannot be cancelled, so one cancelled waiter does not affect the others.
        self.result.set_running_or_notify_cancel()

    def finish(self, error: Exception | None) -> None:
        self.messages = []
        self.result.set_result(error and _from_broker(error))

    def is_confirmed(self) -> bool:
        return self.result.done() and self.result.result() is None


class SendBuffer:
    """Collects messages while a send to the broker is under way, and sends them all in the next."""

    def __init__(
        self,
        connection: BrokerConnection,
        timeout: float,
        subscriptions: Callable[[], Sequence[QueueSpec]],
        history: HistoryRecorder | None,
    ) -> None:
        self.connection = connection
        self.timeout = timeout
        self._subscriptions = subscriptions
        self._history = history
        self._direct = connection.direct
        self._declared: Sequence[QueueSpec] = ()
        self._lock = native.Lock()
        self._waiting: deque[PendingSend] = deque()
        self._last: PendingSend | None = None
        self._is_flushing = False
        self._flusher = SupervisedLoop(f"Sending to {connection.url}", self._flush)

    async def send(self, caller: Caller, message: Outgoing) -> None:
        """Send one message and wait until it is stored. A lone one skips the buffer if it can."""
        deadline = time.monotonic() + self.timeout
        if not await self._send_directly(caller, message, deadline):
            await self.confirm(caller, self.add(message, deadline=deadline))
        elif self._history:
            self._history.add_sent([message])

    def add(
        self, message: Outgoing, pending: PendingSend | None = None, deadline: float | None = None
    ) -> PendingSend:
        """Queue a message. It joins `pending` if that can take it, and else starts a new send."""
        io_thread.loop()  # If the thread cannot be started, fail before anything is queued.
        with self._lock:
            if pending is None or pending.is_sealed:
                pending = self._last = PendingSend(self, deadline)
                self._waiting.append(pending)
            pending.messages.append(message)
            pending.bytes += len(message.envelope.body)
            pending.is_sealed = _is_full(len(pending.messages), pending.bytes)
            was_flushing, self._is_flushing = self._is_flushing, True
        if not was_flushing:
            self._flusher.wake_threadsafe()
        elif len(pending.messages) % _YIELD_EVERY == 0:
            time.sleep(0)
        return pending

    async def confirm(self, caller: Caller, pending: PendingSend) -> None:
        """Wait until the broker has stored the messages, and raise if it has not in time."""
        if not caller.is_async and _is_task_of_io_thread():
            # Waiting here would stop the very thread that sends, and every lease renewal with it.
            raise SendTimeout(
                "The message is queued, but its confirmation cannot be awaited on Postroad's own"
                " thread. Put a log handler that sends messages behind a logging QueueHandler."
            )
        await caller.wait(pending.result, pending.deadline)
        error = pending.result.result() if pending.result.done() else self.timeout_error()
        if error is not None:
            raise error

    async def send_all(self, messages: Sequence[Outgoing]) -> None:
        """On the I/O thread: send messages in order, and wait until all are stored."""
        pending = None
        for message in messages:
            if pending is not None and pending.is_sealed:
                await self.confirm(ASYNC, pending)
            pending = self.add(message, pending)
        if pending is not None:
            await self.confirm(ASYNC, pending)

    async def flushed(self) -> None:
        """On the I/O thread: wait until all that was added so far has succeeded or failed."""
        if self._last is not None:
            await asyncio.wrap_future(self._last.result)

    def timeout_error(self) -> PostroadError:
        summary = (
            f"{self.connection.url} did not confirm the send within {self.timeout:g} s;"
            " it may still have been stored."
        )
        if backpressure := self.connection.broker.backpressure:
            return _from_broker(QueueFull(f"{summary} {backpressure}"))
        cause = self._flusher.backoff.error or (
            "Check that the broker is up. If you have a transaction open on its database, send"
            " inside app.transaction(db)."
        )
        return SendTimeout(f"{summary} {cause}")

    async def _send_directly(self, caller: Caller, message: Outgoing, deadline: float) -> bool:
        if self._direct is None or self._is_flushing or self._must_subscribe([message]):
            return False
        try:
            return await self._direct.try_send(caller, message, deadline)
        except QueueFull as error:
            raise _from_broker(error) from None

    async def _flush(self) -> None:
        while sends := self._take():
            try:
                refused = await self._send([m for pending in sends for m in pending.messages])
            except BaseException as error:
                if isinstance(error, Unavailable) or not isinstance(error, Exception):
                    with self._lock:
                        self._waiting.extendleft(reversed(sends))
                    raise
                for pending in sends:
                    pending.finish(error)
            else:
                self._flusher.backoff.reset()
                if self._waiting and self._waiting[0].is_sealed:
                    # A bulk sender is waiting. Once woken it takes the GIL, which would delay
                    # our next request, so it is woken after that request has gone out.
                    io_thread.after_next_request(_finish_all, sends, refused)
                else:
                    _finish_all(sends, refused)

    def _take(self) -> list[PendingSend]:
        """What has collected since the last round trip began, up to the size of one request."""
        sends: list[PendingSend] = []
        count = size = 0
        now = time.monotonic()
        with self._lock:
            while self._waiting and not _is_full(count, size):
                pending = self._waiting.popleft()
                pending.is_sealed = True
                if now > pending.deadline:
                    pending.finish(self.timeout_error())
                else:
                    sends.append(pending)
                    count += len(pending.messages)
                    size += pending.bytes
            self._is_flushing = bool(sends)
        return sends

    async def _send(self, messages: list[Outgoing]) -> dict[int, Exception]:
        broker = self.connection.broker
        if self._must_subscribe(messages):
            subscriptions = self._subscriptions()
            await broker.declare(subscriptions, by_sender=True)
            self._declared = subscriptions
            if self._history:
                self._history.add_subscriptions(subscriptions, messages[0].envelope.published_at)
        refused = await broker.send(messages)
        self.connection.start_pruning()
        if history := self._history:
            history.add_sent([m for at, m in enumerate(messages) if at not in refused])
        return refused

    def _must_subscribe(self, messages: Sequence[Outgoing]) -> bool:
        """Whether the app must declare its subscriptions before it sends these messages.

        Otherwise it would miss its own events until its first worker has started.
        """
        has_events = any(isinstance(message.destination, EventSpec) for message in messages)
        return has_events and self._subscriptions() != self._declared


def _is_task_of_io_thread() -> bool:
    return io_thread.is_current() and asyncio.current_task() is not None


def _from_broker(error: _E) -> _E:
    """Mark a `QueueFull` as coming from the broker, so that it costs a handler no attempt."""
    if isinstance(error, QueueFull):
        error._is_from_broker = True
    return error


def _is_full(messages: int, size: int) -> bool:
    return messages >= _MAX_MESSAGES or size >= _MAX_BYTES


def _finish_all(sends: list[PendingSend], refused: dict[int, Exception]) -> None:
    """Give each send the first error among its own messages. `refused` is indexed over them all."""
    end = 0
    for pending in sends:
        start, end = end, end + len(pending.messages)
        pending.finish(next((error for at, error in refused.items() if start <= at < end), None))
