"""Asks the CUDA driver whether this process can still use its GPUs, which XLA does not say."""

import ctypes

_NOT_READY = 600


class Contexts:
    """The CUDA contexts that XLA's client has opened, one for each of the first `count` GPUs."""

    def __init__(self, count: int) -> None:
        self._cuda = ctypes.CDLL("libcuda.so.1")
        self._contexts = [ctypes.c_void_p() for _ in range(count)]
        for ordinal, context in enumerate(self._contexts):
            device = ctypes.c_int()
            self._cuda.cuDeviceGet(ctypes.byref(device), ordinal)
            self._cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)

    def sticky_error(self) -> str | None:
        """The name of a CUDA error, such as an illegal address, that only a restart clears."""
        for context in self._contexts:
            if not (status := self._cuda.cuCtxPushCurrent_v2(context)):
                status = self._cuda.cuStreamQuery(None)  # XLA queues nothing on the null stream.
                self._cuda.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))
            if status and status != _NOT_READY:
                name = ctypes.c_char_p()
                self._cuda.cuGetErrorName(status, ctypes.byref(name))
                return (name.value or b"CUDA error %d" % status).decode()
        return None
