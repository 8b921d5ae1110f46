"""Issues the ops that wait for arrays, and those that hash or fetch them."""

from byways.base.errors import Failure
from byways.protocol import instructions as ins
from byways.protocol import reports, snapshots
from byways.proxy.core.cluster.fleet import HostSlot
from byways.proxy.core.cluster.queries import Listener
from byways.proxy.core.cluster.workers import Workers
from byways.proxy.core.data.downloads import Downloads, Staged
from byways.proxy.core.dispatch.prefetch import Prefetcher
from byways.proxy.core.ops.log import Log
from byways.proxy.core.ops.ops import Await, Fetch, Hash
from byways.proxy.core.ops.reply_queue import ReplyQueue

_OUTDATED = Failure.data_loss("a slice was lost while its arrays were being hashed")


def _joined(answers: dict[int, reports.Hashed | Failure]) -> dict[int, bytes] | Failure:
    digests: dict[int, bytes] = {}
    for _, answer in sorted(answers.items()):
        if isinstance(answer, Failure):
            return answer
        for handle, digest in answer.digests.items():
            digests[handle] = digests.get(handle, b"") + digest
    return digests


class Reads:
    """Sends one client's `Await`, `Hash` and `Fetch` ops to workers, and handles the answers."""

    def __init__(
        self,
        workers: Workers,
        log: Log,
        reply_queue: ReplyQueue,
        downloads: Downloads,
        prefetcher: Prefetcher,
    ) -> None:
        self._log, self._prefetcher = log, prefetcher
        self._workers, self._reply_queue, self._downloads = workers, reply_queue, downloads

    def wait(self, op: Await) -> None:
        workers = self._workers
        self._log.begin(op)
        if len(op.handles) == 1:
            ((device_list, handles),) = op.handles.items()
            query = workers.ask(host_slots := workers.host_slots_of(device_list), op, self._ready)
            return workers.post(host_slots, ins.Await(workers.session, query, handles))
        by_host_slot: dict[HostSlot, list[int]] = {}
        for device_list, handles in op.handles.items():
            for host_slot in workers.host_slots_of(device_list):
                by_host_slot.setdefault(host_slot, []).extend(handles)
        if not by_host_slot:
            return self._ready(op, None)
        query = workers.ask(by_host_slot, op, self._ready)
        for host_slot, handles in by_host_slot.items():
            workers.post([host_slot], ins.Await(workers.session, query, handles))

    def _ready(self, op: Await, answer: reports.Done | Failure | None) -> None:
        if self._log.breaks(op, answer):
            return
        self._log.finish(op)
        failure = answer.met_by(op.program) if isinstance(answer, Failure) else None
        self._reply_queue.settle(op.waiter, failure)

    def hash(self, op: Hash) -> None:
        """Have the workers hash the shards that the op lists.

        `Log.on_answer` then gets a failure, or a map from each array's handle to its shards'
        hashes, concatenated.
        """
        workers, answers = self._workers, dict[int, reports.Hashed | Failure]()
        self._log.begin(op)

        def answered(host: int, answer: reports.Hashed | Failure) -> None:
            answers[host] = answer
            if len(answers) == len(op.shards):
                # A hash from a lost host is void: repair may make the array with other bytes.
                is_outdated = any(host_slot.lost for host_slot in asked)
                if not self._log.breaks(op, _OUTDATED if is_outdated else _joined(answers)):
                    self._log.finish(op)

        asked = list(map(workers.host_slot, op.shards))
        for (host, shards), host_slot in zip(op.shards.items(), asked, strict=True):
            query = workers.ask([host_slot], host, answered)
            workers.post([host_slot], snapshots.Hash(workers.session, query, shards))

    def fetch(self, op: Fetch) -> None:
        self._log.begin(op)
        if not (op.staged and self._downloads.has_staged(op)):
            self._downloads.expect(op.buffer, op.waiter)
            if not self._prefetcher.serve(op, self._fetched):
                self._ask_for(op, self._fetched)
        elif self._downloads.is_stranded(op.buffer):
            self._ask_for(op, self._fetched_again)
        else:
            self._log.finish(op)

    def cancel_fetch(self, op: Fetch, error: Failure) -> None:
        if self._downloads.has_staged(op):
            self._downloads.restage(op.buffer, error)
        else:
            self._downloads.offer(op.buffer, op.waiter, error)

    def _ask_for(self, op: Fetch, listener: Listener) -> None:
        workers, host_slot = self._workers, self._workers.host_slot(op.device_list.host_of[0])
        query = workers.ask([host_slot], op, listener)
        fetch = ins.Fetch(workers.session, query, op.handle, op.strides, op.staged, op.position)
        workers.post([host_slot], fetch)

    def _fetched(self, op: Fetch, answer: reports.Fetched | Failure) -> None:
        if self._log.breaks(op, answer):
            return self._unstage(op) if op.staged else None
        outcome: bytes | Staged | Failure
        if isinstance(answer, Failure):
            outcome = answer.met_by(op.program)
        elif answer.data is None:
            host_slot = self._workers.host_slot(op.device_list.host_of[0])
            outcome = Staged(op, host_slot, op.staged, answer.size)
        else:
            outcome = answer.data
        if type(outcome) is bytes and self._downloads.on_bytes is not None:
            self._downloads.on_bytes(op, outcome, len(outcome))
        if not (type(outcome) is Staged and outcome.size):
            self._log.finish(op)
        if op.staged and type(outcome) is not Staged:
            self._unstage(op)
        self._downloads.offer(op.buffer, op.waiter, outcome)

    def _fetched_again(self, op: Fetch, answer: reports.Fetched | Failure) -> None:
        host_slot = self._workers.host_slot(op.device_list.host_of[0])
        outcome = answer if isinstance(answer, Failure) else host_slot
        if self._log.breaks(op, answer) or not self._downloads.restage(op.buffer, outcome):
            self._unstage(op)

    def _unstage(self, op: Fetch) -> None:
        workers, host_slot = self._workers, self._workers.host_slot(op.device_list.host_of[0])
        workers.post_later([host_slot], ins.Free(workers.session, [op.staged]))
