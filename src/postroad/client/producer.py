"""Sending a message. `Producer.send` shows every step of its way to the broker, in order."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from postroad.client.batch import add_to_open_batch
from postroad.client.blobs import OFFLOAD_OVER
from postroad.client.connections import Connections
from postroad.client.depth_limit import DepthLimit
from postroad.client.send_buffer import SendBuffer
from postroad.client.transaction import Origin, open_transaction
from postroad.core.codec import to_json_value
from postroad.core.envelope import Envelope, Outgoing, new_id, to_key
from postroad.core.message import Receipt, chosen_tid, handled_message
from postroad.core.options import Options
from postroad.core.specs import QueueSpec
from postroad.runtime.callers import BLOCKING, Caller, run_sync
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
        self._origin = Origin.of(app, connections.connection.url)
        self._subscriptions = subscriptions
        self._ambient_transaction = ambient_transaction
        self._depth_limits: dict[str, DepthLimit] = {}

    async def send(
        self, caller: Caller, message: Outgoing, options: Options | None = None
    ) -> Receipt:
        """Send a message. Given its task's `options`, this also enforces `max_depth`."""
        connections, transaction = self.connections, open_transaction.get()
        with tracing.sending(connections.backend, message) if tracing.is_set_up() else _NO_SPAN:
            # A transaction must be able to commit while the broker is down, so it has no limit.
            if options and options.max_depth and transaction is None:
                await self._depth_limit(message, options).reserve(caller)

            if connections.blobs and len(message.envelope.body) > OFFLOAD_OVER:
                await caller.run_blocking(connections.blobs.offload, message)

            if transaction is not None:
                await transaction.send(
                    caller, connections, self._origin, self._subscriptions(), message
                )
                transaction.add_to_history(self.history, message)
            elif batch := add_to_open_batch(self.buffer, message):
                if batch.is_backed_up():
                    await batch.catch_up(caller)
            else:
                await self.buffer.confirm(caller, self.buffer.add(message))
        return Receipt(message.envelope.id, message.envelope.tid)

    def send_sync(self, message: Outgoing, options: Options | None = None) -> Receipt:
        """`send` for blocking code. It joins the framework's open transaction, if there is one."""
        find = self._ambient_transaction
        if find and not open_transaction.get() and (ambient := find()):
            with ambient:
                return run_sync(self.send(BLOCKING, message, options))
        return run_sync(self.send(BLOCKING, message, options))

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
    parent = message._delivery.envelope
    envelope.tid = chosen_tid.get() or parent.tid
    envelope.parent_id = parent.id
    if parent.headers and "traceparent" in parent.headers:
        envelope.headers = {"traceparent": parent.headers["traceparent"]}
    return envelope


def key_from(field: str, value: Any) -> str | None:
    """The ordering key for the Python value of a key field."""
    return to_key(field, value if type(value) in (int, str) else to_json_value(value))
