"""Tracks the user's own modules and their versions, and finds those that a function may import."""

import contextlib
import importlib.util
import itertools
import pkgutil
import sys
import threading
from importlib.machinery import ModuleSpec, PathFinder

from byways.base.errors import BywaysError
from byways.client.modules.bytecode import ANY_MODULE
from byways.client.modules.source import MAX_BYTES, Source, can_send, is_own, spec_of
from byways.platforms.sidecar import bundle


class Catalog:
    """The source and version of each of the user's own modules, for sending to sidecars."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._sources: dict[str, Source] = {}
        self._foreign: dict[str, ModuleSpec] = {}
        """The spec of each loaded module, by name, that is known not to be the user's own code."""
        self._reloaded: set[str] = set()
        """Installed modules that the program has reloaded, and so may have edited or upgraded."""
        self._newest: ModuleSpec | None = None
        self._version = 0

    def version(self) -> int:
        """A number that rises whenever the program reloads a module.

        This runs at every call of a colocated function, so it reads only new or changed modules.
        """
        with self._lock:
            for name, source in list(self._sources.items()):
                if source.was_reloaded():
                    self._read(name)
                elif source.was_patched() and (patched := self._read(name)):
                    patched.must_match = False
            self._read_new_modules()
            return self._version

    def bundle(self, roots: set[str]) -> bundle.Bundle:
        """A bundle of the modules named in `roots`, and of all that they may import."""
        with self._lock:
            self.version()
            needed = self._reach(roots | self._reloaded)
            return bundle.Bundle(
                {s.name: bundle.Module(s.version, s.file, s.folders, s.text) for s in needed},
                {s.name: (s.version, s.digest) for s in self._sources.values()},
            )

    def _read_new_modules(self) -> None:
        """Read the files of the modules that were imported or reloaded since the last call.

        Either puts a new spec at the end of `sys.modules`, so one comparison shows if there are
        any.
        """
        names = list(sys.modules)
        newest = next(filter(None, map(spec_of, reversed(names))))
        if newest is self._newest:
            return
        self._newest = newest
        for name in names:
            spec = spec_of(name)
            if spec is None or name in self._sources or self._foreign.get(name) is spec:
                continue
            if name in self._foreign and can_send(name, spec):
                self._reloaded.add(name)
                self._version += 1
            if not self._read(name):
                self._foreign[name] = spec

    def _reach(self, roots: set[str]) -> list[Source]:
        pending, size = set(roots), 0
        visited: dict[str, Source | None] = {}
        while pending:
            names = pending.pop().split(".")
            for name in itertools.accumulate(names, "{}.{}".format):  # Packages come first.
                if name in visited:
                    continue
                visited[name] = None
                if name.endswith(ANY_MODULE):
                    pending |= self._expand(name)
                    continue
                # A module that the program has not imported is sent as its file is now.
                source = self._sources.get(name) if name in sys.modules else self._read(name)
                if source:
                    visited[name], size = source, size + source.size
                    if size > MAX_BYTES:
                        raise _too_large([each for each in visited.values() if each])
                    pending |= self._imports(source)
        return [source for source in visited.values() if source]

    def _imports(self, source: Source) -> set[str]:
        try:
            return source.analyze()
        except BywaysError:
            source.loaded_spec = None  # The user may undo the edit, so the next try reads again.
            raise

    def _expand(self, pattern: str) -> set[str]:
        package = pattern.rpartition(".")[0]
        if not package:
            return {name for name, source in self._sources.items() if source.loaded_spec}
        return {f"{package}.{each.name}" for each in pkgutil.iter_modules(self._folders(package))}

    def _folders(self, package: str) -> list[str]:
        source = self._sources.get(package)
        return (source and source.folders) or []

    def _find(self, name: str) -> ModuleSpec | None:
        """A module's spec. Unlike `importlib.util.find_spec`, this imports no parent package."""
        if name in sys.modules:
            return spec_of(name)
        package, _, last = name.rpartition(".")
        if package:
            return PathFinder.find_spec(last, self._folders(package))
        return importlib.util.find_spec(name)

    def _read(self, name: str) -> Source | None:
        """Read and record the module's source. Returns None if sidecars do not need it sent."""
        spec, old, new = self._find(name), self._sources.pop(name, None), None
        if spec and (name in self._reloaded or is_own(name, spec)):
            with contextlib.suppress(OSError):  # The file is gone, or in an archive.
                new = self._sources[name] = Source(name, spec, self._version)
        if old and new and old.loaded_spec is None and old.digest == new.digest:
            # Sidecars may have imported this text before the program did, and they keep it.
            new.version, new.imports = old.version, old.imports
            new.top_level_imports = old.top_level_imports
        elif old:
            self._version += 1
            self._raise_version(name)
        return new

    def _raise_version(self, name: str) -> None:
        """Raise the version of a module and of its importers, which may hold its old functions."""
        pending = [name]
        while pending:
            changed = pending.pop()
            for source in self._sources.values():
                affected = source.name == changed or changed in source.top_level_imports
                if affected and source.version < self._version:
                    source.version = self._version
                    pending.append(source.name)


def _too_large(sources: list[Source]) -> BywaysError:
    largest = max(sources, key=lambda source: source.size)
    return BywaysError(
        f"this colocated function needs over {MAX_BYTES >> 20} MiB of your own modules, which is "
        f"the most that is sent with one. The largest is {largest.file}, with {largest.size:,} "
        "bytes. Move data out of the source, or install the package, without --editable, for both "
        "the client and the sidecar"
    )
