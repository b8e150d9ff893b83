"""Sending a single message from the caller's own thread, without a trip to the I/O thread."""

import asyncio
import select

from postroad.backends.sub_queues.layout import route
from postroad.core.envelope import Outgoing
from postroad.core.errors import PostroadError, Unavailable
from postroad.core.log import log
from postroad.core.urls import BrokerURL
from postroad.ports.broker import DirectSender, Features
from postroad.runtime import io_thread, native
from postroad.runtime.callers import Caller
from postroad.runtime.loops import SupervisedLoop

_MIN_SENDS = 10
"""The connection opens after this many sends that could have been direct. It closes after a
`_CHECK_INTERVAL` with fewer."""
_CHECK_INTERVAL = 60.0
_REOPEN_DELAY = 5.0
_MAX_BODY_BYTES = 16 * 2**10
"""A request of this size fits into a socket's buffer, so writing it never has to wait."""


class DirectSends:
    """Lets one caller at a time use a backend's `DirectSender`, and opens and closes it.

    This is only a shortcut. A message that is not confirmed here goes to the `SendBuffer`, which
    does all the retrying. A caller that finds the sender in use goes there too. Waiting could
    deadlock, for example in a signal handler that has interrupted a direct send.
    """

    def __init__(self, sender: DirectSender, features: Features, url: BrokerURL) -> None:
        self._sender = sender
        self._features = features
        self._url = url
        self._in_use = native.Lock()
        self._is_open = False
        self._sends_since_check = 0
        self._opener = SupervisedLoop(f"Connecting to {url} for direct sends", self._open_or_close)

    async def try_send(self, caller: Caller, message: Outgoing, deadline: float) -> bool:
        """Return whether the broker has confirmed the message. If not, the buffer must send it."""
        if not _may_send_directly(caller, message) or not self._in_use.acquire(blocking=False):
            return False
        try:
            self._sends_since_check += 1
            if self._is_open:
                return await self._sender.send(caller, route(message, self._features), deadline)
            if self._sends_since_check >= _MIN_SENDS:
                self._opener.wake_threadsafe()
        except BaseException as error:
            # After any error, the sender must be opened again before its next send.
            self._is_open, self._sends_since_check = False, 0
            if not isinstance(error, Unavailable):
                raise
        finally:
            self._in_use.release()
        return False

    async def stop(self) -> None:
        await self._opener.stop()
        await self._sender.close()

    async def _open_or_close(self) -> float | None:
        """Keep the connection open only while it is used enough. Return when to check again."""
        if not self._in_use.acquire(blocking=False):
            return _CHECK_INTERVAL
        try:
            is_used_enough = self._sends_since_check >= _MIN_SENDS
            self._is_open, self._sends_since_check = False, 0
            await (self._sender.open() if is_used_enough else self._sender.close())
            self._is_open = is_used_enough
        except PostroadError as error:  # If sends fail too, the send buffer reports that.
            log.debug("Sends to %s go through the I/O thread for now: %s", self._url, error)
            await asyncio.sleep(_REOPEN_DELAY)
        finally:
            self._in_use.release()
        return _CHECK_INTERVAL if self._is_open else None


def _may_send_directly(caller: Caller, message: Outgoing) -> bool:
    # Sends under `asyncio.gather` start in order, but none waits for the one before it. Only the
    # send buffer keeps such messages in order.
    needs_order = caller.is_async and message.envelope.key is not None
    return (
        not needs_order
        and len(message.envelope.body) <= _MAX_BODY_BYTES
        and hasattr(select, "poll")  # A blocking caller waits with it, and Windows has none.
        and not native.is_patched()
        and not io_thread.is_current()
    )
