"""Bugs to plant in repair. Each returns the words of the check that must catch it."""

from byways.proxy.core.data.downloads import Downloads
from byways.proxy.core.ops.log import Log
from byways.proxy.core.recovery.copies import Holders
from byways.proxy.core.recovery.outages import Outages
from byways.proxy.core.recovery.snapshotter import Snapshotter
from simulation.bugs import wrap


def no_second_copy(monkeypatch):
    monkeypatch.setattr(Holders, "shortfall", lambda *_: [])
    return "one loss took both copies"


def another_arrays_copy_is_loaded(monkeypatch):
    def load(real, self, op, handle, shards):
        own = self.by_handle[handle].array
        alike = (h for h, each in self.by_handle.items() if each.array is own and h != handle)
        real(self, op, next(filter(self.can_load, alike), handle), shards)

    wrap(monkeypatch, Snapshotter, "load", load)
    return "a value is wrong|an error"


def a_fetch_is_not_taken_up_again(monkeypatch):
    monkeypatch.setattr(Downloads, "is_stranded", lambda *_: False)
    return "a call has not ended"


def old_copies_are_kept(monkeypatch):
    monkeypatch.setattr(Snapshotter, "release", lambda *_: None)
    return "a worker holds what was deleted"


def a_write_that_ends_late_stays(monkeypatch):
    monkeypatch.setattr(Outages, "sweep", lambda *_: None)
    return "the scratch location holds files"


def healthy_arrays_are_rebuilt_too(monkeypatch):
    def materialize(real, self, *arguments):
        self.absent |= self.needed_arrays()
        return real(self, *arguments)

    wrap(monkeypatch, Log, "materialize", materialize)
    return "slices that it never touched"


ALL = (
    no_second_copy,
    another_arrays_copy_is_loaded,
    a_fetch_is_not_taken_up_again,
    old_copies_are_kept,
    a_write_that_ends_late_stays,
    healthy_arrays_are_rebuilt_too,
)
