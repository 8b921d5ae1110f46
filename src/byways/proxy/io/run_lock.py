"""Lets one proxy at a time use a `--resume` location, on any file system or bucket.

Each proxy writes a lock file of its own and then reads the others, so of two that start together at
least one sees the other. The holder rewrites its file every few seconds. A holder on this machine
is checked by its pid. One on another machine counts as dead once its file has not changed for a
while.
"""

import itertools
import logging
import os
import secrets
import socket
import time
from collections.abc import Callable

import msgspec

from byways.base.errors import BywaysError
from byways.base.stores import Store
from byways.proxy.io import liveness

logger = logging.getLogger(__name__)

RENEW_SECONDS = 2.0
_DEAD_SECONDS = 10.0
_POLL_SECONDS = 0.5


class _Holder(msgspec.Struct, frozen=True):
    hostname: str
    machine: str
    pid: int
    started: int
    """When the process began, in the kernel's ticks."""
    renewals: int = 0


class RunLock:
    """This proxy's lock on the `--resume` location."""

    def __init__(self, store: Store, location: str) -> None:
        self._store, self._location = store, location
        self._name, self._renewals = f"{secrets.token_hex(8)}.lock", itertools.count()
        self._own = _Holder(
            socket.gethostname(),
            liveness.machine(),
            os.getpid(),
            liveness.start_of(os.getpid()) or 0,
        )
        self.is_held = False

    def hold(self, unless: Callable[[], bool] = bool) -> None:
        """Take the lock, or renew it. Raises `BywaysError` if another proxy has it.

        Taking the lock also fails if `unless()` is true once this proxy's lock file is written.
        """
        if self.is_held:
            self.require()
            return self._write()
        self._refuse_if_taken()  # Before any write, so that a refused run leaves no trace.
        self._write()
        try:
            self._refuse_if_taken()
            if unless():
                raise BywaysError(f"another run has changed {self._location}")
        except Exception:
            self.release()
            raise
        self.is_held = True

    def require(self) -> None:
        if not self.is_held:
            raise BywaysError(
                "its lock could not be taken, since the disk was full. Make room there"
            )
        if self._store.read(self._name) is None:
            raise BywaysError("it was deleted, or another run has taken it over")

    def release(self) -> None:
        self._store.delete(self._name)

    def _write(self) -> None:
        holder = msgspec.structs.replace(self._own, renewals=next(self._renewals))
        self._store.write(self._name, msgspec.json.encode(holder))

    def _rivals(self) -> dict[str, _Holder | None]:
        """Read the other proxies' lock files, by file name. A damaged file gives None."""
        rivals: dict[str, _Holder | None] = {}
        for name in self._store.keys():  # noqa: SIM118
            if (
                name.endswith(".lock")
                and name != self._name
                and (data := self._store.read(name)) is not None
            ):
                try:
                    rivals[name] = msgspec.json.decode(data, type=_Holder)
                except msgspec.DecodeError:
                    rivals[name] = None
        return rivals

    def _refuse_if_taken(self) -> None:
        first, remote = self._rivals(), set()
        for name, rival in first.items():
            if rival is not None and rival.machine != self._own.machine:
                logger.info("waiting to see whether the run on %s still lives", rival.hostname)
                remote.add(name)
            elif rival is not None and liveness.start_of(rival.pid) == rival.started:
                raise self._refusal(rival)
        deadline = time.monotonic() + _DEAD_SECONDS
        while remote and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            now = self._rivals()
            remote &= now.keys()
            for name in remote:
                if (rival := now[name]) is not None and rival != first[name]:
                    raise self._refusal(rival)
        for name in first:
            self._store.delete(name)

    def _refusal(self, rival: _Holder) -> BywaysError:
        return BywaysError(
            f"--resume {self._location} is in use by the run of process {rival.pid} on "
            f"{rival.hostname}: end that run, or give this one another location"
        )
