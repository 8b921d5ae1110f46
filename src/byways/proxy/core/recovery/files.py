"""Where a client's snapshots go when they are written to storage."""

import itertools
import secrets
from collections.abc import Callable
from typing import Protocol

from byways.protocol import snapshots


class SnapshotFiles(Protocol):
    """A folder for snapshots' files: the client's own scratch folder, or that of `--resume`."""

    folder: str
    durable: bool
    """Whether the files are to outlive the proxy."""

    def new_name(self) -> str:
        """Returns a new prefix for one array's file names, for one attempt to write the files."""

    def erase(self, names: set[str]) -> None: ...

    def close(self) -> None:
        """Note that a client has left, and needs none of its files."""


class ScratchFiles:
    """One client's own folder in the scratch location."""

    durable = False

    def __init__(
        self,
        scratch: str | None,
        owner: str,
        erase: Callable[[str, set[str] | None], None],
        discard: Callable[[str], None],
    ) -> None:
        self.folder = f"{scratch}/{snapshots.FOLDER}/{owner}{secrets.token_hex(8)}"
        self._erase, self._discard = erase, discard
        self._numbers, self._is_used = itertools.count(), False

    def new_name(self) -> str:
        self._is_used = True
        return str(next(self._numbers))

    def erase(self, names: set[str]) -> None:
        self._erase(self.folder, names)

    def close(self) -> None:
        if self._is_used:
            self._discard(self.folder)
