"""Imports the `--preload` modules, which register FFI targets in a worker or a compiler."""

import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import psutil
import xxhash

from byways.base.errors import BywaysError


def preload(modules: Sequence[str]) -> None:
    """Import the `--preload` modules, by name or by path. Call this after loading the platform.

    The template process must not call this, since it forks and the modules may start threads.
    """
    for module in modules:
        try:
            if module.endswith(".py"):
                _import_file(Path(module))
            else:
                importlib.import_module(module)
        except (Exception, SystemExit) as error:
            raise BywaysError(
                f"cannot import --preload {module}: {type(error).__name__}: {error}. Name a module "
                "that is installed beside Byways, or a .py file, on the head and on every worker"
            ) from None


def loaded_files() -> set[Path]:
    """The files of this process's modules and shared libraries."""
    modules = (getattr(module, "__file__", None) for module in list(sys.modules.values()))
    libraries = (region.path for region in psutil.Process().memory_maps())
    return {path for name in (*modules, *libraries) if name and (path := Path(name)).is_file()}


def hash_files(paths: Iterable[Path]) -> str:
    """One hash of the contents of these files, which does not depend on their paths or order."""
    digests = []
    for path in paths:
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, xxhash.xxh3_128).digest())
    return xxhash.xxh3_128_hexdigest(b"".join(sorted(digests)))


def _import_file(path: Path) -> None:
    """Import a file by its path. As for a script, the modules beside it become importable."""
    sys.path.append(str(path.parent))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec is not None and spec.loader is not None
    if getattr(sys.modules.get(path.stem), "__file__", None) != spec.origin:
        module = importlib.util.module_from_spec(spec)
        sys.modules.setdefault(path.stem, module)
        spec.loader.exec_module(module)
