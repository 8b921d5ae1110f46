"""How the SSH head counts a slice's restarts, with stand-ins for `ssh` and the clock."""

import io
from types import SimpleNamespace

import pytest

from byways import BywaysError
from byways.launch.local.folder import Folder
from byways.launch.local.size import Machine
from byways.launch.ssh import head
from byways.launch.ssh.machines import UNREACHABLE

RETRY = head._RETRY_SECONDS


class Slices:
    """Two slices of two workers, all running. Each slice may be restarted three times."""

    def __init__(self, folder):
        self.now, self.abandoned = 0.0, []
        workload = SimpleNamespace(max_slice_restarts=3)
        self.service = head._Machines(SimpleNamespace(folder=folder, workload=workload))
        self.service._workers = [
            head._Worker(index, host, Machine(f"m{index}{host}", 1), "cpu:2x1")
            for index in (0, 1)
            for host in (0, 1)
        ]

    def end(self, at, index, host, code=1, ready=True):
        self.now = at
        for worker in self.service._workers:
            if worker.ssh is None and worker.due <= at and worker.trouble != "it cannot be reached":
                worker.ssh = SimpleNamespace(stdin=io.BytesIO(), stdout=io.BytesIO())
        worker = self.service._workers[2 * index + host]
        worker.ssh.returncode = code
        self.service._ended(worker, ready)


@pytest.fixture
def slices(tmp_path, monkeypatch):
    slices = Slices(Folder(tmp_path))
    monkeypatch.setattr(head, "time", SimpleNamespace(monotonic=lambda: slices.now))
    monkeypatch.setattr(head, "abandon", lambda _, index, why: slices.abandoned.append(index))
    return slices


def test_workers_that_die_together_are_one_restart_of_their_own_slice(slices):
    for turn in range(3):
        for index, host in (0, 0), (1, 0), (0, 1):
            slices.end((2 * turn + host / 2) * RETRY, index, host)
    assert slices.service._restarts == {0: 3, 1: 3} and not slices.abandoned


def test_crashes_count_while_another_machine_is_unreachable(slices):
    slices.end(0, 0, 1, UNREACHABLE)
    for turn in range(4):
        assert not slices.abandoned
        slices.end(turn * RETRY, 0, 0)
    assert slices.abandoned == [0]


def test_a_worker_that_cannot_start_is_named_while_another_machine_is_unreachable(slices):
    slices.end(0, 0, 1, UNREACHABLE, ready=False)
    for turn in range(2):
        slices.end(turn * RETRY, 0, 0, ready=False)
    with pytest.raises(BywaysError, match="the worker on m00 cannot start"):
        slices.end(2 * RETRY, 0, 0, ready=False)


def test_workers_that_crash_in_turn_use_up_the_restarts(slices):
    for turn in range(7):
        assert not slices.abandoned
        slices.end(turn * 0.75 * RETRY, 0, turn % 2)
    assert slices.abandoned == [0]
