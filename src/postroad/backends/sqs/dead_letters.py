"""Reading dead letters.

SQS cannot show a message without receiving it. So a scan receives every letter, keeps them hidden
while it runs, and makes them visible again at the end.
"""

import asyncio
import time
from collections.abc import AsyncGenerator, Sequence
from typing import NamedTuple

from postroad.backends.sqs import codec
from postroad.backends.sqs.aws import MAX_BATCH_ENTRIES, AWSDict
from postroad.backends.sqs.codec import DeadLetterReason
from postroad.backends.sqs.errors import is_bad_receipt
from postroad.backends.sqs.queues import SQSQueues
from postroad.core.envelope import StoredLetter
from postroad.core.errors import Unavailable
from postroad.runtime.loops import SupervisedLoop

_PAGE_SIZE = 1_000
_PAGE_BYTES = 16 * 2**20
_VISIBILITY = 60
_OTHER_READER_TIMEOUT = 90
"""This is long enough for the letters that a killed reader hid to become visible again."""
_POLL_INTERVAL = 0.5
_MAX_NEWER_IN_A_ROW = 100
"""A scan ends after this many letters in a row that arrived since it began."""


class DeadLetterReceipt(NamedTuple):
    """Identifies a dead letter to the scan that holds its receipt handle."""

    scan: "DeadLetterScan"
    message_id: str


class DeadLetterScan:
    """One pass through a dead-letter queue."""

    def __init__(self, queues: SQSQueues, name: str) -> None:
        self._queues = queues
        self._name = name
        self._handles: dict[str, str] = {}
        self._newer_in_a_row = 0
        self._at_end = False

    async def pages(self) -> AsyncGenerator[list[StoredLetter], None]:
        if not await self._queues.exists(self._name):
            return
        await self._wait_for_other_readers()
        started_at = time.time()
        renewal = SupervisedLoop(f"Hiding the dead letters in {self._name}", self._keep_hidden)
        renewal.wake()
        try:
            while page := await self._take_page(started_at):
                yield sorted(page, key=lambda letter: letter.failed_at)
        finally:
            renewal.cancel()
            await self._hide(0)

    async def delete(self, message_ids: Sequence[str]) -> None:
        handles = [self._handles[each] for each in message_ids]
        results = await self._queues.delete(self._name, handles)
        for message_id, error in zip(message_ids, results, strict=True):
            if error is None or is_bad_receipt(error):
                del self._handles[message_id]
        for error in filter(None, results):
            raise error

    async def _wait_for_other_readers(self) -> None:
        """Wait until no letter is hidden, because the scan would miss it."""
        deadline = time.monotonic() + _OTHER_READER_TIMEOUT
        while (await self._queues.count(self._name)).hidden:
            if time.monotonic() > deadline:
                raise Unavailable(
                    f"Something else is reading {self._name}, and hides its letters meanwhile."
                    " Try again when it has finished."
                )
            await asyncio.sleep(_POLL_INTERVAL)

    async def _take_page(self, started_at: float) -> list[StoredLetter]:
        page: list[StoredLetter] = []
        bytes_left = _PAGE_BYTES
        while not self._at_end and len(page) < _PAGE_SIZE and bytes_left > 0:
            messages = await self._receive()
            unseen = [each for each in messages if each["MessageId"] not in self._handles]
            self._handles |= {each["MessageId"]: each["ReceiptHandle"] for each in messages}
            older = [
                each for each in unseen if codec.timestamp(each, "SentTimestamp") <= started_at
            ]
            self._newer_in_a_row = 0 if older else self._newer_in_a_row + len(messages)
            self._at_end = not messages or self._newer_in_a_row >= _MAX_NEWER_IN_A_ROW
            page += map(self._to_letter, older)
            bytes_left -= sum(len(each["Body"]) for each in older)
        return page

    async def _receive(self) -> list[AWSDict]:
        messages = await self._queues.receive(self._name, MAX_BATCH_ENTRIES, visibility=_VISIBILITY)
        # A short poll asks only some of SQS's servers, so it can miss messages.
        if not messages and (await self._queues.count(self._name)).visible:
            return await self._queues.receive(
                self._name, MAX_BATCH_ENTRIES, visibility=_VISIBILITY, wait=2
            )
        return messages

    def _to_letter(self, message: AWSDict) -> StoredLetter:
        envelope, state = codec.from_message(message)
        failure = state.failure or DeadLetterReason(
            "Put here by SQS or another client", "", 0, codec.timestamp(message, "SentTimestamp")
        )
        receipt = DeadLetterReceipt(self, message["MessageId"])
        return StoredLetter(
            envelope, failure.error, failure.traceback, failure.attempts, failure.at, receipt
        )

    async def _keep_hidden(self) -> float:
        await self._hide(_VISIBILITY)
        return _VISIBILITY / 3

    async def _hide(self, seconds: int) -> None:
        """Set the visibility timeout of every letter received so far.

        Errors are ignored. A hidden letter reappears by itself, and one that reappears during the
        scan is recognised by its id.
        """
        await self._queues.hide(self._name, [(each, seconds) for each in self._handles.values()])
