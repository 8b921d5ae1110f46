"""Bugs to plant in `--resume`. Each returns the words of the check that must catch it."""

from byways.proxy.core.data.uploads import Uploads
from byways.proxy.core.recovery.recordings import Recordings
from byways.proxy.core.resume.journal import Journal
from byways.proxy.core.resume.record import Record
from byways.proxy.core.resume.recorder import Recorder
from simulation.bugs import wrap


def an_uploads_key_ignores_its_bytes(monkeypatch):
    wrap(monkeypatch, Uploads, "when_hashed", lambda _, self, handle, then: then(b"same"))
    return "value is wrong"


def a_callbacks_value_is_not_in_the_key(monkeypatch):
    wrap(monkeypatch, Recordings, "returned_by", lambda real, *run: ["some"] * bool(real(*run)))
    return "value is wrong"


def a_loaders_results_are_keyed_by_their_shape(monkeypatch):
    def hear_answer(real, self, op, answer):
        real(self, op, dict.fromkeys(answer, b"") if isinstance(answer, dict) else answer)

    wrap(monkeypatch, Recorder, "hear_answer", hear_answer)
    return "value is wrong"


def a_snapshot_does_not_wait_for_its_entries(monkeypatch):
    def take(real, self):
        tickets, self._open = self._open, {}
        taken, self._open = real(self), tickets
        return taken

    wrap(monkeypatch, Journal, "take", take)
    return "computed"


def a_callback_is_made_again_when_its_call_is_computed(monkeypatch):
    monkeypatch.setattr(Recordings, "mute", lambda *_: None)
    return "a callback was repeated"


def files_that_are_not_yet_in_the_manifest_are_swept(monkeypatch):
    def sweep(real, self):
        self._names_in_use = tuple
        real(self)

    wrap(monkeypatch, Record, "_sweep", sweep)
    return "missing|computed"


ALL = (
    an_uploads_key_ignores_its_bytes,
    a_callbacks_value_is_not_in_the_key,
    a_loaders_results_are_keyed_by_their_shape,
    a_snapshot_does_not_wait_for_its_entries,
    a_callback_is_made_again_when_its_call_is_computed,
    files_that_are_not_yet_in_the_manifest_are_swept,
)
