"""Sending messages so that a retry after a lost answer does not store them twice."""

import asyncio
import secrets
import time
from collections.abc import Sequence

from msgspec import Raw, json

from postroad.backends.postgres.batch import to_batch
from postroad.backends.postgres.connection import PostgresConnection
from postroad.core.envelope import Outgoing

_RECEIPT_TTL = 300.0

_MessageKey = tuple[str, str, int]


class PostgresSender:
    """Stores a receipt with each send. After a send fails, the next one first checks its receipt.

    A retry need not have the same messages as the send that failed, so what was stored is
    remembered for each message.
    """

    def __init__(self, connection: PostgresConnection) -> None:
        self._connection = connection
        self._lock = asyncio.Lock()
        self._in_doubt: tuple[str, list[_MessageKey]] | None = None
        """The receipt and the messages of a send that may or may not have been stored."""
        self._stored: dict[_MessageKey, float] = {}
        """Messages that were stored although their send failed, and when to forget each."""

    async def send(self, messages: Sequence[Outgoing]) -> list[str]:
        """Store the messages, and return the queues that got any."""
        async with self._lock:
            await self._check_receipt()
            keys = list(map(_key, messages))
            new = [m for m, key in zip(messages, keys, strict=True) if key not in self._stored]
            receipt = f"send:{secrets.token_hex(16)}"
            request = {"receipt": receipt, "keep": _RECEIPT_TTL, "runs": Raw(to_batch(new))}
            self._in_doubt = receipt, keys
            queues = await self._connection.call("send_with_receipt", request)
            self._in_doubt = None
            for key in self._stored.keys() & keys:
                del self._stored[key]
            return json.decode(queues, type=list[str])

    async def _check_receipt(self) -> None:
        now = time.monotonic()
        self._stored = {key: until for key, until in self._stored.items() if until > now}
        if self._in_doubt is not None:
            receipt, keys = self._in_doubt
            request = {"receipt": receipt, "keep": _RECEIPT_TTL}
            if json.decode(await self._connection.call("check_receipt", request)):
                self._stored |= dict.fromkeys(keys, now + _RECEIPT_TTL)
            self._in_doubt = None


def _key(message: Outgoing) -> _MessageKey:
    """The body counts too, because a user may send another payload under the same id."""
    return message.destination.name, message.envelope.id, hash(message.envelope.body)
