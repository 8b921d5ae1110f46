"""The proxy's logic with nothing around it: a compiler and a disk that live in memory."""

import errno
from collections import deque
from datetime import datetime

from byways.ifrt import ifrt_pb2 as pb
from byways.protocol.programs import Description, Signature, Slot
from byways.proxy.core.data.spill_buffer import MEMORY_BUDGET, SpillBuffer
from byways.proxy.core.proxy import Proxy
from byways.proxy.core.services.compiling import CompiledProgram


class ModelCompiler:
    """A module is the words `collective` and `donate`, or some of them."""

    def compile(self, client, source, callback):
        slot, donated = Slot("int32", (), None), (0,) * (b"donate" in source.module)
        signature = Signature("model", (slot,), (slot,), donated, b"collective" in source.module)
        metadata = pb.MetadataResponse().SerializeToString()
        callback(CompiledProgram(Description(signature, metadata, {}, b""), b"code", source.module))

    def aside(self, work, then):
        then(work())

    def forget(self, client):
        pass


class MemoryDisk:
    """Does one thing each time that `step` is called."""

    def __init__(self, capacity=1 << 62):
        self.capacity, self.files, self.queue = capacity, {}, deque()
        self.written = 0

    @property
    def used(self):
        return sum(map(len, self.files.values()))

    def append(self, file, parts, done):
        def write():
            data, room = b"".join(parts), self.capacity - self.used
            self.files.setdefault(file, bytearray()).extend(data[:room])
            self.written += len(data)
            done(OSError(errno.ENOSPC, "No space left on device") if len(data) > room else None)

        self.queue.append(write)

    def read(self, file, offset, size, done):
        self.queue.append(lambda: done(bytes(self.files[file][offset : offset + size])))

    def remove(self, file):
        self.queue.append(lambda: self.files.pop(file))

    def step(self):
        """Returns whether there was anything to do."""
        if busy := bool(self.queue):
            self.queue.popleft()()
        return busy


def offline_proxy(
    topology, policy, disk=None, budget=MEMORY_BUDGET, compiler=None, fanout=0, resume=None
):
    spill_buffer = SpillBuffer(disk or MemoryDisk(), budget)
    compiler = compiler or ModelCompiler()
    return Proxy(
        topology, policy, compiler, spill_buffer, lambda: None, datetime.now, fanout, resume=resume
    )
