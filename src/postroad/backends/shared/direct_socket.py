"""A socket on which a blocking or async caller writes a request and reads the reply."""

import select
import socket
import ssl
import time

from postroad.core.errors import Unavailable
from postroad.runtime.callers import Caller

_READ_SIZE = 2**14


class ReadTimeout(Unavailable):
    """Nothing arrived before the deadline. The connection may still work."""


class DirectSocket:
    """Creating one blocks while it connects. Every failure is `Unavailable`."""

    def __init__(
        self,
        address: str | tuple[str, int],
        timeout: float,
        tls: ssl.SSLContext | None = None,
        server_name: str | None = None,
    ) -> None:
        """An `address` that is a string is the path of a Unix socket."""
        try:
            plain = _connect(address, timeout)
            self._socket = tls.wrap_socket(plain, server_hostname=server_name) if tls else plain
        except OSError as error:
            raise Unavailable(f"The server cannot be reached: {error}") from None
        self._socket.setblocking(False)
        self._input = select.poll()
        self._input.register(self._socket, select.POLLIN)

    def check_idle(self) -> None:
        """Raise if the server has closed the connection, or has sent something unasked.

        Call this before a request. If the loss were noticed only afterwards, we could not tell
        whether the server had carried the request out.
        """
        if self._input.poll(0):
            raise Unavailable("The server has closed the connection.")

    def write(self, request: bytes) -> None:
        """Write a request that is small enough for the socket's buffer."""
        try:
            self._socket.sendall(request)
        except OSError as error:
            raise Unavailable(f"The request could not be written: {error}") from None

    async def read(self, caller: Caller, deadline: float) -> bytes:
        """Return the next bytes that arrive before `time.monotonic()` reaches the deadline."""
        while True:
            await caller.wait_for_socket(self._socket.fileno(), deadline)
            try:
                received = self._socket.recv(_READ_SIZE)
            except (BlockingIOError, ssl.SSLWantReadError):
                if time.monotonic() >= deadline:
                    raise ReadTimeout("The server did not answer in time.") from None
                continue
            except OSError as error:
                raise Unavailable(f"The reply could not be read: {error}") from None
            if not received:
                raise Unavailable("The server has closed the connection.")
            return received

    def close(self) -> None:
        self._socket.close()


def _connect(address: str | tuple[str, int], timeout: float) -> socket.socket:
    if isinstance(address, tuple):
        connected = socket.create_connection(address, timeout)
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        return connected
    with socket.socket(socket.AF_UNIX) as local:
        local.settimeout(timeout)
        local.connect(address)
        return local.dup()  # `with` closes the original, whether or not it has connected.
