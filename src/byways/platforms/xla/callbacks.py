"""Finds JAX's host callbacks in a program, and gives a worker functions that call the client."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

from jax.interpreters import mlir
from jaxlib import _jax, version

from byways.base.errors import Code, refusal
from byways.platforms import Caller, DeviceArray, Launched, Loaded
from byways.protocol.programs import Signature

CALLBACK = re.compile(
    r'custom_call_target="xla_(ffi|ffi_partitioned|buffer)_python_\w+_callback"'
    r".*?backend_config=\{index = ([0-9]+)"
)


def count_callbacks(hlo_text: str) -> int:
    """The length of the callback list that the program needs. jaxlib does not check the bounds."""
    calls = CALLBACK.findall(hlo_text)
    if any(kind == "buffer" for kind, _ in calls):
        raise refusal(
            "buffer_callback needs the device's own memory, which is on another host. Use "
            "pure_callback, io_callback or colocated Python",
            Code.UNIMPLEMENTED,
        )
    return max((int(index) + 1 for _, index in calls), default=0)


def can_serialize(signature: Signature) -> bool:
    """Whether a program's executable is safe to serialize.

    It is not if it has an ordered host callback and jaxlib is 0.10, which may crash on such a
    program when it is partitioned.
    """
    ordered = signature.callbacks and any(slot.dtype == "token" for slot in signature.results)
    return not ordered or version.__version_info__ >= (0, 11)


def compile_calling(
    client: Any, module: bytes, devices: Sequence[Any], options: Any, callbacks: Sequence[Any]
) -> Any:
    """Compile and load a program with host callbacks, for which jaxlib needs a parsed module."""
    with mlir.make_ir_context():
        parsed = _jax.mlir.deserialize_portable_artifact(module)
        return client.compile_and_load(parsed, _jax.DeviceList(tuple(devices)), options, callbacks)


class CallingLoaded:
    """A loaded program with host callbacks. It raises a callback's own error instead of XLA's."""

    def __init__(
        self,
        load: Callable[[Sequence[Callable[..., Any]]], Loaded],
        count: int,
        caller: Caller,
        fallback: Callable[[int], tuple[Any, ...]] | None = None,
    ) -> None:
        """Load the program by calling `load` with `count` callbacks, each of which calls `caller`.

        If a callback fails and `fallback` is given, the device goes on with `fallback(index)` as
        the callback's result. The run still raises the callback's error at its end.
        """
        errors: list[Exception] = []

        # The garbage collector cannot see through the executable, so `call` must not use `self`.
        def call(index: int, *arguments: Any) -> Any:
            try:
                return caller(index, *arguments)
            except Exception as error:
                errors.append(error.with_traceback(None))
            if fallback is None:
                raise RuntimeError("a host callback failed")
            return fallback(index)

        self._errors = errors
        self._loaded = load([functools.partial(call, index) for index in range(count)])
        self.parameters, self.results = self._loaded.parameters, self._loaded.results

    def reserve(self) -> None:
        self._loaded.reserve()

    def launch(self, arguments: list[DeviceArray], launch: int) -> Launched:
        try:
            results, wait = self._loaded.launch(arguments, launch)
        except Exception:
            self._raise_own()
            raise

        def ended() -> None:
            try:
                wait()
            finally:
                self._raise_own()

        return results, ended

    def fault(self, results: list[DeviceArray]) -> Exception | None:
        return next(iter(self._errors[:1]), None) or self._loaded.fault(results)

    def _raise_own(self) -> None:
        if self._errors:
            error = self._errors[0]
            self._errors.clear()
            raise error from None
