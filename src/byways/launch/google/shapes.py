"""Passes the slices' shapes from the resource manager to the proxy and the workers.

Manifests for Google's containers name the shapes once, on the resource manager. It then serves them
on the port after its own, to whoever proves the cluster secret.
"""

import contextlib
import logging
import socket
import threading
from collections.abc import Iterator

from byways.base.address import Address
from byways.base.threads import Threads
from byways.protocol.messages import Decoder, Message
from byways.transport.blocking import Link
from byways.transport.dialing import dial_manager
from byways.transport.opening import broke
from byways.transport.sockets import listen

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 0.25
_DIAL_SECONDS = 5.0
_ATTEMPTS = 5


class Shapes(Message):
    """The resource manager's answer to a proxy or worker that asks for the slices' shapes."""

    spellings: list[str]
    """One topology for each slice."""


def _shapes_address(manager: Address) -> Address:
    return Address(manager.host, manager.port + 1)


@contextlib.contextmanager
def published(manager: Address, secret: bytes, spellings: list[str]) -> Iterator[None]:
    """Tells the proxy and workers each slice's topology (`spellings`), within a `with` block.

    It listens one port above the resource manager's. Enter the block before the manager listens.
    """
    listener = listen(_shapes_address(manager))
    closing, askers = threading.Event(), set[socket.socket]()
    threads = Threads(lambda error: logger.error("cannot tell a role the shapes", exc_info=error))

    def answer(sock: socket.socket) -> None:
        try:
            with (
                contextlib.suppress(OSError),
                contextlib.closing(Link.accept(sock, secret)) as link,
            ):
                link.send(Shapes(spellings))
        finally:
            askers.discard(sock)

    def accept() -> None:
        while not closing.is_set():
            try:
                askers.add(sock := listener.accept()[0])
                threads.start("byways-shapes", answer, sock)
            except OSError:
                closing.wait(_RETRY_SECONDS)
            except RuntimeError:  # No thread could be started. The role asks again.
                askers.discard(sock)
                sock.close()

    def interrupt(sock: socket.socket) -> None:
        with contextlib.suppress(OSError):
            sock.shutdown(socket.SHUT_RDWR)

    with listener:
        accepting = threads.start("byways-shapes", accept)
        try:
            yield
        finally:
            closing.set()
            interrupt(listener)
            accepting.join()
            for sock in askers.copy():
                interrupt(sock)
            threads.join()


def ask(manager: Address, secret: bytes, patience: float) -> list[str] | None:
    """Waits for the manager, and returns the slices' shapes, or None if it was given none."""
    dial_manager(manager, secret, patience, flag="--resource_manager_address").close()
    for _ in range(_ATTEMPTS):
        try:
            with contextlib.closing(
                Link.dial(_shapes_address(manager), secret, _DIAL_SECONDS)
            ) as link:
                link.socket.settimeout(_DIAL_SECONDS)
                return list(link.receive(Decoder(Shapes))[0].spellings)
        except OSError as error:
            if not broke(error):
                break
    return None
