"""The test kit's public classes, `Kit` and `DeadLetter`."""

import asyncio
import math
import sys
from contextlib import ExitStack
from contextvars import copy_context
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self, TypeVar, overload

import msgspec

from postroad.app import App
from postroad.backends.sub_queues.layout import queue_of
from postroad.client.registry import Registry
from postroad.core.durations import Duration, to_seconds
from postroad.core.errors import ConfigError, InvalidMessage
from postroad.core.events import event_type_of
from postroad.core.outcomes import Dead
from postroad.core.specs import QueueSpec
from postroad.core.text import brief
from postroad.core.urls import BrokerURL
from postroad.runtime import io_thread
from postroad.task import Task
from postroad.testing._drain import drain
from postroad.testing._environment import KitEnvironment
from postroad.testing._freezegun import consistent_clocks
from postroad.testing._inline import OwnThread

E = TypeVar("E")


@dataclass(frozen=True, kw_only=True)
class DeadLetter:
    """A message that was given up during a drain.

    Attributes:
        queue: The name of its queue.
        payload: The event, or the task's arguments by name. None if the body was invalid.
        error: The class and text of the last exception.
        attempts: How many attempts were made.
        traceback: The traceback of the last exception.
    """

    queue: str
    payload: Any
    error: str
    attempts: int
    traceback: str = field(repr=False)


