"""Uninitialized buffers to receive bytes into."""

import ctypes
from collections.abc import Callable

_from_bytes: Callable[[None, int], bytearray] = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t
)(("PyByteArray_FromStringAndSize", ctypes.pythonapi))


def unfilled(size: int) -> bytearray:
    """Allocate a bytearray of `size` bytes without zeroing it, for the caller to overwrite.

    Zeroing would cost a tenth of the proxy's work in a transfer.
    """
    return _from_bytes(None, size)
