"""Adds advice on what to do to XLA's errors, which say only what happened."""

import re

from byways.base.errors import Code, Failure, FailureError
from byways.ifrt.versions import if_untested

CHANGED_INTERFACE = (AttributeError, ImportError, TypeError)
"""The errors from using a private JAX name that has moved, or now takes other arguments."""
_BY_WORDS = [
    (
        re.compile("[Gg]loo|NCCL operation"),
        "A collective broke while every worker lived: `byways doctor` tries the links between them",
    ),
    (
        re.compile("No registered implementation|No FFI handler registered"),
        "Workers have only jaxlib's own custom calls: start the cluster with --preload MODULE, "
        "naming the module that registers this target",
    ),
]
_MEMORY = "Free arrays, donate arguments, or shard over more devices: `byways status` shows the use"
_DESCRIPTORS = "Raise `ulimit -n` for the workers, or drop results on other lists of devices"
_OTHER = "The slice is unharmed: mend the program or its inputs, and call it again"


def explain(error: Exception, context: str, running: bool = True) -> Failure:
    failure = Failure.from_exception(error, context)
    if "Too many open files" in str(error) and not isinstance(error, FailureError):
        return Failure(Code.RESOURCE_EXHAUSTED.value, f"{failure.message}. {_DESCRIPTORS}")
    if isinstance(error, FailureError):  # The error was explained where it arose.
        return failure
    remedy = next((text for words, text in _BY_WORDS if words.search(str(error))), None)
    if isinstance(error, CHANGED_INTERFACE):
        remedy = remedy or if_untested()
    if remedy is None and not running:
        return failure
    remedy = _MEMORY if failure.code == Code.RESOURCE_EXHAUSTED else remedy or _OTHER
    return Failure(failure.code, f"{failure.message.rstrip().removesuffix('.')}. {remedy}")
