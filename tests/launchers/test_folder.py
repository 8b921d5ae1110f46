"""The stored files of a local, SSH or Slurm workload."""

import pytest

from byways import BywaysError
from byways.launch.local import folder
from byways.launch.local.size import Size


def test_each_stored_file_is_checked_against_its_own_format(monkeypatch):
    monkeypatch.setitem(folder._FORMATS, Size, 2)
    size = '{"format": %d, "slices": 1, "physical": {"0": [{"host": "a", "devices": 4}]}}'
    assert folder.decode(size % 2, Size, "size.json").physical[0][0].host == "a"
    with pytest.raises(BywaysError, match=r"size\.json: it is not in format 2"):
        folder.decode(size % 1, Size, "size.json")
    assert folder.decode('{"format": 1, "port": 7}', folder.State, "state.json").port == 7
    with pytest.raises(BywaysError, match=r"state\.json: it is not in format 1"):
        folder.decode('{"format": 2}', folder.State, "state.json")
