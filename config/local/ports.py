"""Picks ports on the loopback interface."""

import errno
import secrets
import socket

LOOPBACK = "127.0.0.1"

# Below the range that systems hand to outgoing connections, one of which could otherwise take
# the port of a server that is restarting.
_CHOICES = range(20000, 32000)


def free_port(preferred: int | None = None) -> int:
    port = preferred or secrets.choice(_CHOICES)
    while not is_free(port):
        port = secrets.choice(_CHOICES)
    return port


def is_free(port: int) -> bool:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((LOOPBACK, port))
        except OSError as error:
            if error.errno in (errno.EADDRINUSE, errno.EACCES):
                return False
            raise
    return True
