"""With this on its path, a role finds a libtpu, which `cpu_as_tpu.py` plays."""

import sys

__version__ = "0.0.0"


def get_library_path():
    if "byways.platforms.tpu.platform" in sys.modules and hasattr(
        sys.modules["byways.platforms.tpu.platform"], "jax"
    ):
        import cpu_as_tpu  # noqa: F401
    return __file__
