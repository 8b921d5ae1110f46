"""The format in which the plugin sends the user's modules to a sidecar, ahead of a pickle."""

import marshal
import os
from importlib.machinery import ModuleSpec
from typing import NamedTuple

# An older sidecar reads this as a pickle that imports a module, so its error shows this advice.
_PREFIX = b"cbundle 1: the workers need the client's release of Byways\n_\n"
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_PACKAGE_FOLDERS = frozenset({"site-packages", "dist-packages"})


class Module(NamedTuple):
    """One of the user's Python modules, as the client sends it to a sidecar."""

    version: int
    """A number that rises when the client reloads this module, or one of its top-level imports."""
    file: str | None
    """The module's path on the client, or None for a namespace package."""
    folders: list[str] | None
    """The `__path__` of a package on the client, or None if the module is not a package."""
    source: bytes


class Bundle(NamedTuple):
    """The user's modules that the client sends along with one colocated function."""

    modules: dict[str, Module]
    versions: dict[str, tuple[int, bytes]]
    """The version and SHA-256 of each of the user's modules, even those not in `modules`."""


def pack(bundle: Bundle, pickled: bytes) -> bytes:
    modules = {name: tuple(module) for name, module in bundle.modules.items()}
    return _PREFIX + marshal.dumps((modules, bundle.versions, pickled))


def unpack(data: bytes) -> tuple[Bundle | None, bytes]:
    """Split `data` into its bundle and its pickle. A client without the plugin sends no bundle."""
    if not data.startswith(_PREFIX):
        return None, data
    modules, versions, pickled = marshal.loads(memoryview(data)[len(_PREFIX) :])
    return Bundle({name: Module(*fields) for name, fields in modules.items()}, versions), pickled


def is_installed(path: str) -> bool:
    return path.startswith(_STANDARD_LIBRARY) or not _PACKAGE_FOLDERS.isdisjoint(path.split(os.sep))


def source_file(spec: ModuleSpec) -> str | None:
    return spec.origin if spec.has_location and (spec.origin or "").endswith(".py") else None
