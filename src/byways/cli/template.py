"""The template: the process from which local CPU workers and compilers fork. It is no command."""

import importlib
import os
from collections.abc import Callable

from byways.base import template

_MODULES = (
    "byways.cli.worker",
    "byways.platforms.cpu.platform",
    "byways.compiler.cache",
    "byways.platforms.remedies",
    "byways.platforms.xla.sources",
)


def _load() -> Callable[[], None]:
    """Imports what the forks need, without making an XLA client or having XLA read its flags."""
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # No role computes with NumPy's OpenBLAS.
    from byways.ifrt.versions import own_jaxlib
    from byways.platforms.xla import environment

    for module in _MODULES:
        importlib.import_module(module)
    own_jaxlib()
    return environment.apply


if __name__ == "__main__":
    template.serve(_load)
