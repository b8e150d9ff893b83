"""`Admin`: what the command line does, from Python."""

import os
import sys
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, ParamSpec, Protocol, TypedDict, TypeVar, Unpack

from postroad.admin import dead_letters, messages, schedules
from postroad.admin.checkup import run_checkup
from postroad.admin.dead_letters import Selection
from postroad.admin.message_details import (
    DeadMessage,
    WaitingMessage,
    describe_dead,
    describe_waiting,
)
from postroad.admin.messages import PEEK_LIMIT, MessageFilter
from postroad.admin.queues import QueueStatus, find_queue, no_progress, purge_queue, set_paused
from postroad.admin.replay import replay_events
from postroad.admin.schedules import ScheduleStatus
from postroad.admin.snapshots import list_queues
from postroad.admin.trace import Flow
from postroad.admin.trace_results import find_traces
from postroad.client.connections import Connections
from postroad.client.registry import Registry
from postroad.core.durations import Moment, to_period
from postroad.core.envelope import StoredLetter, check_label
from postroad.core.errors import ConfigError, did_you_mean
from postroad.core.fields import key_from_value
from postroad.core.message import refuse_in_workflow
from postroad.core.options import to_count
from postroad.core.specs import QueueSpec
from postroad.core.text import counted
from postroad.core.urls import ConnectionURLs
from postroad.ports.broker import Finding, MessageState
from postroad.runtime import io_thread

P = ParamSpec("P")
T = TypeVar("T")


class Selectors(TypedDict, total=False):
    """Which dead letters to take. A letter must meet each selector that is given."""

    ids: Iterable[str]
    """Those with these ids. An empty list selects no letter."""
    error: str
    """Those whose error contains this text, in any case."""
    key: object
    """Those with exactly this key: the field's value, or a tuple for a key of several fields."""
    all: bool
    """True says expressly that all are meant."""


class _App(Protocol):
    """An `App`, which this layer cannot import."""

    _registry: Registry


