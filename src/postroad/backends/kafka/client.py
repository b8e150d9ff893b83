"""Calling a librdkafka client from asyncio. Its calls block, so each client has its own thread."""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Generic, TypeVar

from confluent_kafka import KafkaError, KafkaException

from postroad.backends.kafka.errors import explain
from postroad.backends.kafka.settings import Config, KafkaSettings
from postroad.core.errors import ConfigError, PostroadError, Unavailable
from postroad.runtime import native
from postroad.runtime.threads import ThreadPool

C = TypeVar("C")
T = TypeVar("T")

_CLIENT = "postroad_kafka_client"


class KafkaClient(Generic[C]):
    """One librdkafka producer, consumer or admin client, which is created by its first call.

    A forked child must never destroy a client that it inherited, because that would wait for
    librdkafka threads that the child does not have. So the only reference to the client is on its
    thread's `Thread` object, which Python never frees in a child. A `threading.local` would not
    do: Python clears those in the child.
    """

    def __init__(
        self,
        settings: KafkaSettings,
        kind: Callable[[Config], C],
        config: Config,
        dispose: Callable[[C], object],
    ) -> None:
        self._settings = settings
        self._create: Callable[[], C] = lambda: kind(
            config | settings.login_callback() | {"error_cb": self._on_error}
        )
        self._dispose = dispose
        self._thread = ThreadPool("postroad-kafka", max_threads=1)
        self._disposed: Future[None] = Future()
        self._disposed.set_running_or_notify_cancel()  # A waiter that gives up cannot cancel it.
        self._owner: threading.Thread | None = None
        self._is_used = self._is_closed = False
        self._last_error: tuple[float, KafkaError] | None = None
        """When librdkafka last called the error callback, and with which error."""
        self.is_broken = False
        """Whether there was a fatal error, after which only a new client works."""

    async def call(self, work: Callable[[C], T], subject: str = "") -> T:
        """Run `work` on the client's thread. `subject` names the topic or group in errors."""
        if self._is_closed:
            raise Unavailable(f"The connection to {self._settings.url} was closed.")
        self._is_used = True
        try:
            # This outlasts the call's own timeout, because that one gives the better error.
            async with asyncio.timeout(self._settings.timeout + 1):
                return await self._thread.run(self._call_on_thread, work)
        except TimeoutError:
            raise self.timeout_error() from None
        except KafkaException as failure:
            raise self.explain(failure.args[0], subject) from None

    def borrow(self) -> C | None:
        """The client, if it exists, for one call on another thread. Keep no reference to it."""
        return None if self._owner is None else vars(self._owner).get(_CLIENT)

    def explain(self, error: KafkaError, subject: str = "") -> PostroadError:
        """The error to raise for a failed call.

        With a wrong password, for example, the call only times out. The real cause goes to the
        error callback, so a recent error from there is preferred.
        """
        explained = explain(self._settings, error, subject)
        return (isinstance(explained, Unavailable) and self._recent_cause()) or explained

    def timeout_error(self) -> PostroadError:
        """The error to raise when the cluster has not answered in time."""
        url, timeout = self._settings.url, self._settings.timeout
        return self._recent_cause() or Unavailable(f"{url} did not answer within {timeout:g} s.")

    def close(self) -> None:
        """Dispose of the client after the calls that are under way. This does not wait."""
        if self._is_used and not self._is_closed:
            self._thread.submit(self._dispose_on_thread)
            self._thread.close()
        self._is_closed = True

    async def wait_closed(self) -> None:
        if self._is_used:
            await asyncio.wrap_future(self._disposed)

    def _recent_cause(self) -> PostroadError | None:
        if self._last_error and time.monotonic() - self._last_error[0] < self._settings.timeout:
            return explain(self._settings, self._last_error[1])
        return None

    def _on_error(self, error: KafkaError) -> None:
        self.is_broken |= error.fatal()
        # "All brokers are down" names no cause, and a configuration error is the best one to keep.
        is_vague = error.code() == KafkaError._ALL_BROKERS_DOWN
        if not is_vague and not isinstance(self._recent_cause(), ConfigError):
            self._last_error = time.monotonic(), error

    def _call_on_thread(self, work: Callable[[C], T]) -> T:
        self._owner = threading.current_thread()
        attributes = vars(self._owner)
        if _CLIENT not in attributes:
            attributes[_CLIENT] = self._create()
        if native.is_patched("threading"):  # Then this "thread" is a greenlet of the I/O thread.
            from postroad.runtime.green import call_on_real_thread

            return call_on_real_thread(work, attributes[_CLIENT])
        return work(attributes[_CLIENT])

    def _dispose_on_thread(self) -> None:
        if (client := vars(threading.current_thread()).pop(_CLIENT, None)) is not None:
            with suppress(KafkaException):
                self._dispose(client)
            del client  # This destroys the client, before `wait_closed` returns.
        self._disposed.set_result(None)
