"""A librdkafka client on a thread of its own, since its calls block."""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

from confluent_kafka import KafkaError, KafkaException

from postroad.backends.kafka.failures import explain
from postroad.backends.kafka.settings import Config, Settings
from postroad.core.errors import ConfigError, PostroadError, Unavailable

C = TypeVar("C")
T = TypeVar("T")


class Client(Generic[C]):
    """Created at its first call. Only its thread refers to it, so a fork never destroys it."""

    def __init__(
        self,
        settings: Settings,
        kind: Callable[[Config], C],
        config: Config,
        dispose: Callable[[C], object],
    ) -> None:
        self._settings = settings
        self._create: Callable[[], C] = lambda: kind(config | {"error_cb": self._note})
        self._dispose = dispose
        self._calls: SimpleQueue[tuple[Callable[[C], Any], Future[Any]] | None] = SimpleQueue()
        self._thread: threading.Thread | None = None
        self._gone: Future[None] = Future()
        self._gone.set_running_or_notify_cancel()
        self._closed = False
        self._trouble: tuple[float, KafkaError] | None = None
        self.is_broken = False
        """After a fatal error, from which only a new client recovers."""

    async def call(self, work: Callable[[C], T], subject: str = "") -> T:
        if self._closed:
            raise Unavailable(f"The connection to {self._settings.url} was closed.")
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name="postroad-kafka", daemon=True)
            self._thread.start()
        result: Future[T] = Future()
        self._calls.put((work, result))
        try:
            # Longer than any call's own timeout, which gives the better error.
            async with asyncio.timeout(self._settings.patience + 1):
                return await asyncio.wrap_future(result)
        except TimeoutError:
            raise self.silence() from None
        except KafkaException as failure:
            raise self.explain(failure.args[0], subject) from None

    def explain(self, error: KafkaError, subject: str = "") -> PostroadError:
        """A call that fails on a wrong password only times out. The cause comes separately."""
        explained = explain(self._settings, error, subject)
        return (isinstance(explained, Unavailable) and self._cause()) or explained

    def silence(self) -> PostroadError:
        url, patience = self._settings.url, self._settings.patience
        return self._cause() or Unavailable(f"{url} did not answer within {patience:g} s.")

    def close(self) -> None:
        """After the calls under way, and without waiting for them."""
        if not self._closed:
            self._closed = True
            self._calls.put(None)

    async def closed(self) -> None:
        if self._thread is not None:
            await asyncio.wrap_future(self._gone)

    def _cause(self) -> PostroadError | None:
        if self._trouble and time.monotonic() - self._trouble[0] < self._settings.patience:
            return explain(self._settings, self._trouble[1])
        return None

    def _note(self, error: KafkaError) -> None:
        self.is_broken |= error.fatal()
        if error.code() != KafkaError._ALL_BROKERS_DOWN and not isinstance(
            self._cause(), ConfigError
        ):
            self._trouble = time.monotonic(), error

    def _serve(self) -> None:
        client = None
        while (call := self._calls.get()) is not None:
            work, result = call
            if result.set_running_or_notify_cancel():
                try:
                    client = self._create() if client is None else client
                    result.set_result(work(client))
                except Exception as error:
                    result.set_exception(error)
        if client is not None:
            with suppress(KafkaException):
                self._dispose(client)
        self._gone.set_result(None)