class Admin:
    """What the command line does, from Python. Every method blocks, and any thread may call it.

    Args:
        app: Use this app's broker, store and blobs, and know its queues before any worker has run.
        broker: Without an app, the broker's URL. The default is `POSTROAD_BROKER`.
        store: Without an app, the store's URL. The default is `POSTROAD_STORE`, then the broker.
    """

    def __init__(
        self, app: _App | None = None, *, broker: str | None = None, store: str | None = None
    ) -> None:
        if app is not None and not hasattr(app, "_registry"):
            raise ConfigError(
                f"Admin takes an App, not a {type(app).__name__}. Give a URL as Admin(broker=...)."
            )
        if app is not None and (broker or store):
            raise ConfigError("An app has its own broker and store. Give the app, or the URLs.")
        self._registries = [] if app is None else [app._registry]
        self._own = Connections(ConnectionURLs(broker, store)) if app is None else None

    def queues(self) -> list[QueueStatus]:
        """How many messages each queue holds, in the order of their names."""
        return _run(list_queues, self._connections(), list(self._declared().values()))

    def peek(
        self, queue: str, *, delayed: bool = False, key: object = None, limit: int = PEEK_LIMIT
    ) -> list[WaitingMessage]:
        """The messages that wait in a queue, without disturbing them. Refused on RabbitMQ and SQS.

        Args:
            queue: The queue's name, such as "billing.card.charge".
            delayed: List those that wait for a delay or a backoff instead.
            key: Only those with this value of the key field, or this tuple of values.
            limit: How many to return at most, 100 by default.
        """
        which, limit = MessageFilter(key=key_from_value(key)), to_count("limit", limit)
        if (spec := self._find(queue)) is None:
            return []
        connection = self._connections().connection
        state: MessageState = "delayed" if delayed else "waiting"
        page = _run(messages.read_page, connection, spec, state, which, limit=limit)
        return [describe_waiting(spec, message) for message in page.messages]

    def dead(self, queue: str, **selectors: Unpack[Selectors]) -> list[DeadMessage]:
        """A queue's dead letters, oldest first within each priority level or group of tenants.

        Args:
            queue: The queue's name.
            **selectors: `ids`, `error` and `key`. Without any, this returns all.
        """
        selection, found = _to_selection(selectors), list[StoredLetter]()
        if (spec := self._find(queue)) is None:
            return []
        _run(dead_letters.visit, self._connections().connection, spec, selection, found.extend)
        return [describe_dead(spec, letter) for letter in found]

    def redrive(self, queue: str, **selectors: Unpack[Selectors]) -> int:
        """Move dead letters to the end of their queue, in their order. Returns how many.

        Args:
            queue: The queue's name.
            **selectors: `ids`, `error` and `key`. Without any, this moves all.

        Raises:
            ValueError: A workflow must not be redriven. The other letters have been moved.
        """
        selection, spec = _to_selection(selectors), self._find(queue)
        if spec is None:
            return 0
        done = _run(dead_letters.redrive, self._connections(), spec, selection, no_progress)
        if done.refusals:
            raise ConfigError(
                f"Redrove {counted(done.moved, 'dead letter')} to {queue}, and refused"
                f" {len(done.refusals):,}. {done.refusals[0]}"
            )
        return done.moved

    def purge_dead(self, queue: str, **selectors: Unpack[Selectors]) -> int:
        """Delete dead letters, without asking. Returns how many.

        Args:
            queue: The queue's name.
            **selectors: `ids`, `error` and `key`. Without any, this deletes all.
        """
        selection, spec = _to_selection(selectors), self._find(queue)
        if spec is None:
            return 0
        return _run(dead_letters.discard, self._connections(), spec, selection, no_progress)

    def purge(self, queue: str) -> int:
        """Delete a queue's waiting and delayed messages, without asking. Returns how many."""
        spec = self._find(queue)
        return _run(purge_queue, self._connections(), spec, no_progress) if spec else 0

    def pause(self, queue: str) -> None:
        """Have every worker stop taking from a queue. Running handlers finish, and sends go on."""
        _run(set_paused, self._connections(), self._find(queue) or self._declared()[queue], True)

    def resume(self, queue: str) -> None:
        """Let workers take from a paused queue again."""
        _run(set_paused, self._connections(), self._find(queue) or self._declared()[queue], False)

    def replay(self, queue: str, *, since: Moment, until: Moment | None = None) -> int:
        """Append logged events to a subscription's queue. Returns how many.

        Args:
            queue: The subscription's queue.
            since: A datetime with a time zone, an age as a timedelta, or text as for `--since`.
            until: The same, for the end of the period, which is not included.
        """
        start, end = to_period(("since", "until"), since, until)
        connections = self._connections()
        spec = _run(find_queue, connections.connection, queue)
        return _run(replay_events, connections, spec, start, end, no_progress)

    def schedules(self) -> list[ScheduleStatus]:
        """Every declared and stored schedule with its next and last ticks, by queue and name."""
        page = _run(schedules.read_page, self._connections(), self._registries, limit=sys.maxsize)
        return page.schedules

    def trace(self, text: str) -> list[Flow]:
        """The flow with this TID or message id, or the latest flows with this key."""
        return [each.flow for each in _run(find_traces, self._connections(), str(text).strip())]

    def doctor(self) -> list[Finding]:
        """Watch the deployment for 5 seconds. Returns what is wrong, the most severe first."""
        refuse_in_workflow("Admin")
        return run_checkup(self._connections(), self._registries).findings

    def _connections(self) -> Connections:
        if self._own is None:
            return self._registries[0].connections()
        if self._own.connection.pid != os.getpid():  # A forked process needs its own.
            self._own = Connections(self._own.urls)
        return self._own

    def _declared(self) -> dict[str, QueueSpec]:
        return {name: h.spec for each in self._registries for name, h in each.handlers.items()}

    def _find(self, queue: str) -> QueueSpec | None:
        """The queue as the broker has it. None if only the app knows it so far."""
        connection = self._connections().connection
        if check_label("a queue's name", queue) in self._declared():
            return _run(connection.broker.inspector.catalog).queues.get(queue)
        return _run(find_queue, connection, queue)


def _run(work: Callable[P, Coroutine[Any, Any, T]], *args: P.args, **kwargs: P.kwargs) -> T:
    refuse_in_workflow("Admin")
    return io_thread.run(work(*args, **kwargs))


def _to_selection(selectors: Selectors) -> Selection:
    """An empty value never widens a selection, because it may decide what is deleted."""
    known = Selectors.__annotations__
    for name, given in selectors.items():
        if name not in known:
            remedy = did_you_mean(name, known) or " Give ids=, error= or key=."
            raise TypeError(f"{name}= does not select dead letters.{remedy}")
        value = key_from_value(given) if name == "key" else given
        if value is None or (name == "error" and not (isinstance(value, str) and value)):
            raise ConfigError(f"{name}={given!r} selects nothing. Give a value, or leave it out.")
    if "all" in selectors and bool(selectors["all"]) == (len(selectors) > 1):
        raise ConfigError("Say which dead letters: give ids=, error= or key=, or else all=True.")
    listed = selectors.get("ids", ())
    ids = [listed] if isinstance(listed, str) else list(map(str, listed))
    if "ids" in selectors and not ids:
        return Selection(where=lambda _: False)
    key = key_from_value(selectors.get("key"))
    return Selection(ids, selectors.get("error"), key=key)
