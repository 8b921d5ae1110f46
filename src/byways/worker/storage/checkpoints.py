"""Saving and restoring this host's shards, on threads of their own, while programs go on."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from byways.base.errors import Failure, refusal
from byways.base.stores import failure_of
from byways.ifrt.dtypes import BY_NAME
from byways.ifrt.sharding import box_shape
from byways.platforms import Shard
from byways.protocol import storage
from byways.protocol.reports import Checksums, Confirmed, Done
from byways.worker.buffers.blocks import Block, when_all_done
from byways.worker.buffers.shards import checksum
from byways.worker.host import Host
from byways.worker.storage import arrays, safetensors, saving
from byways.worker.storage.jobs import FinalError, Job, Transfer
from byways.worker.thread_pools import ThreadPools
from byways.worker.transfer.reading import host_copy

_HASHERS = 16
_JOBS = 8


class Checkpoints:
    """One session's saves and restores. Handlers run on the dispatch thread, and never wait."""

    def __init__(self, host: Host, thread_pools: ThreadPools, blocks: dict[int, Block]) -> None:
        self._host, self._thread_pools, self._blocks = host, thread_pools, blocks
        self._pool = thread_pools.pool("checkpoint", _JOBS)
        self._jobs: dict[int, Job] = {}
        self.handlers: dict[type, Callable[[Any], None]] = {
            storage.Save: self._save,
            storage.Commit: self._commit,
            storage.Restore: self._restore,
            storage.Abandon: self._abandon,
        }

    def under_way(self) -> list[int]:
        return list(self._jobs)

    def close(self, error: Failure) -> None:
        for job in list(self._jobs.values()):
            job.abandoned = error

    def _abandon(self, instruction: storage.Abandon) -> None:
        if job := self._jobs.get(instruction.job):
            job.abandoned = instruction.error

    def _run(
        self,
        query: int,
        verb: str,
        work: Callable[[Transfer], None],
        results: Iterable[Block] = (),
    ) -> None:
        transfer, failure = Transfer(self._jobs[query], verb, self._host.name), None
        try:
            work(transfer)
            transfer.drain()
        except Exception as error:
            failure = failure_of(error, f"{self._host.name} could not {verb} arrays")
            transfer.stop()
            for block in results:
                if not block.done:
                    block.fail(failure)
        self._finish(query, failure)

    def _finish(self, query: int, failure: Failure | None) -> None:
        del self._jobs[query]
        self._host.report(Done(query, failure) if failure else Confirmed(query))

    def _save(self, instruction: storage.Save) -> None:
        self._jobs[instruction.query] = Job()
        # Views, taken the moment that each array is ready, make a later donation copy it.
        snapshots = [
            host_copy(self._blocks[writing.handle], list(writing.boxes), self._thread_pools)
            for writing in instruction.arrays
        ]

        def work(transfer: Transfer) -> None:
            if not instruction.resumed:
                saving.refuse_existing(transfer, instruction.arrays)
            saving.write_chunks(transfer, instruction.arrays, snapshots)

        def ready(error: Failure | None) -> None:
            if error is not None:
                return self._finish(instruction.query, error)
            self._pool.submit(self._run, instruction.query, "save", work)

        when_all_done(snapshots, ready, self._thread_pools.fail)

    def _commit(self, instruction: storage.Commit) -> None:
        def work(transfer: Transfer) -> None:
            groups = defaultdict(list)
            for written in instruction.arrays:
                groups[written.stored.location].append(written)
            for group in groups.values():
                saving.make_arrays(transfer, group)

        self._jobs[instruction.query] = Job()
        self._pool.submit(self._run, instruction.query, "save", work)

    def _restore(self, instruction: storage.Restore) -> None:
        self._jobs[instruction.query] = Job()
        readings, results = instruction.arrays, []
        for reading in readings:
            itemsize = BY_NAME[reading.stored.dtype].itemsize
            block = Block([math.prod(box_shape(box)) * itemsize for box in reading.boxes])
            block.roots = [(reading.handle, reading.boxes.index(box)) for box in reading.boxes]
            self._blocks[reading.handle] = block
            results.append(block)

        def work(transfer: Transfer) -> None:
            format_ = safetensors if any(r.stored.fingerprint for r in readings) else arrays
            made = zip(readings, format_.read_shards(transfer, readings), strict=True)
            values = [[shards[box] for box in reading.boxes] for reading, shards in made]
            if instruction.op or instruction.expected is not None:
                self._check(instruction, values)
            for block, shards in zip(results, values, strict=True):
                block.fill(shards)

        def work_again(transfer: Transfer) -> None:
            try:
                work(transfer)
            except Exception as error:
                cause = failure_of(error, "reading it again failed").message
                text = f"a restored array cannot be rebuilt from its checkpoint: {cause}"
                raise FinalError(Failure.data_loss(text)) from None

        chosen = work if instruction.expected is None else work_again
        self._pool.submit(self._run, instruction.query, "restore", chosen, results)

    def _check(self, instruction: storage.Restore, values: list[list[Shard]]) -> None:
        """Send the proxy the checksums of restored arrays.

        If the restore is being repeated after a loss, raise instead if they differ from the first
        time's.
        """
        with ThreadPoolExecutor(_HASHERS, "checksum") as threads:
            found = list(zip(instruction.arrays, threads.map(checksum, values), strict=True))
        if instruction.expected is None:
            by_handle = {reading.handle: value for reading, value in found}
            return self._host.report(Checksums(instruction.session, instruction.op, by_handle))
        for reading, value in found:
            if instruction.expected.get(reading.handle) != value:
                raise refusal(f"{reading.stored.location}/{reading.stored.name} has changed since")
