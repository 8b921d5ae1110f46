"""The sidecar's importer. It prefers the modules that the client sent, and detects stale ones."""

import contextlib
import hashlib
import importlib.util
import linecache
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from byways.platforms.sidecar import bundle

_USE_THE_PLUGIN = (
    "Install byways beside the client's jax, and leave BYWAYS_PLUGIN unset: its plugin sends your "
    "modules with the function"
)
_NAME_IT = "Add an `import` statement for it to the function, and the client will send it"


class StaleModuleError(Exception):
    """A module from this host's disk may differ from the client's copy."""


class _File(NamedTuple):
    path: str
    stamp: tuple[int, int, int]
    digest: bytes


class Importer:
    """A finder for `sys.meta_path`, and the loader of the modules that were sent."""

    def __init__(self) -> None:
        self._versions: dict[str, tuple[int, bytes]] = {}
        self._sent: dict[str, bundle.Module] = {}
        self._imported: dict[str, ModuleType] = {}
        """The modules from the client that have been imported, in the order of their first import.

        A new version of a module runs in the same module object.
        """
        self._from_disk: dict[str, _File] = {}
        """The files of imported modules that the client did not send and that are not installed."""
        self._fix = _USE_THE_PLUGIN

    def add(self, new: bundle.Bundle) -> None:
        """Makes a function's modules importable, and reloads those that have a new version."""
        self._fix = _NAME_IT
        for name, entry in new.versions.items():
            self._versions[name] = max(entry, self._versions.get(name, entry))
            if name in self._sent and self._sent[name].version < entry[0]:
                del self._sent[name]
                sys.modules.pop(name, None)
        for name, module in new.modules.items():
            if name not in self._sent:
                self._sent[name] = module
                hidden = sys.modules.pop(name, None)  # This host's own module of that name.
                is_upgrade = bundle.is_installed(module.file or "")
                if (self._from_disk.pop(name, None) or is_upgrade) and hidden:
                    self._imported[name] = hidden
        # Unlike `importlib.reload`, importing runs each module after those that it imports.
        outdated = [n for n in list(self._imported) if n in new.modules and n not in sys.modules]
        for name in outdated:
            package, _, last = name.rpartition(".")
            owner = self._imported.get(package)
            if owner and vars(owner).get(last) is self._imported[name]:
                delattr(owner, last)  # Or `from package import last` would skip the import.
        for name in outdated:
            importlib.import_module(name)

    def check(self) -> None:
        """Raise if a module that was imported from disk is stale. This runs before each call."""
        for name in list(self._from_disk):
            if name in sys.modules:
                self._check_file(name)

    def advice(self, error: BaseException) -> str:
        """Advice to append to the traceback of a missing module. Empty for any other error."""
        if not isinstance(error, ModuleNotFoundError):
            return ""
        return (
            f"\nIf {error.name} is a package or an extension module, install it for "
            f"{sys.executable}, or set --sidecar-python. Is it a file of your own? {self._fix}."
        )

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: Any = None
    ) -> ModuleSpec | None:
        found = self._find_on_host(name, path, target)
        file, sent = bundle.source_file(found) if found else None, self._sent.get(name)
        # A namespace package from the client must not hide a real package on this host.
        if sent is None or (sent.file is None and file):
            if file and not bundle.is_installed(file) and os.path.exists(file):
                self._from_disk[name] = _read(file)
                self._check_file(name)
            return found
        # Data files and extension modules are beside this host's copy of a package, if it has one.
        folders = list(found.submodule_search_locations or ()) if found else []
        same_kind = bool(folders) == (sent.folders is not None)
        if not same_kind or name in sys.stdlib_module_names:
            file, folders = None, []
        spec = ModuleSpec(name, self, origin=file or sent.file)  # type: ignore[arg-type]
        spec.has_location = sent.file is not None
        if sent.folders is not None:
            spec.submodule_search_locations = list(dict.fromkeys(folders + sent.folders))
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        """Returns the object of the module's earlier version, or None for a first import.

        Reusing it lets live objects see the new globals, as after `importlib.reload`.
        """
        return self._imported.get(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        sent, is_first = self._sent[name], name not in self._imported
        self._imported[name] = module
        try:
            if sent.file is not None:
                code = compile(sent.source, sent.file, "exec", dont_inherit=True)
                # With no time in the entry, tracebacks never look for the file on this host.
                lines = [line + "\n" for line in self.get_source(name).split("\n")]
                linecache.cache[sent.file] = len(sent.source), None, lines, sent.file
                exec(code, vars(module))
        except BaseException:
            if is_first:  # The function may catch the error, so `add` must not retry the import.
                del self._imported[name]
            raise

    def get_source(self, name: str) -> str:
        # Unlike the compiler, the decoder finds a coding line only between line feeds.
        return importlib.util.decode_source(b"\n".join(self._sent[name].source.splitlines()))

    def get_data(self, path: str) -> bytes:
        """Reads a package's data file from this host's disk, for `pkgutil.get_data`."""
        return Path(path).read_bytes()

    def get_resource_reader(self, name: str) -> Any:
        """A reader of the files beside module `name` on this host, for `importlib.resources`."""
        file = getattr(sys.modules[name], "__file__", None)
        return file and SourceFileLoader(name, file).get_resource_reader(name)

    def _find_on_host(
        self, name: str, path: Sequence[str] | None, target: Any
    ) -> ModuleSpec | None:
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                return spec
        return None

    def _check_file(self, name: str) -> None:
        """Raise if the file from which module `name` was imported differs from the client's copy.

        If the client sent no hash for it, raise if the file has changed since the import.
        """
        if (file := self._from_disk.get(name)) is None:
            return
        if name in self._versions:
            if self._versions[name][1] != file.digest:
                raise self._stale(name, f"{file.path} is not what the client has")
            return
        with contextlib.suppress(OSError):  # A file that is gone has no newer version.
            if _stamp(file.path) != file.stamp:
                if (now := _read(file.path)).digest != file.digest:
                    raise self._stale(name, f"{file.path} has changed since it was imported here")
                self._from_disk[name] = now

    def _stale(self, name: str, problem: str) -> StaleModuleError:
        fix = f"{self._fix}. Or start the client again, with the same file on every host"
        return StaleModuleError(f"the module {name} may be out of date: {problem}. {fix}")


def _stamp(path: str) -> tuple[int, int, int]:
    status = os.stat(path)
    return status.st_ctime_ns, status.st_size, status.st_ino


def _read(path: str) -> _File:
    return _File(path, _stamp(path), hashlib.sha256(Path(path).read_bytes()).digest())
