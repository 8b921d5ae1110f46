"""The key-value store through which XLA finds the other members of a gang.

XLA wants a gRPC server, and brings no credentials. So each formation gets one on a socket that
only this process can use, and its two methods are relayed to the proxy over our own link.
"""

import asyncio
import contextlib
import functools
import os
import secrets
import socket
import struct
import threading
from collections.abc import Callable

from byways.errors import Code, refusal
from byways.ifrt import ifrt_pb2 as pb
from byways.ifrt.grpc import Call, Connection

_MAX_ENTRY_BYTES = 64 << 20
_starting = threading.Lock()


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="rendezvous", daemon=True).start()
    return loop


def _is_own(call: Call) -> bool:
    sock = call.connection.transport.get_extra_info("socket")
    pid, _, _ = struct.unpack("3i", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(pid == os.getpid())


class Rendezvous:
    """Any thread may call the public methods."""

    def __init__(self, put: Callable[[str, bytes], None], get: Callable[[str], None]) -> None:
        self._put, self._get = put, get
        self._waiting: dict[str, list[Call]] = {}
        self._connections: list[Connection] = []
        name = f"byways-{secrets.token_hex(16)}"
        self.address = f"unix-abstract:{name}"
        with _starting:
            self._loop = _loop()
        starting = self._loop.create_unix_server(self._accept, f"\0{name}")
        self._server = asyncio.run_coroutine_threadsafe(starting, self._loop).result()

    def answer(self, key: str, value: bytes) -> None:
        self._loop.call_soon_threadsafe(self._answer, key, value)

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._close)

    def _accept(self) -> Connection:
        self._connections.append(Connection(self._serve))
        return self._connections[-1]

    def _serve(self, call: Call) -> None:
        if not _is_own(call):
            raise refusal("this socket belongs to another process", Code.PERMISSION_DENIED)
        if not self._server.is_serving():
            raise refusal("the gang was dissolved", Code.ABORTED)
        call.max_message = _MAX_ENTRY_BYTES
        match call.method.rpartition("/")[2]:
            case "InsertKeyValue":
                call.on_message = functools.partial(self._insert, call)
            case "GetKeyValue":
                call.on_message = functools.partial(self._look_up, call)
            case _:
                raise refusal(f"Byways does not serve {call.method}", Code.UNIMPLEMENTED)

    def _insert(self, call: Call, message: bytes) -> None:
        entry = pb.InsertKeyValueRequest.FromString(message).kv
        self._put(entry.key, entry.value)
        call.send(b"")
        call.finish()

    def _look_up(self, call: Call, message: bytes) -> None:
        key = pb.GetKeyValueRequest.FromString(message).key
        self._waiting.setdefault(key, []).append(call)
        self._get(key)

    def _answer(self, key: str, value: bytes) -> None:
        reply = pb.GetKeyValueResponse(kv=pb.KeyValue(key=key, value=value)).SerializeToString()
        for call in self._waiting.pop(key, ()):
            call.send(reply)
            call.finish()

    def _close(self) -> None:
        self._server.close()
        self._waiting.clear()
        while self._connections:
            with contextlib.suppress(AttributeError):  # Accepted, and not yet made.
                self._connections.pop().transport.abort()
