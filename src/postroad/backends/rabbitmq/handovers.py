"""What a partition's owner tells the next one about the messages that it leaves unacked.

They must go back in place to keep their order, and RabbitMQ counts that like a crash. A note says
that it was none, and keeps the attempt and the time of a retry that was waiting.
"""

import asyncio
from collections.abc import Sequence
from contextlib import aclosing, suppress

import msgspec
from msgspec import Struct

from postroad.backends.rabbitmq.streams import Offset, Stream, offset_of
from postroad.core.errors import PostroadError
from postroad.core.log import log
from postroad.core.text import summarise

_MOST_NOTES = 50_000
_PATIENCE = 5.0


class Note(Struct, array_like=True, gc=False):
    """Fields are only ever added, at the end."""

    id: str
    returns: int
    """The delivery count that the message will come back with. Any more than that are crashes."""
    attempt: int
    crashes: int
    redelivered: bool
    due: float


_decode_notes = msgspec.json.Decoder(list[Note]).decode


class Handovers:
    """Order never depends on a note, so nothing waits long for one to be written or read."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._notes: dict[str, Note] = {}
        self._position: Offset = "first"
        self._reading = asyncio.Lock()

    def find(self, message_id: str) -> Note | None:
        return self._notes.get(message_id)

    def remember(self, notes: Sequence[Note]) -> None:
        for note in notes:
            self._notes.pop(note.id, None)
            self._notes[note.id] = note
        if len(self._notes) > _MOST_NOTES:
            self._notes = dict(list(self._notes.items())[-_MOST_NOTES // 2 :])

    async def write(self, notes: Sequence[Note]) -> None:
        self.remember(notes)
        try:
            async with asyncio.timeout(_PATIENCE):
                await self._stream.append([msgspec.json.encode(notes)])
        except (PostroadError, TimeoutError) as error:
            log.debug("Could not write to %s: %s", self._stream.name, summarise(error))

    async def catch_up(self) -> None:
        try:
            async with asyncio.timeout(_PATIENCE), self._reading:
                await self._read()
        except (PostroadError, TimeoutError) as error:
            log.debug("Could not read %s: %s", self._stream.name, summarise(error))

    async def _read(self) -> None:
        # From the last one read, not the next, so that the stream always has something to send.
        start = self._position
        async with aclosing(self._stream.read(start, exact=False)) as pages:
            async for page in pages:
                for message in page:
                    self._position = offset_of(message)
                    if self._position != start:
                        with suppress(ValueError):
                            self.remember(_decode_notes(message.body))
