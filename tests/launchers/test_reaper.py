import pytest

from byways.launch.kubernetes import reaper


class Jobs:
    """The head ends by itself after 100 looks."""

    def __init__(self, ended):
        self.ended, self.reasons, self.looks = set(ended), {}, 0

    def has_ended(self, name):
        self.looks += name == "head"
        return name in self.ended or (name == "head" and self.looks > 100)

    def end(self, name, reason):
        self.ended.add(name)
        self.reasons[name] = reason


@pytest.mark.parametrize(("lost", "ends_head"), [("", False), ("a", False), ("ab", True)])
def test_the_head_is_ended_only_when_too_few_slices_are_left(monkeypatch, lost, ends_head):
    monkeypatch.setattr(reaper, "_POLL_SECONDS", 0)
    jobs = Jobs(lost)
    reaper._watch(jobs, 2, "head", ["a", "b", "c"])
    assert ("too few slices are left: a, b" in jobs.reasons.get("head", "")) == ends_head
    assert jobs.reasons["c"] == "the head has ended"
