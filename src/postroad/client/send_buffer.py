"""Hands messages from any thread or loop to the broker. Concurrent sends share a round trip."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from contextvars import Context

from postroad.client.connections import BrokerConnection
from postroad.core.envelope import Outgoing
from postroad.core.errors import PostroadError, QueueFull, SendTimeout, Unavailable
from postroad.core.specs import EventSpec, QueueSpec
from postroad.runtime import io_thread
from postroad.runtime.backoff import Backoff
from postroad.telemetry.history import HistoryRecorder

DEFAULT_SEND_TIMEOUT = 30
_MOST_MESSAGES = 1_000
_MOST_BYTES = 4 * 2**20
_YIELD_EVERY = 50
"""Messages, after which a loop of sends lets go of the GIL. Or else the broker would sit idle while
the I/O thread waits 5 ms for each of its steps."""


class PendingSend:
    """Messages whose sender waits for them together."""

    __slots__ = ("bytes", "deadline", "messages", "result", "sealed")

    def __init__(self, timeout: float) -> None:
        self.messages: list[Outgoing] = []
        self.bytes = 0
        self.sealed = False
        self.deadline = time.monotonic() + timeout
        self.result: Future[Exception | None] = Future()
        # Running, so that one waiter's cancellation cannot cancel it for a batch's other waiters.
        self.result.set_running_or_notify_cancel()

    def finish(self, error: Exception | None) -> None:
        self.messages = []
        self.result.set_result(error)

    def is_confirmed(self) -> bool:
        return self.result.done() and self.result.result() is None


class SendBuffer:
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
        self._declared: Sequence[QueueSpec] = ()
        self._lock = threading.Lock()
        self._waiting: deque[PendingSend] = deque()
        self._last: PendingSend | None = None
        self._busy = False
        self._flushing: asyncio.Task[None] | None = None
        self._backoff = Backoff(f"Sending to {connection.url}")

    def add(self, message: Outgoing, parcel: PendingSend | None = None) -> PendingSend:
        """Queue a message: in `parcel` if that is still here and has room, else in a new one."""
        loop = io_thread.loop()
        with self._lock:
            if parcel is None or parcel.sealed:
                parcel = self._last = PendingSend(self.timeout)
                self._waiting.append(parcel)
            parcel.messages.append(message)
            parcel.bytes += len(message.envelope.body)
            parcel.sealed = len(parcel.messages) >= _MOST_MESSAGES or parcel.bytes >= _MOST_BYTES
            was_busy, self._busy = self._busy, True
        if not was_busy:
            loop.call_soon_threadsafe(self._start_flushing, context=Context())
        elif len(parcel.messages) % _YIELD_EVERY == 0:
            time.sleep(0)
        return parcel

    def confirm(self, parcel: PendingSend) -> None:
        try:
            error = parcel.result.result(parcel.deadline - time.monotonic())
        except TimeoutError:
            error = self.late()
        if error is not None:
            raise error

    async def aconfirm(self, parcel: PendingSend) -> None:
        while not parcel.result.done() and (left := parcel.deadline - time.monotonic()) > 0:
            with suppress(TimeoutError):
                async with asyncio.timeout(left):
                    await asyncio.wrap_future(parcel.result)
        self.confirm(parcel)

    async def flushed(self) -> None:
        """Call on the I/O thread: wait for what has been added so far, however it ends."""
        if self._last is not None:
            await asyncio.wrap_future(self._last.result)

    def late(self) -> PostroadError:
        summary = (
            f"{self.connection.url} did not confirm the send within {self.timeout:g} s;"
            " it may still have been stored."
        )
        if backpressure := self.connection.broker.backpressure:
            return QueueFull(f"{summary} {backpressure}")
        cause = self._backoff.error or (
            "Check that the broker is up. If you have a transaction open on its database, send"
            " inside app.transaction(db)."
        )
        return SendTimeout(f"{summary} {cause}")

    def _start_flushing(self) -> None:
        self._flushing = asyncio.create_task(self._flush())

    async def _flush(self) -> None:
        while parcels := self._take():
            try:
                refused = await self._send([m for parcel in parcels for m in parcel.messages])
            except Unavailable as error:
                with self._lock:
                    self._waiting.extendleft(reversed(parcels))
                await self._backoff.wait(error)
            except Exception as error:
                for parcel in parcels:
                    parcel.finish(error)
            else:
                self._backoff.reset()
                if self._waiting and self._waiting[0].sealed:  # A bulk sender is waiting to go on.
                    io_thread.after_next_request(_report, parcels, refused)
                else:
                    _report(parcels, refused)

    def _take(self) -> list[PendingSend]:
        """Whatever gathered while the last round trip was under way, up to a limit."""
        parcels: list[PendingSend] = []
        count = size = 0
        now = time.monotonic()
        with self._lock:
            while self._waiting and count < _MOST_MESSAGES and size < _MOST_BYTES:
                parcel = self._waiting.popleft()
                parcel.sealed = True
                if now > parcel.deadline:
                    parcel.finish(self.late())
                else:
                    parcels.append(parcel)
                    count += len(parcel.messages)
                    size += parcel.bytes
            self._busy = bool(parcels)
        return parcels

    async def _send(self, messages: list[Outgoing]) -> dict[int, Exception]:
        broker = self.connection.broker
        subscriptions = self._subscriptions()
        if subscriptions != self._declared and any(
            isinstance(message.destination, EventSpec) for message in messages
        ):
            # Or an app would miss its own events until its first worker has started.
            await broker.declare(subscriptions)
            self._declared = subscriptions
        refused = await broker.send(messages)
        self.connection.start_pruning()
        if history := self._history:
            history.add([history.describe(m) for at, m in enumerate(messages) if at not in refused])
        return refused


def _report(parcels: list[PendingSend], refused: dict[int, Exception]) -> None:
    end = 0
    for parcel in parcels:
        start, end = end, end + len(parcel.messages)
        parcel.finish(next((error for at, error in refused.items() if start <= at < end), None))
