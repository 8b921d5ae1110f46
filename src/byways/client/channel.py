"""The channel: the client plugin's connection to the proxy, beside JAX's gRPC connection.

It carries host callbacks, interrupts and memory queries, which never wait behind JAX's requests.
"""

import contextlib
import itertools
import logging
import queue
import socket

from byways.base.address import Address
from byways.base.errors import BywaysError, Code, Failure, FailureError
from byways.base.threads import Threads
from byways.client.callbacks import Callbacks
from byways.client.transfers import Transfers
from byways.protocol import plugin
from byways.transport.admission import StrangerError
from byways.transport.blocking import Link
from byways.transport.secret import TOKEN_VARIABLE
from byways.transport.sockets import tune, unpace

logger = logging.getLogger(__name__)

# A launcher may open the port some time before the proxy answers on it.
_OPENING_SECONDS = 15.0
_CLOSED = Failure.of(Code.UNAVAILABLE, "the connection to the proxy has closed")


class OtherVersionError(Exception):
    """The server is a Byways proxy, but speaks another version of the channel's protocol."""


class SilenceError(ConnectionError):
    """The server accepted the connection, but did not answer."""


def _read_line(sock: socket.socket, start: bytes = b"") -> bytes:
    """Read one line, which must begin with `start`.

    This raises at the first byte that differs, since another kind of server may never end a line.
    """
    line = b""
    while not line.endswith(b"\n"):
        try:
            data = sock.recv(plugin.MAX_LINE_BYTES)
        except OSError as error:
            raise SilenceError(f"it took the connection, then: {error}") from None
        if not data:
            raise SilenceError("it took the connection, and closed it without a word")
        line += data
        if line[: len(start)] != start[: len(line)] or len(line) > plugin.MAX_LINE_BYTES:
            raise StrangerError
    return line


def _greet(sock: socket.socket, address: Address, token: bytes) -> bytes:
    """Exchange greetings with the proxy, and send the token.

    Returns the key by which the client's other connections tell the proxy that they belong with
    this one.
    """
    with contextlib.suppress(OSError):  # The read below reports what went wrong.
        sock.sendall(plugin.GREETING)
    if _read_line(sock, plugin.MAGIC) != plugin.GREETING:
        raise OtherVersionError
    if b"\n" in token or len(token) >= plugin.MAX_LINE_BYTES:
        raise BywaysError(
            f"{TOKEN_VARIABLE} must be one line of under {plugin.MAX_LINE_BYTES} characters"
        )
    sock.sendall(token + b"\n")
    verdict, _, rest = _read_line(sock).strip().partition(b" ")
    if verdict != b"OK":
        raise BywaysError(f"{address} refused this client: {rest.decode(errors='replace')}")
    return rest


def _dial(address: Address, token: bytes) -> tuple[socket.socket, bytes]:
    sock = socket.create_connection(address, _OPENING_SECONDS)
    try:
        tune(sock)
        unpace(sock)
        return sock, _greet(sock, address, token)
    except BaseException:
        sock.close()
        raise


class Channel:
    """The plugin's connection to the proxy, which closes it when the IFRT session ends."""

    def __init__(self, address: Address, token: bytes) -> None:
        self._address, self._token = address, token
        sock, self.key = _dial(address, token)
        sock.settimeout(None)
        self._link = Link(sock)
        threads = Threads(self._fail)
        self.transfers = Transfers(self._join, threads)
        self.callbacks = Callbacks(self._link, threads)
        self._numbers = itertools.count(1)
        self._queries: dict[int, queue.SimpleQueue[plugin.Memory]] = {}
        self._closed = False
        threads.start("byways-plugin", self._listen)

    def _join(self, uploads: bool) -> tuple[Link, int]:
        """Open a transfer connection to the proxy, for uploads or else for fetches.

        Returns the connection and the tag (a number) by which requests name it. Raises `OSError` on
        failure.
        """
        try:
            link = Link(_dial(self._address, self._token)[0])
        except (BywaysError, OtherVersionError) as error:
            raise ConnectionError(error) from None
        try:
            link.send(plugin.Join(self.key, uploads))
            (joined,) = link.receive(plugin.decode_transfers)
        except BaseException:
            link.close()
            raise
        link.socket.settimeout(None)
        return link, joined.tag

    def close(self) -> None:
        self._link.interrupt()

    def _fail(self, error: Exception) -> None:
        """Handle an exception in one of the channel's threads, by closing the channel.

        The other threads then end, and the proxy fails the host callbacks that have no answer yet.
        """
        logger.error("closed the plugin's channel, whose thread has failed", exc_info=error)
        self.close()

    def interrupt(self, serial: int) -> None:
        with contextlib.suppress(OSError):  # The IFRT request that follows also interrupts.
            self._link.send(plugin.Interrupt(serial))

    def memory_stats(self, device: int) -> dict[str, int]:
        number = next(self._numbers)
        answers = self._queries[number] = queue.SimpleQueue()
        try:
            if self._closed:
                raise FailureError(_CLOSED)
            self._link.send(plugin.AskMemory(number, device))
            answer = answers.get()
        except OSError:
            raise FailureError(_CLOSED) from None
        finally:
            del self._queries[number]
        if answer.error is not None:
            raise FailureError(answer.error)
        return answer.stats

    def _listen(self) -> None:
        link = self._link
        try:
            with contextlib.suppress(OSError):
                while True:
                    for message in link.receive(plugin.decode_to_plugin):
                        if isinstance(message, plugin.Call):
                            self.callbacks.start(message, link.read(link.payload_size))
                        elif isinstance(message, plugin.Forget):
                            self.callbacks.forget(message.program)
                        elif answers := self._queries.get(message.query):
                            answers.put(message)
        finally:
            self._closed = True
            link.close()
            for number, waiting in self._queries.copy().items():
                waiting.put(plugin.Memory(number, {}, _CLOSED))
            self.callbacks.close()
            self.transfers.close()
