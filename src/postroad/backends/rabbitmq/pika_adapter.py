"""Postroad's changes to pika. Every use of pika's private interface is in this file."""

import asyncio
import logging
import threading
from typing import Any

from pika.adapters.asyncio_connection import AsyncioConnection
from pika.frame import Body, Header, Method
from pika.spec import Basic

_quiet_threads: set[threading.Thread] = set()


class PikaConnection(AsyncioConnection):
    """pika's asyncio connection, with batched writes and a faster path for deliveries."""

    def __init__(self, parameters: Any, **callbacks: Any) -> None:
        self._unsent: list[bytes] = []
        self._loop = asyncio.get_running_loop()
        _silence_pika()
        super().__init__(parameters, custom_ioloop=self._loop, **callbacks)

    def abort(self, error: Exception) -> None:
        """Drop the socket without the closing handshake, which `close` always performs."""
        if not self.is_closed:
            self._terminate_stream(error)

    def _adapter_emit_data(self, data: bytes) -> None:
        # pika writes each frame separately. We write once for each turn of the event loop.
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
            # If a message's headers nest too deeply, pika rejects it or drops the connection. With
            # the error cleared, the message arrives without its properties instead.
            frame.decode_error = None
        if (
            kind is Header
            or kind is Body
            or (kind is Method and type(frame.method) is Basic.Deliver)
        ):
            # This skips pika's search for frame callbacks, since deliveries have none.
            self._deliver_frame_to_channel(frame)
        else:
            super()._process_frame(frame)


def close_without_cancelling(channel: Any) -> None:
    """Close a channel without cancelling its consumers first, as pika would.

    After a cancel, the next consumer could get newer messages before our unacked ones are requeued.
    """
    channel._consumers.clear()
    channel.close()


def _silence_pika() -> None:
    """Drop pika's log records on this thread, because Postroad reports those errors itself.

    Other threads keep theirs, since the application may use pika too.
    """
    if threading.current_thread() not in _quiet_threads:
        _quiet_threads.add(threading.current_thread())
        for name in list(logging.root.manager.loggerDict):
            if name.startswith("pika."):
                logging.getLogger(name).addFilter(_is_from_another_thread)


def _is_from_another_thread(_: logging.LogRecord) -> bool:
    return threading.current_thread() not in _quiet_threads
