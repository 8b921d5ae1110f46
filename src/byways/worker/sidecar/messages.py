"""Messages between a worker and its sidecar.

A message is a nameless file in memory that holds buffers and then a JSON header. Its descriptor
crosses a packet socket. The kernel frees the file with its last user, so no crash can leak one.
"""

import ctypes
import json
import mmap
import os
import socket
import struct
import weakref
from collections.abc import Sequence
from typing import Any

MAPPED_BYTES = 1 << 20
"""The size from which a received buffer is memory-mapped instead of copied.

Smaller ones are copied, since a process may have only so many mappings.
"""

_PACKET = struct.Struct("<QQ")
_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]

Header = dict[str, Any]


def pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def send(sock: socket.socket, header: Header, buffers: Sequence[Any] = ()) -> None:
    """Send a message, from any thread. Buffers are flat bytes; a repeated one is written once."""
    file = os.memfd_create("byways-sidecar")
    try:
        extents: dict[int, tuple[int, int]] = {}
        end = 0
        for buffer in buffers:
            if id(buffer) not in extents:
                size = len(buffer)
                unit = mmap.PAGESIZE if size >= MAPPED_BYTES else 1  # A mapping needs whole pages.
                start = end + -end % unit
                _write(file, memoryview(buffer), start)
                extents[id(buffer)], end = (start, size), start + size + -size % unit
        text = json.dumps([header, [extents[id(buffer)] for buffer in buffers]]).encode()
        _write(file, memoryview(text), end)
        socket.send_fds(sock, [_PACKET.pack(end, len(text))], [file])
    finally:
        os.close(file)


def receive(sock: socket.socket) -> tuple[Header, list[memoryview]] | None:
    """The next message, or None once the other end has closed. The caller may keep the buffers."""
    try:
        packet, files, _, _ = socket.recv_fds(sock, _PACKET.size, 1)
    except ConnectionResetError:
        return None
    if not packet:
        return None
    if not files:
        raise OSError("a message came without its memory: too many files are open")
    try:
        header, extents = json.loads(bytes(_read(files[0], *_PACKET.unpack(packet))))
        taken = {extent: _take(files[0], *extent) for extent in set(map(tuple, extents))}
        return header, [taken[tuple(extent)] for extent in extents]
    finally:
        os.close(files[0])


def _write(file: int, data: memoryview, offset: int) -> None:
    while len(data):
        count = os.pwrite(file, data, offset)
        data, offset = data[count:], offset + count


def _read(file: int, offset: int, size: int) -> memoryview:
    data = rest = memoryview(bytearray(size))
    while len(rest):
        count = os.preadv(file, [rest], offset)
        if not count:
            raise OSError("a message is cut short")
        rest, offset = rest[count:], offset + count
    return data


def _take(file: int, offset: int, size: int) -> memoryview:
    # Python's own mmap would keep a file descriptor open for as long as each array lives.
    if size >= MAPPED_BYTES:
        access = mmap.PROT_READ | mmap.PROT_WRITE
        address = _libc.mmap(None, size, access, mmap.MAP_SHARED, file, offset)
        if address != -1:
            memory = (ctypes.c_ubyte * size).from_address(address)
            weakref.finalize(memory, _release, address, size, os.getpid()).atexit = False
            return memoryview(memory).cast("B")
    return _read(file, offset, size)


def _release(address: int, size: int, owner: int) -> None:
    """Unmap a buffer, and free its pages although the file lives on. A forked child only unmaps."""
    if os.getpid() == owner:
        _libc.madvise(address, size, mmap.MADV_REMOVE)
    _libc.munmap(address, size)
