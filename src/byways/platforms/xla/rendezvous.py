"""Serves the part of XLA's coordination service through which a program's hosts find each other.

XLA wants a gRPC server, and brings no credentials. So it gets one on a socket that only this
process can use, and the keys that concern other hosts are forwarded to the proxy.
"""

import asyncio
import contextlib
import logging
import os
import secrets
import socket
import struct
import threading
from collections.abc import Callable
from typing import Protocol

from google.protobuf.message import Message

from byways.base.errors import Code, Failure, refusal
from byways.base.threads import Threads
from byways.ifrt import ifrt_pb2 as pb
from byways.ifrt.grpc import Connection, Rpc
from byways.platforms.keyvalues import Reader

logger = logging.getLogger(__name__)

_MAX_ENTRY_BYTES = 64 << 20
_DISSOLVED = Failure.of(Code.ABORTED, "the gang was dissolved")

Answer = Callable[[Message | None], None]
"""A function that replies to a call, from any thread. A reply of None fails the call."""
Method = Callable[[bytes, Answer], None]


class Store(Protocol):
    """The key-value store behind a `Rendezvous`. `get` passes the value to a callback."""

    def put(self, key: str, value: bytes, /) -> None: ...

    def get(self, key: str, reader: Reader, /) -> None: ...


class _Loop:
    """The event loop and thread that all rendezvous share. They end when the last one closes."""

    def __init__(self) -> None:
        self._lock, self._threads = threading.Lock(), Threads(self._failed)
        self._users = 0

    def acquire(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            if not self._users:
                self._loop = asyncio.new_event_loop()
                self._threads.start("rendezvous", self._run, self._loop)
            self._users += 1
            return self._loop

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            # Stop one iteration later, so that aborted connections close their sockets.
            if not self._users:
                self._loop.call_soon_threadsafe(self._loop.call_soon, self._loop.stop)

    @staticmethod
    def _run(loop: asyncio.AbstractEventLoop) -> None:
        with contextlib.closing(loop):
            loop.run_forever()

    @staticmethod
    def _failed(error: Exception) -> None:
        logger.error("gangs cannot find their members any more: %s", error, exc_info=error)


_shared = _Loop()


def _is_own(call: Rpc) -> bool:
    sock = call.connection.transport.get_extra_info("socket")
    pid, _, _ = struct.unpack("3i", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(pid == os.getpid())


def _finish(call: Rpc, reply: Message | None) -> None:
    if reply is not None:
        call.send(reply.SerializeToString())
    call.finish(_DISSOLVED if reply is None else None)


class Rendezvous:
    """A gRPC server, private to this process, that answers XLA's key-value calls from `store`.

    `methods` adds handlers for further calls of the coordination service.
    """

    def __init__(self, store: Store, **methods: Method) -> None:
        self._store = store
        self._methods = {"InsertKeyValue": self._insert, "GetKeyValue": self._look_up, **methods}
        self._connections: list[Connection] = []
        name = f"byways-{secrets.token_hex(16)}"
        self.address = f"unix-abstract:{name}"
        self._loop, self._closed = _shared.acquire(), False
        starting = self._loop.create_unix_server(self._accept, f"\0{name}")
        try:
            self._server = asyncio.run_coroutine_threadsafe(starting, self._loop).result()
        except BaseException:
            _shared.release()
            raise

    def close(self) -> None:
        """Stop serving, and abort the open connections. Any thread may call this."""
        if not self._closed:
            self._closed = True
            self._loop.call_soon_threadsafe(self._close)
            _shared.release()

    def _accept(self) -> Connection:
        self._connections.append(Connection(self._serve))
        return self._connections[-1]

    def _serve(self, call: Rpc) -> None:
        def answer(reply: Message | None) -> None:
            with contextlib.suppress(RuntimeError):  # The loop has ended, and the call with it.
                self._loop.call_soon_threadsafe(_finish, call, reply)

        if not _is_own(call):
            raise refusal("this socket belongs to another process", Code.PERMISSION_DENIED)
        if not self._server.is_serving():
            raise refusal(_DISSOLVED.message, Code.ABORTED)
        if (method := self._methods.get(call.method.rpartition("/")[2])) is None:
            raise refusal(f"Byways does not serve {call.method}", Code.UNIMPLEMENTED)
        call.max_message = _MAX_ENTRY_BYTES
        call.on_message = lambda message: method(message, answer)

    def _insert(self, message: bytes, answer: Answer) -> None:
        entry = pb.InsertKeyValueRequest.FromString(message).kv
        self._store.put(entry.key, entry.value)
        answer(pb.Empty())

    def _look_up(self, message: bytes, answer: Answer) -> None:
        def read(value: bytes | None) -> None:
            entry = pb.KeyValue(key=key, value=value)
            answer(None if value is None else pb.GetKeyValueResponse(kv=entry))

        key = pb.GetKeyValueRequest.FromString(message).key
        self._store.get(key, read)

    def _close(self) -> None:
        self._server.close()
        while self._connections:
            with contextlib.suppress(AttributeError):  # A new connection has no transport yet.
                self._connections.pop().transport.abort()
