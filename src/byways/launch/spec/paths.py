"""Checks and resolves the settings that name files, modules or folders."""

import os
import shutil
from collections.abc import Sequence

from byways.base.errors import BywaysError, FailureError
from byways.base.locations import read_location
from byways.base.paths import absolute


def read_shared(flag: str, location: str | os.PathLike[str]) -> str:
    """Checks the value of `--scratch` or `--resume`, and makes a relative path absolute."""
    try:
        return read_location(absolute(location))
    except FailureError as error:
        raise BywaysError(f"{flag}: {error}") from None


def find_interpreter(python: str | os.PathLike[str]) -> str:
    """The absolute path of `python`. Symlinks stay, since a virtual environment relies on one."""
    found = shutil.which(os.path.expanduser(python))
    if found is None:
        raise BywaysError(
            f"--sidecar-python {os.fspath(python)!r} is not a program on this host: name the "
            "interpreter itself, as in /opt/venv/bin/python"
        )
    return os.path.abspath(found)


def read_modules(given: Sequence[str | os.PathLike[str]] | os.PathLike[str]) -> tuple[str, ...]:
    """Checks that each value of `--preload` is a module's name or a .py file."""
    items = [given] if isinstance(given, str | os.PathLike) else given
    modules = tuple(os.fspath(item) for item in items)
    for module in modules:
        if not (module.endswith(".py") or all(map(str.isidentifier, module.split(".")))):
            raise BywaysError(
                f"--preload {module!r} is neither a module's name nor a .py file. Give the flag "
                "once for each, and load a shared library from such a module"
            )
    return modules


def find_modules(modules: Sequence[str]) -> tuple[str, ...]:
    def find(file: str) -> str:
        if not os.path.isfile(path := absolute(file)):
            raise BywaysError(f"--preload {file!r} is not a file on this host")
        return path

    return tuple(find(module) if module.endswith(".py") else module for module in modules)
