"""TCP ports on loopback."""

import secrets
import socket
from contextlib import suppress


def free_port():
    """A port below the ephemeral range, so that no client takes it while its server is down."""
    while True:
        port = 20_000 + secrets.randbelow(12_000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def is_listening(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port), timeout=1):
        return True
    return False
