"""A TCP proxy on loopback that can cut connections or silently drop all that they carry."""

import socket
import struct
import threading
from contextlib import suppress


class Proxy:
    def __init__(self, target_port):
        self._target_port = target_port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._sockets = set()
        self._muted = set()
        self._mute_new = False
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        """Reset every open connection, and refuse new ones."""
        self._sockets.add(self._listener)
        self.cut()

    def cut(self):
        """Reset every open connection."""
        for each in list(self._sockets):
            self._close(each)

    def black_hole(self, *, new_ones_too=False):
        """Leave connections open, but pass nothing on them ever again, not even their end."""
        self._mute_new = new_ones_too
        self._muted |= self._sockets

    def heal(self):
        """Pass traffic on new connections again."""
        self._mute_new = False

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                try:
                    server = socket.create_connection(("127.0.0.1", self._target_port))
                except OSError:
                    client.close()
                    continue
                for each in (client, server):  # Before a cut can close them, and so end this loop.
                    each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._sockets |= {client, server}
                if self._mute_new:
                    self._muted |= {client, server}
                for pair in ((client, server), (server, client)):
                    threading.Thread(target=self._pump, args=pair, daemon=True).start()

    def _pump(self, source, sink):
        with suppress(OSError):
            while data := source.recv(65_536):
                if source not in self._muted:
                    sink.sendall(data)
        if source not in self._muted:
            with suppress(OSError):
                sink.shutdown(socket.SHUT_WR)

    def _close(self, each):
        self._sockets.discard(each)
        with suppress(OSError):
            each.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            each.shutdown(socket.SHUT_RDWR)
        each.close()
