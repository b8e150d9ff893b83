"""TCP ports on loopback."""

import secrets
import socket
from contextlib import suppress

_reservations = []


def free_port():
    """A port below the ephemeral range, so that no client takes it while its server is down.

    This process keeps the UDP port of that number, so that no other test picks it meanwhile.
    """
    while True:
        port = 20_000 + secrets.randbelow(12_000)
        reservation = socket.socket(type=socket.SOCK_DGRAM)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            reservation.bind(("127.0.0.1", port))
            _reservations.append(reservation)
            return port
        reservation.close()


def is_listening(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port), timeout=1):
        return True
    return False
