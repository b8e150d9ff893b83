"""Looking through dead letters, which SQS allows only by hiding each and showing it again."""

import asyncio
import time
from collections.abc import AsyncGenerator, Sequence
from typing import NamedTuple

from postroad.backends.sqs import codec
from postroad.backends.sqs.aws import BATCH, Record
from postroad.backends.sqs.codec import Failure
from postroad.backends.sqs.failures import is_bad_receipt
from postroad.backends.sqs.queues import Queues
from postroad.core.envelope import DeadLetter
from postroad.core.errors import Unavailable

_PAGE = 1_000
_PAGE_BYTES = 16 * 2**20
_VISIBILITY = 60
_TURN_PATIENCE = 90
"""Long enough for what a killed reader has hidden to come back."""
_LOOK_EVERY = 0.5
_MOST_NEWER = 100
"""After so many letters in a row that came since the start, no older one is expected."""


class Taken(NamedTuple):
    """A dead letter's receipt."""

    browser: "Browser"
    message_id: str


class Browser:
    """One pass through a queue of dead letters."""

    def __init__(self, queues: Queues, name: str) -> None:
        self._queues = queues
        self._name = name
        self._handles: dict[str, str] = {}
        self._newer = 0
        self._at_end = False

    async def pages(self) -> AsyncGenerator[list[DeadLetter], None]:
        if not await self._queues.exists(self._name):
            return
        await self._wait_for_turn()
        started_at = time.time()
        renewing = asyncio.create_task(self._keep_hidden())
        try:
            while page := await self._take_page(started_at):
                yield sorted(page, key=lambda letter: letter.failed_at)
        finally:
            renewing.cancel()
            await self._hide(0)

    async def delete(self, message_ids: Sequence[str]) -> None:
        handles = [self._handles[each] for each in message_ids]
        answers = await self._queues.delete(self._name, handles)
        for message_id, error in zip(message_ids, answers, strict=True):
            if error is None or is_bad_receipt(error):
                del self._handles[message_id]
        for error in filter(None, answers):
            raise error

    async def _wait_for_turn(self) -> None:
        """What another reader hides would seem not to exist."""
        deadline = time.monotonic() + _TURN_PATIENCE
        while (await self._queues.count(self._name)).hidden:
            if time.monotonic() > deadline:
                raise Unavailable(
                    f"Something else is reading {self._name}, and hides its letters meanwhile."
                    " Try again when it has finished."
                )
            await asyncio.sleep(_LOOK_EVERY)

    async def _take_page(self, started_at: float) -> list[DeadLetter]:
        page: list[DeadLetter] = []
        room = _PAGE_BYTES
        while not self._at_end and len(page) < _PAGE and room > 0:
            messages = await self._receive()
            unseen = [each for each in messages if each["MessageId"] not in self._handles]
            self._handles |= {each["MessageId"]: each["ReceiptHandle"] for each in messages}
            older = [each for each in unseen if codec.moment(each, "SentTimestamp") <= started_at]
            self._newer = 0 if older else self._newer + len(messages)
            self._at_end = not messages or self._newer >= _MOST_NEWER
            page += map(self._to_letter, older)
            room -= sum(len(each["Body"]) for each in older)
        return page

    async def _receive(self) -> list[Record]:
        messages = await self._queues.receive(self._name, BATCH, hide=_VISIBILITY)
        # A receive that does not wait asks only some of SQS's servers.
        if not messages and (await self._queues.count(self._name)).visible:
            return await self._queues.receive(self._name, BATCH, hide=_VISIBILITY, wait=2)
        return messages

    def _to_letter(self, message: Record) -> DeadLetter:
        envelope, progress = codec.from_message(message)
        failure = progress.failure or Failure(
            "Put here by SQS or another client", "", 0, codec.moment(message, "SentTimestamp")
        )
        receipt = Taken(self, message["MessageId"])
        return DeadLetter(
            envelope, failure.error, failure.traceback, failure.attempts, failure.at, receipt
        )

    async def _keep_hidden(self) -> None:
        while True:
            await asyncio.sleep(_VISIBILITY / 3)
            await self._hide(_VISIBILITY)

    async def _hide(self, seconds: int) -> None:
        """Failures are ignored: a letter comes back by itself, and is known if it comes early."""
        await self._queues.hide(self._name, [(each, seconds) for each in self._handles.values()])
