"""Builds the compiler's settings, for `byways proxy` and `byways compile`."""

import logging
import os
import re

from byways.base.libtpu import is_libtpu_flag
from byways.base.sizes import parse_size
from byways.launch.spec.cluster import ClusterSpec
from byways.protocol.hardware import CPU, TPU
from byways.protocol.programs import DEFAULT_CACHE_BYTES, Settings

logger = logging.getLogger(__name__)

_LIBTPU = "LIBTPU_INIT_ARGS"
_WORD = re.compile(r"""(?:"(?:\\.|[^"\\])*"|'[^']*'|\S)+""")
# With fused operations, XLA's CPU library allocates temporaries that it does not report.
_NO_HIDDEN_TEMPORARIES = "--xla_cpu_experimental_ynn_fusion_type=individual_dot"


def _quoted(flag: str) -> str:
    """Quotes a flag's value as `XLA_FLAGS` requires."""
    name, _, value = flag.partition("=")
    escaped = value.replace("\\", "\\\\").replace('"', '\\"')
    return f'{name}="{escaped}"' if re.search(r"""[\s"'\\]""", value) else flag


def settings(spec: ClusterSpec) -> Settings:
    flags = [*_WORD.findall(os.environ.get("XLA_FLAGS", "")), *map(_quoted, spec.xla_flags)]
    if theirs := list(filter(is_libtpu_flag, flags)):  # XLA would abort on libtpu's flags.
        flags = [flag for flag in flags if flag not in theirs]
        if spec.platform == TPU:
            os.environ[_LIBTPU] = " ".join([os.environ.get(_LIBTPU, ""), *theirs]).strip()
        else:
            names = ", ".join(flag.partition("=")[0] for flag in theirs)
            logger.warning("ignoring %s: only TPUs have such flags", names)
    if (spec.device_memory or spec.client_memory) and spec.platform == CPU:
        flags.insert(0, _NO_HIDDEN_TEMPORARIES)
    return Settings(
        None if spec.scratch is None else os.fspath(spec.scratch),
        parse_size(spec.cache_size or DEFAULT_CACHE_BYTES),
        " ".join(flags).strip(),
        spec.platform,
        preload=tuple(map(str, spec.preload)),
        resumable=spec.resume is not None,
    )
