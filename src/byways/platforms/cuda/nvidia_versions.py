"""Checks that this host's NVIDIA driver and libraries are new enough for JAX's CUDA plugin."""

import importlib
from typing import Any

from jax._src.lib import cuda_versions

from byways.base.errors import BywaysError

SKIP_VARIABLE = "JAX_SKIP_CUDA_CONSTRAINTS_CHECK"
_FIRST_DRIVERS = {12: 525, 13: 580}


def check_versions() -> None:
    """Raise if the driver or a library is too old. A missing driver or GPU is left to XLA."""
    versions: Any = cuda_versions
    major = versions.cuda_runtime_build_version() // 1000
    try:
        driver = versions.cuda_driver_get_version()
        _check_driver(driver, major)
        if not versions.cuda_device_count():
            return
    except RuntimeError:
        return
    reinstall = (
        f"Run pip install --upgrade 'jax[cuda{major}]', and take other copies of NVIDIA's "
        f"libraries out of LD_LIBRARY_PATH. {SKIP_VARIABLE}=1 skips this check"
    )
    try:
        plugin = importlib.import_module(f"jax_plugins.xla_cuda{major}")
        plugin._check_cuda_versions(raise_on_first_error=True)
    except RuntimeError as error:
        cause = "; ".join(line.rstrip(".") for line in str(error).splitlines())
        raise BywaysError(f"JAX refuses this host's libraries: {cause}. {reinstall}") from None
    # JAX's check accepts an older cuDNN, with which XLA then fails to compile any program.
    found, wanted = versions.cudnn_get_version() // 100, versions.cudnn_build_version() // 100
    if found < wanted:
        raise BywaysError(
            f"this host has cuDNN {found // 100}.{found % 100}, and JAX needs "
            f"{wanted // 100}.{wanted % 100} or later. {reinstall}"
        )


def _check_driver(driver: int, major: int) -> None:
    """Raise if the driver supports only CUDA versions before `major`.

    `driver` is its CUDA version, as 1000 * major + 10 * minor, or 0 if there is no driver.
    """
    if 0 < driver // 1000 < major:
        first = f" to {_FIRST_DRIVERS[major]} or later" if major in _FIRST_DRIVERS else ""
        other = ", or install 'byways[cuda12]' in place of 'byways[cuda]'" * (driver // 1000 == 12)
        raise BywaysError(
            f"this host's NVIDIA driver supports CUDA {driver // 1000}.{driver % 1000 // 10}, "
            f"and JAX's plugin needs CUDA {major}. Upgrade the driver{first}{other}"
        )
