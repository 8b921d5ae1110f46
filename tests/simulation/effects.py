"""Models of what lies outside a worker: sidecar processes, and the storage of checkpoints."""

from collections import Counter
from concurrent.futures import Future

import numpy as np

from byways.base.errors import Code, refusal
from byways.worker.buffers import shards
from byways.worker.sidecar.child import CallFailure
from byways.worker.storage.jobs import FinalError
from simulation import threads
from simulation.devices import MODULUS

CHUNKS, COMMITTED = {}, set()


class Sidecar:
    """A function adds a number to each element. A method adds the count of its object's calls.

    A function's code is a number of its own, and its object's uid or 0. No sidecar may make the
    same call twice.
    """

    spent = False

    def __init__(self, python, where, host, *_):
        self._host, self._worker = host, threads.current().worker
        self.objects, self._counts = {}, Counter()

    def call(self, query, stream, function, code, buffers, notes):
        def run():
            if "save" in notes or "load" in notes:
                uid = notes.get("save") or notes["load"]
            elif uid := int(code.tobytes().split()[1]):
                self.objects[function] = uid
            if reason := dict(notes["lost"]).get(uid):
                return answer.set_result(CallFailure(Code.DATA_LOSS, f"object is lost: {reason}"))
            if "save" in notes:
                world.seen["object saved"] += 1
                return answer.set_result([b"%d" % self._counts[uid]])
            if "load" in notes:
                world.seen["object loaded"] += 1
                self._counts[uid] = int(buffers[0].tobytes())
                return answer.set_result([])
            self._counts[uid] += 1
            if not uid:
                world.effect("colocated call", code.tobytes(), self)
            step = self._counts[uid] if uid else world.added_by_functions
            results = ((buffer.view(np.int32) + step) % MODULUS for buffer in buffers)
            answer.set_result([result.tobytes() for result in results])

        world, answer = self._worker.world, Future()
        world.post((self, stream), self._worker, run)
        return answer

    def end(self, *_):
        pass

    drop = flush = release = hold_objects = end


class Saving:
    """Stands for `worker/storage/saving.py`. An array is one chunk."""

    @staticmethod
    def refuse_existing(transfer, writings):
        if any(writing.stored.name in COMMITTED for writing in writings):
            raise refusal("an array is there already", Code.ALREADY_EXISTS)

    @staticmethod
    def write_chunks(transfer, writings, blocks):
        if transfer.job.abandoned:
            raise FinalError(transfer.job.abandoned)
        for writing, block in zip(writings, blocks, strict=True):
            if writing.boxes:
                CHUNKS[writing.stored.name] = block.host_view(0).tobytes()

    @staticmethod
    def make_arrays(transfer, group):
        COMMITTED.update(written.stored.name for written in group)


class Arrays:
    """Stands for `worker/storage/arrays.py`."""

    @staticmethod
    def read_shards(transfer, readings):
        def read(stored):
            assert stored.name in COMMITTED, "a finished save has no metadata"
            shard = shards.empty(stored.shape, 4)
            shard[...] = np.frombuffer(CHUNKS[stored.name], shard.dtype).reshape(stored.shape)
            return shard

        return [{box: read(reading.stored) for box in reading.boxes} for reading in readings]
