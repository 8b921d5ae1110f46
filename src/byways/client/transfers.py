"""The plugin's transfer connections, which carry arrays' bytes in place of jaxlib's gRPC calls.

Small uploads have a connection of their own, so that they never queue behind large ones. Each fetch
has a connection to itself, which the fetching thread reads directly.
"""

import contextlib
import itertools
import logging
import os
import socket
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from byways.base.errors import LinkError
from byways.base.threads import Threads
from byways.client.sender import Sender
from byways.protocol import plugin
from byways.protocol.messages import Buffer, encode
from byways.transport.blocking import Link
from byways.transport.frames import frame
from byways.transport.sockets import tune

logger = logging.getLogger(__name__)

LARGE_BYTES = 32 << 20
"""An upload over this size blocks until it is sent, since a copy would cost time and memory."""
_COPIED_BYTES_PER_SECOND = 1e9
"""The assumed speed of a memory copy.

An upload of up to `LARGE_BYTES` blocks for as long as copying it would take. Its unsent rest is
then copied, and sent in the background.
"""
_NUMBERS_AT_ONCE = 1 << 24
_SILENCE_SECONDS = 60.0
_MAX_IDLE = 8

upload_numbers = itertools.count(plugin.FIRST_UPLOAD, _NUMBERS_AT_ONCE)
"""A counter for the ids by which the proxy matches uploaded shards with their requests.

Each value starts a range of unused ids, which is large enough for all the shards of one request.
"""
_all: "weakref.WeakSet[Transfers]" = weakref.WeakSet()


def _give_up_in_child() -> None:
    """After a fork, stop the child from using its parent's transfer connections."""
    for transfers in _all:
        transfers.usable = False


os.register_at_fork(after_in_child=_give_up_in_child)


def _close_unless_inherited(link: Link, owner: int) -> None:
    if os.getpid() == owner:
        link.close()


class Receiver:
    """A connection to the proxy that serves one fetch at a time. It closes once unreferenced."""

    def __init__(self, link: Link, tag: int) -> None:
        self._link, self.tag = link, tag
        self.asked = 0
        """How many shards all earlier fetches on this connection have asked for.

        Shards arrive numbered in that order, so `read` skips any with a lower number.
        """
        self.close = weakref.finalize(self, _close_unless_inherited, link, os.getpid())
        self.close.atexit = False

    def read(self, targets: list[memoryview]) -> None:
        """Read the current fetch's shards from the connection, one into each of `targets`."""
        link, filled, missing = self._link, [0] * len(targets), len(targets)
        while missing:
            (chunk,) = link.receive(plugin.decode_transfers)
            if (at := chunk.index - self.asked) < 0:
                link.read(link.payload_size)
                continue
            if chunk.size != len(target := targets[at]):
                raise LinkError(f"a shard has {chunk.size} bytes, and not {len(target)}")
            start, filled[at] = filled[at], filled[at] + link.payload_size
            link.read_into(target[start : filled[at]])
            missing -= filled[at] == chunk.size


class Transfers:
    """One client's connections for uploading and fetching arrays, each opened when first needed.

    A method raises `OSError` if its connection fails, and the stock client then does the transfer.
    """

    def __init__(self, join: Callable[[bool], tuple[Link, int]], threads: Threads) -> None:
        self._join, self._threads = join, threads
        self._senders: dict[bool, Sender] = {}
        self._idle: list[Receiver] = []
        self._opening = threading.Lock()
        self.usable = True
        _all.add(self)

    def small_sender(self) -> Sender:
        return self._senders.get(True) or self._open_sender(True)

    def send_small(self, uploads: list[plugin.SmallUpload]) -> None:
        self.small_sender().send(frame(list(map(encode, uploads))))

    def sending(self, number: int, rows: Sequence[memoryview]) -> AbstractContextManager[None]:
        """Return a context manager that uploads the shards `rows` when its block ends.

        The block should send the request that uses them, so that the proxy need not buffer the
        bytes. The shards are numbered from `number` up.
        """
        parts: list[Buffer] = []
        size = len(rows[0])
        for at, row in enumerate(rows):
            head = [encode(plugin.UploadChunk(number + at, size))]
            for start in range(0, size, plugin.CHUNK_BYTES):
                chunk = row[start : start + plugin.CHUNK_BYTES]
                parts += frame(head, len(chunk)), chunk
        total, sender = size * len(rows), self._senders.get(False) or self._open_sender(False)
        return sender.sending(
            parts, None if total > LARGE_BYTES else total / _COPIED_BYTES_PER_SECOND
        )

    def idle_receiver(self) -> Receiver | None:
        try:
            receiver = self._idle.pop()
        except IndexError:
            return None
        return receiver if receiver.close.alive else None

    def receiver(self) -> Receiver:
        """A connection for one fetch. It is closed afterwards, unless passed to `give_back`."""
        if (receiver := self.idle_receiver()) is None:
            receiver = Receiver(*self._open(uploads=False))
        return receiver

    def give_back(self, receiver: Receiver, shards: int) -> None:
        """Keep `receiver` for reuse. `shards` is how many its last fetch asked for, read or not."""
        receiver.asked += shards
        if self.usable and len(self._idle) < _MAX_IDLE:
            self._idle.append(receiver)

    def close(self) -> None:
        with self._opening:
            self.usable = False
            for sender in self._senders.values():
                sender.close()
        self._idle.clear()

    def _open(self, uploads: bool) -> tuple[Link, int]:
        try:
            if not self.usable:
                raise LinkError("the session has ended")
            link, tag = self._join(uploads)
            # Keepalives stop a firewall from forgetting an idle connection.
            with contextlib.suppress(AttributeError):  # Clients need not be on Linux.
                tune(link.socket, _SILENCE_SECONDS)
                if uploads:  # The proxy may pause an upload for any time.
                    link.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 0)
            return link, tag
        except OSError as error:
            logger.debug("transfers go the stock way, since a connection failed: %s", error)
            self._give_up()
            raise

    def _give_up(self) -> None:
        self.usable = False

    def _open_sender(self, small: bool) -> Sender:
        with self._opening:
            if small not in self._senders:
                link, _ = self._open(uploads=True)
                self._senders[small] = Sender(link, self._threads, self._give_up)
            return self._senders[small]
