"""Has one worker compile and tune a program, and shares that build with all similar workers.

The first worker that volunteers makes the build, and the others wait for it. By then the volunteer
has its devices to itself and waits for nobody, so waiting for it cannot deadlock.
"""

import logging
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from byways.protocol.builds import BuildAnswer, SeekBuild, ShareBuild
from byways.proxy.core.cluster.fleet import HostSlot

logger = logging.getLogger(__name__)

MEMORY_BYTES = 256 << 20


class Scratch(Protocol):
    """Stores compiled and tuned GPU programs in files. Its methods call `then` even on failure."""

    def find_build(self, key: str, then: Callable[[bytes], None]) -> None:
        """Call `then` with the executable stored under `key`, or with empty bytes if none is."""

    def keep_build(self, key: str, executable: bytes, then: Callable[[bytes], None]) -> None: ...


@dataclass(slots=True)
class _Search:
    seekers: list[tuple[HostSlot, SeekBuild]] = field(default_factory=list)
    maker: HostSlot | None = None
    """The worker that is compiling the program, or None while storage is searched for a copy."""


class Builds:
    """Caches compiled and tuned GPU programs, and tracks the workers that compile or await one."""

    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        self._searches: dict[str, _Search] = {}
        self._recent: OrderedDict[str, bytes] = OrderedDict()
        self._bytes = 0

    def seek(self, host_slot: HostSlot, request: SeekBuild) -> None:
        key = request.key
        if key in self._recent:
            self._recent.move_to_end(key)
            _answer(host_slot, request.ticket, self._recent[key])
        elif key in self._searches:
            self._searches[key].seekers.append((host_slot, request))
        else:
            search = self._searches[key] = _Search([(host_slot, request)])
            self._scratch.find_build(key, lambda found: self._scratch_answered(key, search, found))

    def share(self, host_slot: HostSlot, share: ShareBuild, executable: bytes) -> None:
        """Pass a worker's build to the workers that wait for it, and store it.

        Empty bytes mean that the build failed. The waiting workers then compile for themselves, so
        that all of them fail together.
        """
        self._settle(share.key, executable)
        if not executable:
            return _answer(host_slot, share.ticket)
        logger.info("program %s: tuned on %s, for all like it", share.name, host_slot.name)
        # Store the build before answering, since the cluster may stop as soon as the program ends.
        self._scratch.keep_build(share.key, executable, lambda _: _answer(host_slot, share.ticket))

    def forget_lost(self) -> None:
        for key, search in list(self._searches.items()):
            if search.maker is not None and search.maker.lost:
                self._appoint(key, search)

    def _scratch_answered(self, key: str, search: _Search, executable: bytes) -> None:
        if self._searches.get(key) is search:
            self._settle(key, executable) if executable else self._appoint(key, search)

    def _appoint(self, key: str, search: _Search) -> None:
        for host_slot, request in search.seekers:
            if request.volunteer and not host_slot.lost:
                search.seekers.remove((host_slot, request))
                search.maker = host_slot
                return _answer(host_slot, request.ticket)
        self._settle(key, b"")

    def _settle(self, key: str, executable: bytes) -> None:
        if executable:
            self._bytes += len(executable) - len(self._recent.pop(key, b""))
            self._recent[key] = executable
            while self._bytes > MEMORY_BYTES and len(self._recent) > 1:
                self._bytes -= len(self._recent.popitem(last=False)[1])
        for host_slot, request in self._searches.pop(key, _Search()).seekers:
            _answer(host_slot, request.ticket, executable)


def _answer(host_slot: HostSlot, ticket: int, executable: bytes = b"") -> None:
    if host_slot.wire is not None and not host_slot.lost:
        host_slot.wire.carry(BuildAnswer(ticket), executable)
