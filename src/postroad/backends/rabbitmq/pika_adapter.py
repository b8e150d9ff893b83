"""pika, adjusted. All that reaches past its public interface is in this file."""

import asyncio
import logging
import threading
from typing import Any

from pika.adapters.asyncio_connection import AsyncioConnection
from pika.frame import Body, Header, Method
from pika.spec import Basic

_quiet_threads: set[threading.Thread] = set()


class Client(AsyncioConnection):
    def __init__(self, parameters: Any, **callbacks: Any) -> None:
        self._unsent: list[bytes] = []
        self._loop = asyncio.get_running_loop()
        _silence_pika()
        super().__init__(parameters, custom_ioloop=self._loop, **callbacks)

    def abort(self, error: Exception) -> None:
        """Drop the socket without a word, which `close` cannot do."""
        if not self.is_closed:
            self._terminate_stream(error)

    def _adapter_emit_data(self, data: bytes) -> None:
        # One write for each turn of the loop, where pika would make one for each frame.
        if not self._unsent:
            self._loop.call_soon(self._write)
        self._unsent.append(data)

    def _write(self) -> None:
        data, self._unsent = b"".join(self._unsent), []
        if self._transport is not None:
            super()._adapter_emit_data(data)

    def _process_frame(self, frame: Any) -> None:
        kind = type(frame)
        if kind is Header:
            # pika would reject a message whose headers nest too deep, or drop the connection over
            # it. This way it arrives without its properties.
            frame.decode_error = None
        if (
            kind is Header
            or kind is Body
            or (kind is Method and type(frame.method) is Basic.Deliver)
        ):
            self._deliver_frame_to_channel(frame)  # Without a search for callbacks that none has.
        else:
            super()._process_frame(frame)


def close_without_cancelling(channel: Any) -> None:
    """pika cancels consumers first, which lets a successor overtake their unacked messages."""
    channel._consumers.clear()
    channel.close()


def _silence_pika() -> None:
    """On this thread only, since the user may use pika too. We report its errors ourselves."""
    if threading.current_thread() not in _quiet_threads:
        _quiet_threads.add(threading.current_thread())
        for name in list(logging.root.manager.loggerDict):
            if name.startswith("pika."):
                logging.getLogger(name).addFilter(_is_from_another_thread)


def _is_from_another_thread(_: logging.LogRecord) -> bool:
    return threading.current_thread() not in _quiet_threads
