"""The way of one app's messages: to a blob if large, then a transaction, a batch or the broker."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from postroad.client.batch import add_to_batch
from postroad.client.blobs import OFFLOAD_OVER
from postroad.client.connections import Connections
from postroad.client.depth_limit import DepthLimit
from postroad.client.send_buffer import SendBuffer
from postroad.client.transaction import open_transaction
from postroad.core.codec import to_json_value
from postroad.core.envelope import Envelope, Outgoing, new_id, to_key
from postroad.core.message import chosen_tid, handled_message
from postroad.core.options import Options
from postroad.core.specs import QueueSpec
from postroad.runtime import io_thread
from postroad.telemetry import tracing
from postroad.telemetry.history import HistoryRecorder

Surrounding = Callable[[], AbstractContextManager[None] | None]
"""Finds a framework's transaction around a blocking send, for that send to join."""


class Producer:
    def __init__(
        self,
        connections: Connections,
        timeout: float,
        subscriptions: Callable[[], Sequence[QueueSpec]],
        history: HistoryRecorder | None = None,
        surrounding: Surrounding | None = None,
    ) -> None:
        self.connections = connections
        self.history = history
        self.sender = SendBuffer(connections.connection, timeout, subscriptions, history)
        self._subscriptions = subscriptions
        self._surrounding = surrounding
        self._gauges: dict[str, DepthLimit] = {}

    def gauge(self, queue: QueueSpec, options: Options) -> DepthLimit | None:
        # A transaction must be able to commit without the broker, so it is not held to the bound.
        if options.max_depth is None or open_transaction.get():
            return None
        known = self._gauges.get(queue.name)
        return known or self._gauges.setdefault(queue.name, DepthLimit(self.sender, queue, options))

    def send(self, message: Outgoing, gauge: DepthLimit | None = None) -> None:
        if self._surrounding and not open_transaction.get() and (joined := self._surrounding()):
            with joined:
                return self.send(message)
        if tracing.is_set_up():
            with tracing.sending(self.connections.backend, message):
                return self._send(message, gauge)
        return self._send(message, gauge)

    async def asend(self, message: Outgoing, gauge: DepthLimit | None = None) -> None:
        if tracing.is_set_up():
            with tracing.sending(self.connections.backend, message):
                return await self._asend(message, gauge)
        return await self._asend(message, gauge)

    def _send(self, message: Outgoing, gauge: DepthLimit | None) -> None:
        if gauge and not gauge.take_place():
            io_thread.run(gauge.wait_for_place())
        if self.connections.blobs and len(message.envelope.body) > OFFLOAD_OVER:
            self.connections.blobs.offload(message)
        if transaction := open_transaction.get():
            transaction.send(self.connections, self._subscriptions(), message)
            transaction.remember(self.history, message)
        elif pipeline := add_to_batch(self.sender, message):
            pipeline.confirm()
        else:
            self.sender.confirm(self.sender.add(message))

    async def _asend(self, message: Outgoing, gauge: DepthLimit | None) -> None:
        if gauge and not gauge.take_place():
            await io_thread.arun(gauge.wait_for_place())
        if self.connections.blobs and len(message.envelope.body) > OFFLOAD_OVER:
            await asyncio.to_thread(self.connections.blobs.offload, message)
        if transaction := open_transaction.get():
            await transaction.asend(self.connections, self._subscriptions(), message)
            transaction.remember(self.history, message)
        elif pipeline := add_to_batch(self.sender, message):
            await pipeline.aconfirm()
        else:
            await self.sender.aconfirm(self.sender.add(message))


def compose(name: str, body: bytes, key: str | None, message_id: str | None) -> Envelope:
    fresh = new_id()
    envelope = Envelope(message_id or fresh, name, key, "", None, time.time(), body)
    message = handled_message.get()
    if message is None:
        envelope.tid = chosen_tid.get() or fresh  # A new flow is named after its first message.
        return envelope
    parent = message._delivery.envelope
    envelope.tid = chosen_tid.get() or parent.tid
    envelope.parent_id = parent.id
    if parent.headers and "traceparent" in parent.headers:
        envelope.headers = {"traceparent": parent.headers["traceparent"]}
    return envelope


def key_from(field: str, value: Any) -> str | None:
    return to_key(field, value if type(value) in (int, str) else to_json_value(value))
