"""Sending one message to PostgreSQL from the caller's own thread."""

import time
from collections.abc import Callable

from msgspec import json

from postroad.backends.postgres.batch import pack
from postroad.backends.postgres.connection import SQL, PostgresConnection
from postroad.backends.postgres.notify import PostgresNotifier
from postroad.backends.postgres.sender import RECEIPT_TTL, PostgresSender, new_receipt, to_request
from postroad.backends.shared.records import to_json
from postroad.backends.shared.turns import tenant_at_send
from postroad.core.envelope import Outgoing
from postroad.core.specs import QueueSpec
from postroad.core.urls import BrokerURL
from postroad.ports.broker import DirectSender
from postroad.runtime.callers import Caller


class PostgresDirectSender(DirectSender):
    """Sends on a connection of its own, with a receipt as `PostgresSender` does.

    A receipt is an id that is stored with the message. If the answer is lost, `PostgresSender`
    looks for the receipt before it retries, so nothing is stored twice.
    """

    def __init__(
        self,
        url: BrokerURL,
        sender: PostgresSender,
        notifier: PostgresNotifier,
        wake_consumers: Callable[[list[str]], None],
    ) -> None:
        self._connection = PostgresConnection(url)
        self._sender = sender
        self._notifier = notifier
        self._wake_consumers = wake_consumers

    async def open(self) -> None:
        await self._connection.open()

    async def send(self, caller: Caller, message: Outgoing, deadline: float) -> bool:
        # The user may be retrying a failed send that was stored after all. Only `PostgresSender`
        # checks for that.
        if self._sender.has_doubts:
            return False
        receipt, destination = new_receipt(), message.destination
        try:
            if isinstance(destination, QueueSpec):
                return await self._send_task(caller, message, destination, receipt, deadline)
            request = "send_with_receipt", to_json(to_request(receipt, [message]))
            answer, _ = await self._connection.call_directly(caller, SQL["run"], request, deadline)
        except BaseException:
            # The server may still be running an interrupted send, which the next must not overtake.
            self._sender.add_doubt(receipt, [message])
            raise
        queues = json.decode(answer, type=list[str])
        self._wake_consumers(queues)
        self._notifier.notify(queues)
        return True

    async def close(self) -> None:
        await self._connection.close()

    async def _send_task(
        self, caller: Caller, message: Outgoing, queue: QueueSpec, receipt: str, deadline: float
    ) -> bool:
        # Notifications are rate-limited. If this send may not notify, the notifier does it later.
        notifies_itself = self._notifier.reserve_notification()
        delay = 0 if message.due is None else max(message.due - time.time(), 0)
        request = {
            "receipt": receipt,
            "keep": RECEIPT_TTL,
            "queue": queue.name,
            "lane": message.envelope.key if queue.ordered else None,
            "tenant": tenant_at_send(message) if queue.tenant else None,
            "message": pack(message.envelope, delay),
            "notifies": notifies_itself,
        }
        (is_stored,) = await self._connection.call_directly(
            caller, SQL["send_task"], [to_json(request)], deadline
        )
        if is_stored:
            self._wake_consumers([queue.name])
            if not notifies_itself:
                self._notifier.notify([queue.name])
        return bool(is_stored)
