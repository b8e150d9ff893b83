"""Sending messages so that a retry after a lost answer does not store them twice."""

import asyncio
import secrets
import time
from collections.abc import Sequence

from msgspec import Raw, json

from postroad.backends.postgres.batch import to_batch
from postroad.backends.postgres.connection import PostgresConnection
from postroad.core.envelope import Outgoing

RECEIPT_TTL = 300.0

_MessageKey = tuple[str, str, int]


class PostgresSender:
    """Stores a receipt with each send. After a send fails, the next one first checks its receipt.

    A retry need not have the same messages as the send that failed, so what was stored is
    remembered for each message.
    """

    def __init__(self, connection: PostgresConnection) -> None:
        self._connection = connection
        self._lock = asyncio.Lock()
        self._in_doubt: dict[str, list[_MessageKey]] = {}
        """The messages of each send that may or may not have been stored, by its receipt."""
        self._stored: dict[_MessageKey, float] = {}
        """Messages that were stored although their send failed, and when to forget each."""

    @property
    def has_doubts(self) -> bool:
        """Whether a message that is sent now may have been stored already."""
        return bool(self._in_doubt or self._stored)

    def add_doubt(self, receipt: str, messages: Sequence[Outgoing]) -> None:
        """From any thread: have the next send check whether these messages were stored."""
        self._in_doubt[receipt] = list(map(_key, messages))

    async def send(self, messages: Sequence[Outgoing]) -> list[str]:
        """Store the messages, and return the queues that got any."""
        async with self._lock:
            await self._check_receipts()
            keys = list(map(_key, messages))
            new = [m for m, key in zip(messages, keys, strict=True) if key not in self._stored]
            receipt = new_receipt()
            self._in_doubt[receipt] = keys
            queues = await self._connection.call("send_with_receipt", to_request(receipt, new))
            del self._in_doubt[receipt]
            for key in self._stored.keys() & keys:
                del self._stored[key]
            return json.decode(queues, type=list[str])

    async def _check_receipts(self) -> None:
        now = time.monotonic()
        self._stored = {key: until for key, until in self._stored.items() if until > now}
        for receipt, keys in self._in_doubt.copy().items():
            request = {"receipt": receipt, "keep": RECEIPT_TTL}
            if json.decode(await self._connection.call("check_receipt", request)):
                self._stored |= dict.fromkeys(keys, now + RECEIPT_TTL)
            del self._in_doubt[receipt]


def new_receipt() -> str:
    return f"send:{secrets.token_hex(16)}"


def to_request(receipt: str, messages: Sequence[Outgoing]) -> dict[str, object]:
    """A send as `postroad.send_with_receipt` reads it."""
    return {"receipt": receipt, "keep": RECEIPT_TTL, "runs": Raw(to_batch(messages))}


def _key(message: Outgoing) -> _MessageKey:
    """The body counts too, because a user may send another payload under the same id."""
    return message.destination.name, message.envelope.id, hash(message.envelope.body)
