"""Notes from a partition's owner to the next owner, about the messages that it leaves unacked.

To keep their order, those messages must be requeued in place, and RabbitMQ counts a requeue just as
it counts a crash. So a stopping worker records its requeues in `Q:handovers`, and the next owner
does not count them as crashes. A note also keeps the attempt and due time of a waiting retry.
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

_MAX_NOTES = 50_000
_TIMEOUT = 5.0


class HandoverNote(Struct, array_like=True, gc=False):
    """One requeued message. Notes are stored as arrays, so new fields must go at the end."""

    id: str
    returns: int
    """The delivery count that the message will come back with. Anything above it is a crash."""
    attempt: int
    crashes: int
    redelivered: bool
    due: float


_decode_notes = msgspec.json.Decoder(list[HandoverNote]).decode


class HandoverLog:
    """One queue's stream of notes, with the latest notes cached in memory.

    Key order never depends on a note, so reads and writes give up after a short timeout.
    """

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._notes: dict[str, HandoverNote] = {}
        self._position: Offset = "first"
        self._reading = asyncio.Lock()

    def find(self, message_id: str) -> HandoverNote | None:
        return self._notes.get(message_id)

    def remember(self, notes: Sequence[HandoverNote]) -> None:
        for note in notes:
            self._notes.pop(note.id, None)
            self._notes[note.id] = note
        if len(self._notes) > _MAX_NOTES:
            self._notes = dict(list(self._notes.items())[-_MAX_NOTES // 2 :])

    async def write(self, notes: Sequence[HandoverNote]) -> None:
        self.remember(notes)
        try:
            async with asyncio.timeout(_TIMEOUT):
                await self._stream.append([msgspec.json.encode(notes)])
        except (PostroadError, TimeoutError) as error:
            log.debug("Could not write to %s: %s", self._stream.name, summarise(error))

    async def catch_up(self) -> None:
        """Read the notes that were written since the last call."""
        try:
            async with asyncio.timeout(_TIMEOUT), self._reading:
                await self._read()
        except (PostroadError, TimeoutError) as error:
            log.debug("Could not read %s: %s", self._stream.name, summarise(error))

    async def _read(self) -> None:
        # Start at the last record read, not after it, so that the stream has something to send and
        # the read does not wait.
        start = self._position
        async with aclosing(self._stream.read(start, exact=False)) as pages:
            async for page in pages:
                for message in page:
                    self._position = offset_of(message)
                    if self._position != start:
                        with suppress(ValueError):
                            self.remember(_decode_notes(message.body))
