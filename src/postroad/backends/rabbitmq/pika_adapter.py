"""Postroad's changes to pika. Every use of pika's private interface is in this file."""

import asyncio
import logging
import threading
from typing import Any

from pika.adapters.asyncio_connection import AsyncioConnection
from pika.frame import Header

from postroad.backends.rabbitmq.frames import read_delivery, rest_of_frame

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

    def _on_data_available(self, data: bytes) -> None:
        start = 0
        while start < len(data) and self.is_open and self._error is None:
            if not self._frame_buffer and (end := self._deliver(data, start)):
                self.bytes_received += end - start
            else:  # pika gets a single frame, since a delivery may follow it.
                end = start + rest_of_frame(self._frame_buffer, data, start)
                super()._on_data_available(data[start:end])
            start = end
        if start < len(data) and not self.is_closed:
            super()._on_data_available(data[start:])

    def _deliver(self, data: bytes, start: int) -> int | None:
        """Give the delivery at `start` to its consumer and return its end, or leave it to pika."""
        if delivery := read_delivery(data, start):
            end, number, method, properties, body = delivery
            channel = self._channels.get(number)
            if channel and channel.is_open and (to := channel._consumers.get(method.consumer_tag)):
                to(channel, method, properties, body)
                return end
        return None

    def _process_frame(self, frame: Any) -> None:
        if type(frame) is Header:
            # If a message's headers nest too deeply, pika rejects it or drops the connection. With
            # the error cleared, the message arrives without its properties instead.
            frame.decode_error = None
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
