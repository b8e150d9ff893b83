"""Sending a message. `Producer.send` shows every step of its way to the broker, in order."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from typing import Any

from postroad.client import records
from postroad.client.batch import add_to_open_batch
from postroad.client.blobs import OFFLOAD_OVER
from postroad.client.connections import Connections
from postroad.client.depth_limit import DepthLimit
from postroad.client.receipt import Receipt, Source, link
from postroad.client.records import RecordStore
from postroad.client.results.store import Change
from postroad.client.results.tracker import ResultTracker
from postroad.client.schedules import SavedSchedule, schedule_store
from postroad.client.send_buffer import SendBuffer
from postroad.client.transaction import Origin, open_transaction
from postroad.core.debounce import IN_TRANSACTION
from postroad.core.envelope import Envelope, Outgoing, new_id
from postroad.core.errors import ConfigError
from postroad.core.message import chosen_tid, handled_message, running_workflow
from postroad.core.options import Options
from postroad.core.results import transitions
from postroad.core.results.record import Result
from postroad.core.specs import QueueSpec
from postroad.ports.store import SCHEDULED_QUEUES
from postroad.runtime.callers import ASYNC, BLOCKING, Caller, run_sync
from postroad.telemetry import tracing
from postroad.telemetry.history import HistoryRecorder

AmbientTransaction = Callable[[], AbstractContextManager[None] | None]
"""Finds a framework's open transaction, such as Django's `atomic()`, and returns a block that
joins it. It returns None when there is no such transaction."""

_NO_SPAN = nullcontext()


class Producer:
    """Sends the messages of one app in one process."""

    def __init__(
        self,
        app: str,
        connections: Connections,
        timeout: float,
        subscriptions: Callable[[], Sequence[QueueSpec]],
        history: HistoryRecorder | None = None,
        ambient_transaction: AmbientTransaction | None = None,
    ) -> None:
        self.connections = connections
        self.history = history
        self.buffer = SendBuffer(connections.connection, timeout, subscriptions, history)
        self.guard: Callable[[], None] | None = None
        """See `Registry.guard_sends`."""
        self._origin = Origin.of(app, connections.connection.url)
        self._subscriptions = subscriptions
        self._ambient_transaction = ambient_transaction
        self._depth_limits: dict[str, DepthLimit] = {}
        self._scheduled_queues: set[str] = set()

    async def send(
        self,
        caller: Caller,
        message: Outgoing,
        options: Options | None = None,
        source: Source | None = None,
    ) -> Receipt[Any]:
        """Send a message. Given its task's `options`, this also enforces `max_depth`.

        If the message has a record, `source` carries out the methods of its receipt.
        """
        if self.guard:
            self.guard()
        connections, transaction, batch = self.connections, open_transaction.get(), None
        buffer = self.buffer if message.send is None else self.results.buffer
        with tracing.sending(connections.backend, message) if tracing.is_set_up() else _NO_SPAN:
            # A transaction must be able to commit while the broker is down, so it has no limit.
            if options and options.max_depth and transaction is None:
                await self._depth_limit(message, options).reserve(caller)

            if connections.blobs and len(message.envelope.body) > OFFLOAD_OVER:
                await caller.run_blocking(connections.blobs.offload, message)

            if transaction is not None:
                if options and options.debounce is not None:
                    message.envelope.add_headers({IN_TRANSACTION: "1"})
                if send := message.send:
                    announce = send.name, partial(transitions.announce, send)
                    await self.results.change(caller, transaction, announce)
                await transaction.send(
                    caller, connections, self._origin, self._subscriptions(), message
                )
                transaction.add_to_history(self.history, message)
            elif batch := add_to_open_batch(self.buffer, buffer, message):
                if batch.is_backed_up():
                    await batch.catch_up(caller)
            else:
                await buffer.send(caller, message)
        receipt: Receipt[Any] = Receipt(message.envelope.id, message.envelope.tid)
        if source is not None:
            block = transaction or batch
            link(receipt, source, block.is_open if block else None)
        return receipt

    def send_sync(
        self, message: Outgoing, options: Options | None = None, source: Source | None = None
    ) -> Receipt[Any]:
        """`send` for blocking code. It joins the framework's open transaction, if there is one."""
        if self._ambient_transaction and (ambient := self._find_ambient(BLOCKING)):
            with ambient:
                return run_sync(self.send(BLOCKING, message, options, source))
        return run_sync(self.send(BLOCKING, message, options, source))

    async def send_steps(self, messages: Sequence[Outgoing]) -> None:
        """On the I/O thread: send a workflow's steps, whose records are stored already."""
        for message in messages:
            if self.connections.blobs and len(message.envelope.body) > OFFLOAD_OVER:
                await ASYNC.run_blocking(self.connections.blobs.offload, message)
        await self.buffer.send_all(messages)

    @cached_property
    def results(self) -> ResultTracker:
        return ResultTracker(self.connections, self.buffer)

    async def change_record(self, caller: Caller, change: Change) -> Result | None:
        """Change a message's record. Like a send, this joins the caller's transaction."""
        with self._find_ambient(caller) or nullcontext():
            return await self.results.change(caller, open_transaction.get(), change)

    @cached_property
    def schedules(self) -> RecordStore[SavedSchedule]:
        return schedule_store(self.connections.require_store("task.schedule()").records)

    async def change_schedule(
        self, caller: Caller, queue: str, change: records.Change[SavedSchedule]
    ) -> None:
        """Save or delete a schedule. Like a send, this joins the caller's transaction."""
        if self.guard:
            self.guard()
        with self._find_ambient(caller) or nullcontext():
            if transaction := open_transaction.get():
                write = partial(transaction.write_records, caller, self.connections)
                await self.schedules.update_in_transaction(change, write)
                return
        # The mark lets `postroad schedules` find the queue before any worker has declared it.
        if queue not in self._scheduled_queues:
            store = self.connections.require_store("task.schedule()")
            await caller.on_io_thread(store.mark(SCHEDULED_QUEUES, queue, ""))
            self._scheduled_queues.add(queue)
        await caller.on_io_thread(self.schedules.update([change]))

    def is_in_transaction(self, caller: Caller) -> bool:
        return bool(open_transaction.get() or self._find_ambient(caller))

    def _find_ambient(self, caller: Caller) -> AbstractContextManager[None] | None:
        find = self._ambient_transaction
        return find() if find and not caller.is_async and not open_transaction.get() else None

    def _depth_limit(self, message: Outgoing, options: Options) -> DepthLimit:
        queue = message.destination
        assert isinstance(queue, QueueSpec)
        known = self._depth_limits.get(queue.name)
        return known or self._depth_limits.setdefault(
            queue.name, DepthLimit(self.buffer, queue, options)
        )


def new_envelope(name: str, body: bytes, key: str | None, message_id: str | None) -> Envelope:
    """Wrap a body. Inside a handler, the new message continues the handled message's flow."""
    fresh_id = new_id()
    envelope = Envelope(message_id or fresh_id, name, key, "", None, time.time(), body)
    message = handled_message.get()
    if message is None:
        envelope.tid = chosen_tid.get() or fresh_id  # A new flow is named after its first message.
        return envelope
    if message_id is not None and running_workflow.get():
        raise ConfigError(
            f"{name} is a step of {message.queue}, which gives each step its id. Remove"
            f" id={message_id!r}."
        )
    parent = message._delivery.envelope
    envelope.tid = chosen_tid.get() or parent.tid
    envelope.parent_id = parent.id
    if parent.headers and "traceparent" in parent.headers:
        envelope.headers = {"traceparent": parent.headers["traceparent"]}
    return envelope