class Kit:
    """Inside `with Kit() as kit:`, every app of this process sends to a temporary broker.

    `drain` runs the handlers. `sent` and `dead` show what happened.

    Args:
        store: The URL of the test's own database, if the code uses `app.transaction(db)`.
    """

    def __init__(self, *, store: str | None = None) -> None:
        self._store = None if store is None else BrokerURL(store, "store")
        self._open: KitEnvironment | None = None

    def __enter__(self) -> Self:
        if self._open is not None:
            raise ConfigError("This Kit is open already. Make a new one for another block.")
        with ExitStack() as stack:
            stack.enter_context(consistent_clocks())
            folder = TemporaryDirectory(prefix="postroad-kit-", ignore_cleanup_errors=True)
            environment = KitEnvironment(Path(stack.enter_context(folder)), self._store)
            stack.callback(lambda: io_thread.run(environment.close()))
            io_thread.run(environment.open())
            stack.callback(setattr, Registry, "producer_override", Registry.producer_override)
            Registry.producer_override = environment.producer_of
            # All drains share one loop, because what handlers keep between them may be bound to it.
            self._runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
            stack.callback(self._runner.close)
            self._thread = _own_thread(self._runner, stack)
            environment.hooks_of_ended_blocks = self._thread.hooks_of_ended_blocks
            self._open, self._closing = environment, stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._open = None
        self._closing.close()

    def drain(
        self,
        *apps: App,
        twice: bool = False,
        skip: Duration | None = None,
        timeout: Duration = 30,
        inline: bool = False,
    ) -> None:
        """Run the apps' handlers until nothing is left, skipping delays, backoffs and timers.

        Args:
            *apps: The apps whose handlers run. Defaults to all that were used in the block.
            twice: Deliver each handled message a second time, to test that repeats are harmless.
            skip: How much simulated time may pass. Messages due after that stay queued.
            timeout: How much real time the drain may take before it raises `TimeoutError`.
            inline: Call handlers on the test's own thread, one at a time, so that they see its open
                transaction. What was sent in that transaction counts as committed.
        """
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            pass
        else:
            raise ConfigError("drain() would block this event loop. Use `await kit.adrain()`.")
        environment, work = self._environment, partial(self._drain, apps, twice, skip, timeout)
        if inline:
            self._thread.run(partial(work, self._thread))
        else:
            with self._thread.watch_plain_drain(environment):
                self._runner.run(work(None), context=copy_context())

    async def adrain(
        self,
        *apps: App,
        twice: bool = False,
        skip: Duration | None = None,
        timeout: Duration = 30,
        inline: bool = False,
    ) -> None:
        """Like `drain`, with the same arguments. Async handlers run on the test's event loop."""
        environment, work = self._environment, partial(self._drain, apps, twice, skip, timeout)
        if inline:
            await work(self._thread)
        else:
            with await self._thread.call(partial(self._thread.watch_plain_drain, environment)):
                await work(None)

    async def _drain(
        self,
        apps: tuple[App, ...],
        twice: bool,
        skip: Duration | None,
        timeout: Duration,
        inline_on: OwnThread | None,
    ) -> None:
        environment = self._environment
        may_skip = math.inf if skip is None else to_seconds("skip", skip)
        time_limit = to_seconds("timeout", timeout, least=0.001)
        if inline_on is not None:  # The first send of an app may be waiting in one of these.
            await inline_on.call(inline_on.run_commit_hooks)
        named = dict.fromkeys(map(_registry_of, apps)) or list(environment.producers)
        registries = [registry for registry in named if registry.handlers]
        if named and not registries:
            raise ConfigError(
                f"{' and '.join(registry.name for registry in named)} has no handlers to drain."
                " Import the modules that declare them, or name the apps that do: kit.drain(app)."
            )
        environment.broker.twice = twice
        environment.drains += 1
        try:
            if registries:
                await drain(environment, registries, may_skip, time_limit, inline_on)
        finally:
            environment.drains -= 1
            environment.broker.twice = False

    @overload
    def sent(self, what: type[E], /) -> list[E]: ...

    @overload
    def sent(self, what: Task[..., Any] | str, /) -> list[dict[str, Any]]: ...

    def sent(self, what: Any, /) -> list[Any]:
        """The payloads that have been sent so far, in order.

        Args:
            what: An event class gives its events. A task gives its arguments by name. The name of
                an event or of a task's queue gives plain JSON values.
        """
        environment = self._environment
        io_thread.run(environment.relay())
        messages = list(environment.broker.sent)
        if isinstance(what, str):
            named = [m for m in messages if queue_of(m.destination.name) == what]
            return [msgspec.json.decode(m.envelope.body) for m in named]
        if isinstance(what, Task):
            queue = what._handler.spec.name
            sends = [m for m in messages if isinstance(m.destination, QueueSpec)]
            envelopes = [m.envelope for m in sends if queue_of(m.destination.name) == queue]
            return [what._handler.decode(envelope, envelope.body) for envelope in envelopes]
        if not isinstance(what, type):
            raise ConfigError(
                f"sent() cannot look for {brief(what)}. Give a task, an event class, or the name of"
                " a queue or an event."
            )
        event_type = event_type_of(what)
        envelopes = [m.envelope for m in messages if m.destination.name == event_type.spec.name]
        return [event_type.codec.decode(envelope.body, envelope.headers) for envelope in envelopes]

    def dead(self) -> list[DeadLetter]:
        """The messages that have been given up so far, in order."""
        return [
            DeadLetter(
                queue=dead.delivery.queue,
                payload=self._payload_of(dead),
                error=dead.error,
                attempts=dead.attempts,
                traceback=dead.traceback,
            )
            for dead in list(self._environment.broker.dead)
        ]

    @property
    def _environment(self) -> KitEnvironment:
        if self._open is None:
            raise ConfigError("This Kit is not open. Use it inside `with Kit() as kit:`.")
        return self._open

    def _payload_of(self, dead: Dead) -> Any:
        queue, envelope = dead.delivery.queue, dead.delivery.envelope
        handler = next(
            registry.handlers[queue]
            for registry in list(self._environment.producers)
            if queue in registry.handlers
        )
        try:
            return handler.decode(envelope, envelope.body)
        except InvalidMessage:
            return None


def _own_thread(runner: asyncio.Runner, stack: ExitStack) -> OwnThread:
    if "django.db" not in sys.modules or not sys.modules["django.conf"].settings.configured:
        return OwnThread(runner)
    from postroad.testing._django import DjangoThread

    thread = DjangoThread(runner)
    stack.enter_context(thread.noting_commit_hooks())
    return thread


def _registry_of(app: object) -> Registry:
    if not isinstance(app, App):
        raise ConfigError(f"{brief(app)} is not a Postroad App. Give drain() apps, or nothing.")
    return app._registry
