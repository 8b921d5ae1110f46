"""The stages of `byways check`. A stage leaves out the hosts that an earlier one found faulty."""

import socket
import tempfile
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from byways.base.errors import BywaysError
from byways.base.topology import plural
from byways.diagnosis.check import checkpoint, probes
from byways.diagnosis.check.figures import Figures, Host, Measure, find_slow, keep_best
from byways.diagnosis.check.trials import Trial, choose_pairs, plan_rounds, run_round
from byways.diagnosis.check.verdicts import explain_failure, explain_slowness
from byways.diagnosis.cluster import Status, name_of
from byways.diagnosis.findings import Finding, ok, warning

MIN_SIZE = 64 << 10
# A trial holds up to four arrays, and so uses at most an eighth of a device's free memory.
_SHARE_OF_FREE_MEMORY = 32
_THROUGH_THE_HEAD = 32 << 20
_REMEASUREMENTS = 3


def _fitting_size(status: Status, size: int) -> int:
    free = (
        (device["bytes_limit"] - device["bytes_in_use"]) // _SHARE_OF_FREE_MEMORY
        for worker in status["workers"]
        for device in worker["devices"]
        if device["bytes_limit"]
    )
    return max(MIN_SIZE, min([size, *free]))


class Inspection:
    """One run of `byways check`. `run` yields the findings, and fills in `figures`."""

    def __init__(self, ask: Callable[[], Status], size: int, timeout: float) -> None:
        self._ask, self._status, self._timeout = ask, ask(), timeout
        self._size = _fitting_size(self._status, size)
        self._hosts = [
            Host(name_of(w), w["hostname"], w["slice"], w["host"], tuple(d["id"] for d in devices))
            for w in self._status["workers"]
            if (devices := w["devices"])
        ]
        self._failed: list[Trial] = []
        self._faulty: set[Host] = set()
        self._sources: dict[Measure, Trial] = {}
        self.figures: Figures = {}

    def run(self, location: str | None) -> Iterator[Finding]:
        yield from self._each_host()
        yield from self._links()
        yield from self._collectives()
        yield from self._checkpoint(location or self._status["scratch"])
        yield from self._compare()

    @property
    def _healthy(self) -> list[Host]:
        return [host for host in self._hosts if host not in self._faulty]

    def _try(self, trials: Iterable[Trial]) -> Iterator[Finding]:
        for planned in plan_rounds(trials):
            members = [trial for trial in planned if self._faulty.isdisjoint(trial.hosts)]
            for trial, outcome in zip(members, run_round(members, self._timeout), strict=True):
                if isinstance(outcome, BaseException):
                    self._failed.append(trial)
                    if len(own := [host for host in trial.hosts if host.devices]) == 1:
                        self._faulty.update(own)
                    yield explain_failure(trial, outcome, self._timeout)
                else:
                    keep_best(self.figures, outcome)
                    self._sources |= dict.fromkeys(outcome, trial)

    def _stage(self, name: str, trials: list[Trial], success: str) -> Iterator[Finding]:
        before = len(self._failed)
        yield from self._try(trials)
        if trials and len(self._failed) == before:
            yield ok(name, success)

    def _each_host(self) -> Iterator[Finding]:
        hosts = self._hosts
        trials = [Trial(h.name, (h,), partial(probes.try_host, h, self._size)) for h in hosts]
        devices = plural(sum(len(host.devices) for host in hosts), "device")
        yield from self._stage("values", trials, f"arithmetic and donation are right on {devices}")

    def _links(self) -> Iterator[Finding]:
        head, hosts = Host("this client", self._status["proxy"]["hostname"]), self._healthy
        share = max(MIN_SIZE, min(self._size, _THROUGH_THE_HEAD // len(self._hosts)))
        trials = [
            Trial(
                f"the way to {host.name}",
                (head, host),
                partial(probes.try_head_link, head, host, share),
            )
            for host in hosts
        ] + [
            Trial(
                f"the link between {first.name} and {second.name}",
                (first, second),
                partial(probes.try_link, first, second, self._size),
            )
            for first, second in choose_pairs(hosts)
        ]
        success = f"arrays arrive intact, both ways, on {plural(len(trials), 'link')}"
        yield from self._stage("transfers", trials, success)

    def _collectives(self) -> Iterator[Finding]:
        """Tests collectives within and between slices, and yields the findings.

        A slice that failed an earlier test is left out, since a collective needs every link to
        work.
        """
        failed_slices = {host.slice for trial in self._failed for host in trial.hosts}
        hosts: dict[int | None, list[Host]] = defaultdict(list)
        devices: dict[int | None, list[int]] = defaultdict(list)
        for host in self._hosts:
            if host.slice not in failed_slices:
                hosts[host.slice].append(host)
                devices[host.slice] += host.devices

        def trial(subject: str, members: list[Host], groups: list[list[int]]) -> Trial:
            run = partial(probes.try_collectives, tuple(members), groups, self._size)
            return Trial(subject, tuple(members), run)

        trials = [
            trial(f"collectives in slice {index}", hosts[index], [ids])
            for index, ids in devices.items()
            if len(ids) > 1
        ]
        where = [f"within {plural(len(trials), 'slice')}"] * bool(trials)
        if len(devices) > 1:
            groups = [list(group) for group in zip(*devices.values(), strict=False)]
            everyone = [host for members in hosts.values() for host in members]
            trials.append(trial("collectives between slices", everyone, groups))
            where.append(f"between {len(devices)} slices")
        yield from self._stage("collectives", trials, f"five kinds are right {' and '.join(where)}")

    def _checkpoint(self, parent: str | None) -> Iterator[Finding]:
        if not (hosts := tuple(self._healthy)):
            return
        if parent is None and {host.machine for host in hosts} != {socket.gethostname()}:
            fix = "name a folder or bucket that all workers share, with --checkpoint"
            yield warning("checkpoint", "none was tried, since the cluster has no --scratch", fix)
            return
        parent = (parent or tempfile.gettempdir()).rstrip("/")
        location = f"{parent}/byways-check-{uuid.uuid4().hex[:12]}"
        ids = [device for host in hosts for device in host.devices]
        run = partial(checkpoint.try_checkpoint, ids, location, self._timeout)
        success = f"{plural(len(hosts), 'host')} saved an array under {parent}, and restored it"
        trial = Trial(f"a checkpoint under {parent}", hosts, run)
        yield from self._stage("checkpoint", [trial], success)
        try:
            removed = checkpoint.remove(location, self._timeout)
        except (BywaysError, OSError):
            removed = False
        if not removed and trial not in self._failed:
            text = f"this machine cannot remove {location}"
            yield warning("checkpoint", text, "delete it from a worker's host")

    def _compare(self) -> Iterator[Finding]:
        """Reports slow hosts and links, after measuring each suspect again on its own."""
        shared = bool(self._status["work"])
        for _ in range(_REMEASUREMENTS):
            for trial in dict.fromkeys(self._sources[m] for m in find_slow(self.figures)):
                if trial not in self._failed:
                    yield from self._try([trial])
        if slow := find_slow(self.figures):
            yield from explain_slowness(self.figures, slow, shared or self._others_are_busy())
        elif len(self._healthy) > 1:
            yield ok("speed", "no host or link is far slower than its peers")

    def _others_are_busy(self) -> bool:
        before = {client["address"]: client["requests"] for client in self._status["clients"]}
        return any(
            before.get(client["address"], client["requests"]) != client["requests"]
            for client in self._ask()["clients"]
        )
