"""Turns on the client plugin's features, which are patches to JAX, for a new connection.

A feature that cannot work with this jax or this proxy logs a warning and stays off.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any

import jax

from byways.base.version import __version__
from byways.client import interrupting
from byways.client.channel import Channel
from byways.client.internals import (
    backends,
    callbacks,
    colocated,
    fetches,
    host_devices,
    keras,
    memory,
    meshes,
    orbax,
    partitioning,
    profiles,
    trees,
    uploads,
)
from byways.client.switch import SWITCH_VARIABLE
from byways.ifrt.versions import OLDEST_JAX, if_untested

logger = logging.getLogger(__name__)


# Each feature's name, what installs it, and whether it needs the channel.
# The patch for host callbacks wraps JAX's fetch in a time limit, so it must come after the patch
# that replaces the fetch.
_FEATURES: list[tuple[str, Callable[[], None], bool]] = [
    ("fetches on the plugin's own connections", fetches.patch_fetches, False),
    ("host callbacks", callbacks.patch_callbacks, True),
    ("memory statistics", memory.patch_memory_stats, True),
    ("safe uploads of NumPy arrays", uploads.patch_uploads, False),
    ("packed uploads and fetches", trees.patch_transfers, False),
    ("profiles in local folders", profiles.patch_profiler, False),
    ("custom partitioners", partitioning.patch_partitioning, False),
    ("hints in notebooks", interrupting.advise_in_notebooks, False),
    ("your own modules in colocated Python", colocated.patch_colocated_python, False),
    ("meshes over several slices", meshes.patch_make_mesh, False),
    ("calls that mix the client's CPU with the workers'", host_devices.patch_host_devices, False),
    ("Keras's meshes", keras.patch_keras, False),
    ("checkpoints through any of Orbax's handlers", orbax.patch_orbax, False),
]
_installed: set[str] = set()
_off: set[str] = set()


def turn_on(backend: Any, channel: Channel | None) -> None:
    backends.channels[backend] = channel
    _mention_untested()
    for name, install, needs_channel in _FEATURES:
        if name not in _off and (reason := _obstacle(name, install, needs_channel and not channel)):
            _off.add(name)
            logger.warning("byways: %s are off, because %s", name, reason)
    if channel is not None and "host callbacks" in _installed:
        callbacks.add_backends(backend)


@functools.cache
def _mention_untested() -> None:
    """Warn once about an untested jax, in which a private name may have changed its meaning."""
    if note := if_untested():
        logger.warning("byways: should anything fail, %s, or set %s=0", note, SWITCH_VARIABLE)


def _obstacle(name: str, install: Callable[[], None], lacks_channel: bool) -> str | None:
    if lacks_channel:
        return f"the proxy is of another Byways release than {__version__}. Install the same here"
    if jax.__version_info__[:3] < OLDEST_JAX:
        oldest = ".".join(map(str, OLDEST_JAX))
        return f"this Byways needs jax {oldest} or later, and not {jax.__version__}"
    if name not in _installed:
        try:
            install()
        except (AttributeError, ImportError, KeyError, TypeError) as error:
            cause = if_untested() or f"this jax is not built as {jax.__version__} was released"
            return f"of {error!r}: {cause}"
        _installed.add(name)
    return None
