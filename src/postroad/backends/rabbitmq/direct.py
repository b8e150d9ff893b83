"""Publishing one message to RabbitMQ from the caller's own thread.

pika's connections either need an event loop or can block for ever. So this module has a socket of
its own, and uses pika only to encode and decode frames.
"""

import time
from contextlib import suppress
from typing import Any

from pika import spec
from pika.exceptions import AMQPError
from pika.frame import Body, Header, Method, ProtocolHeader, decode_frame

from postroad.backends.rabbitmq.address import RabbitMQAddress
from postroad.backends.rabbitmq.publisher import Publication, describe_block, queue_full
from postroad.backends.rabbitmq.router import route
from postroad.backends.rabbitmq.topology import RabbitMQTopology
from postroad.backends.shared.direct_socket import DirectSocket, ReadTimeout
from postroad.core.envelope import Outgoing
from postroad.core.errors import QueueFull, Unavailable
from postroad.ports.broker import DirectSender
from postroad.runtime.callers import ASYNC, Caller
from postroad.runtime.threads import run_blocking

_CONTROL_CHANNEL = 0
"""AMQP reserves this channel for the methods of the connection itself."""
_PUBLISH_CHANNEL = 1
_FRAME_OVERHEAD = spec.FRAME_HEADER_SIZE + spec.FRAME_END_SIZE
_CONNECT_TIMEOUT = 10.0
_PROBE_AFTER = 5.0
"""After this many seconds without an answer, a send probes the broker. It fails if the probe goes
unanswered for as long again."""


class RabbitMQDirectSender(DirectSender):
    """Publishes on a connection without heartbeats, since nothing would send them while idle."""

    def __init__(self, address: RabbitMQAddress, topology: RabbitMQTopology) -> None:
        self._address = address
        self._topology = topology
        self._socket: DirectSocket | None = None
        self._unread = b""
        self._frame_max = 0

    async def open(self) -> None:
        if self._socket is not None:
            return
        host = self._address.hosts[0]  # The host that last accepted a connection comes first.
        settings = self._address.parameters(host, "direct publisher", heartbeat=0)
        options = settings.ssl_options
        tls = (options.context, options.server_hostname) if options else ()
        self._socket = await run_blocking(DirectSocket, host, _CONNECT_TIMEOUT, *tls)
        try:
            await self._handshake(settings, time.monotonic() + _CONNECT_TIMEOUT)
        except BaseException as error:
            await self._close_after_error(error)
            raise

    async def send(self, caller: Caller, message: Outgoing, deadline: float) -> bool:
        publication, destination, delay_tiers = route(
            message.envelope, message.destination, message.due
        )
        if not self._topology.is_prepared(destination, delay_tiers):
            return False
        assert self._socket is not None
        try:
            self._socket.check_idle()
            self._write(*self._to_frames(publication))
            answer = await self._read_confirm(caller, deadline)
            if isinstance(answer, spec.Basic.Nack):
                raise queue_full(publication)
            _expect(answer, spec.Basic.Ack)
        except BaseException as error:
            await self._close_after_error(error)
            raise
        return True

    async def close(self) -> None:
        if self._socket is not None:
            with suppress(Unavailable):
                self._write(Method(_CONTROL_CHANNEL, spec.Connection.Close(200, "", 0, 0)))
            self._socket.close()
        self._socket, self._unread = None, b""

    async def _handshake(self, settings: Any, deadline: float) -> None:
        async def ask(kind: type, *frames: Any) -> Any:
            self._write(*frames)
            return _expect(await self._read_method(ASYNC, deadline), kind)

        connection = spec.Connection
        start = await ask(connection.Start, ProtocolHeader())
        properties = settings.client_properties | {"capabilities": {"connection.blocked": True}}
        login = connection.StartOk(properties, *settings.credentials.response_for(start))
        tune = await ask(connection.Tune, Method(_CONTROL_CHANNEL, login))
        self._frame_max = min(tune.frame_max or settings.frame_max, settings.frame_max)
        limits = connection.TuneOk(
            channel_max=_PUBLISH_CHANNEL, frame_max=self._frame_max, heartbeat=0
        )
        await ask(
            connection.OpenOk,
            Method(_CONTROL_CHANNEL, limits),
            Method(_CONTROL_CHANNEL, connection.Open(settings.virtual_host)),
        )
        await ask(spec.Channel.OpenOk, Method(_PUBLISH_CHANNEL, spec.Channel.Open()))
        await ask(spec.Confirm.SelectOk, Method(_PUBLISH_CHANNEL, spec.Confirm.Select()))

    def _to_frames(self, publication: Publication) -> list[Any]:
        exchange, key, body, properties = publication
        size = self._frame_max - _FRAME_OVERHEAD
        return [
            Method(_PUBLISH_CHANNEL, spec.Basic.Publish(0, exchange, key, mandatory=True)),
            Header(_PUBLISH_CHANNEL, len(body), properties),
            *(Body(_PUBLISH_CHANNEL, body[at : at + size]) for at in range(0, len(body), size)),
        ]

    async def _read_confirm(self, caller: Caller, deadline: float) -> Any:
        """Wait for the publisher confirm, until the deadline or until the broker stops answering.

        A resource alarm or a slow leader election only delays the message. Giving up early would
        make the send buffer store it a second time.
        """
        blocked_reason, has_probed = None, False
        while True:
            limit = deadline if blocked_reason else min(deadline, time.monotonic() + _PROBE_AFTER)
            try:
                answer = await self._read_method(caller, limit)
            except ReadTimeout:
                if blocked_reason:
                    raise QueueFull(
                        f"{self._address} did not confirm the send in time; it may still have been"
                        f" stored. {describe_block(blocked_reason)}"
                    ) from None
                if has_probed or limit == deadline:
                    raise
                # This is the probe: it changes nothing, and the broker answers it at once.
                self._write(Method(_PUBLISH_CHANNEL, spec.Basic.Qos()))
                has_probed = True
                continue
            if isinstance(answer, spec.Connection.Blocked):
                blocked_reason = str(answer.reason)
            elif isinstance(answer, spec.Connection.Unblocked | spec.Basic.QosOk):
                blocked_reason, has_probed = None, False
            else:
                return answer

    def _write(self, *frames: Any) -> None:
        assert self._socket is not None
        self._socket.write(b"".join(frame.marshal() for frame in frames))

    async def _read_method(self, caller: Caller, deadline: float) -> Any:
        """Return the next AMQP method that the broker sends, and skip other frames."""
        assert self._socket is not None
        while True:
            size, frame = decode_frame(self._unread)
            self._unread = self._unread[size:]
            if isinstance(frame, Method):
                return frame.method
            if frame is None:
                self._unread += await self._socket.read(caller, deadline)

    async def _close_after_error(self, error: BaseException) -> None:
        """Close the connection after an error, and raise `Unavailable` in place of pika's."""
        await self.close()
        if isinstance(error, AMQPError):
            raise Unavailable(f"{self._address} cannot be used: {error!r}.") from None


def _expect(answer: Any, kind: type) -> Any:
    if not isinstance(answer, kind):
        raise Unavailable(f"RabbitMQ answered with {answer.NAME}.")
    return answer
