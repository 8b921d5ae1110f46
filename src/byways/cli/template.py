"""The template: a process that imports jax once, and forks local CPU workers and compilers.

The local launcher runs this module. It is not a subcommand of `byways`.
"""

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
    """Imports the modules that forked workers and compilers need, but makes no XLA client.

    XLA's flags stay unread too. Returns the function that each fork calls to set its variables for
    JAX and XLA.
    """
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # No role computes with NumPy's OpenBLAS.
    from byways.ifrt.versions import own_jaxlib
    from byways.platforms.xla import environment

    for module in _MODULES:
        importlib.import_module(module)
    own_jaxlib()
    return environment.apply


if __name__ == "__main__":
    template.serve(_load)
