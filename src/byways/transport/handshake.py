"""The form that every handshake has, and how a thread runs one. `aio_handshake.py` is for asyncio.

One end of a handshake is a generator that does no I/O. It yields bytes to write and how many to
read next, and is sent the bytes read. Or it yields `ENCRYPT` to begin TLS, and is sent the server's
certificate.
"""

import socket
from collections.abc import Generator
from typing import Any, TypeVar

from byways.base.errors import LinkError

T = TypeVar("T")
Steps = Generator[tuple[bytes, int] | None, bytes, T]
ENCRYPT = None
HANDSHAKE_SECONDS = 20.0


class HungUpError(LinkError):
    """The other end closed the connection during a handshake."""

    def __init__(self, heard: bytes = b"") -> None:
        super().__init__("it took the connection, and closed it without a word")
        self.heard = heard
        """What had arrived of the bytes that were being read."""


def client_context() -> Any:
    import ssl  # Imported late, since only clients with a token need it.

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    # The proofs in `admission.py` authenticate the certificate.
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    return context


def shake_hands(sock: socket.socket, steps: Steps[T]) -> tuple[socket.socket, T]:
    """Run a handshake's `steps` on a blocking socket, without reading past the handshake's end.

    Returns the socket to use from now on, which may be a TLS one, and the handshake's result. A
    failure closes the socket.
    """
    try:
        step = next(steps)
        while True:
            if step is ENCRYPT:
                sock = secure = client_context().wrap_socket(sock)
                step = steps.send(secure.getpeercert(binary_form=True))
                continue
            (data, size), heard = step, b""
            sock.sendall(data)
            while len(heard) < size and (more := sock.recv(size - len(heard))):
                heard += more
            step = steps.send(heard) if len(heard) == size else steps.throw(HungUpError(heard))
    except StopIteration as stop:
        return sock, stop.value
    except BaseException:
        sock.close()
        raise
