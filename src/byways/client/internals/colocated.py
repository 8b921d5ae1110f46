"""Patches JAX's colocated Python to send the user's own modules along with each function.

The modules are sent again after the program reloads one of them.
"""

import functools
import inspect
import logging
import threading
from collections.abc import Callable
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from byways.client.imports import when_imported
from byways.client.internals.backends import channels

logger = logging.getLogger(__name__)


class _Pickling(threading.local):
    roots: set[str] | None = None
    """The names of the modules that the colocated function being pickled needs.

    It is None unless this thread is compiling such a function for Byways.
    """


_pickling = _Pickling()


def patch_colocated_python() -> None:
    when_imported("jax.experimental.colocated_python", _patch_or_warn)


def _patch_or_warn(package: Any) -> None:
    try:
        if package.serialization.cloudpickle is not None:
            _patch(package.func, package.serialization)
    except (AttributeError, KeyError) as error:
        logger.warning("byways: colocated Python will not send your modules, because of %r", error)


def _patch(func: Any, serialization: Any) -> None:
    # Imported here, so that programs without colocated Python start faster.
    from byways.client.modules import bytecode
    from byways.client.modules.catalog import Catalog
    from byways.platforms.sidecar import bundle

    cloudpickle, serialize = serialization.cloudpickle, func._serialize
    compile_stock = func._compile_to_executable
    signature = inspect.signature(compile_stock)
    devices = signature.parameters["devices"].name
    catalog = Catalog()

    class Pickler(cloudpickle.Pickler):  # type: ignore[name-defined, misc]
        def reducer_override(self, value: Any) -> Any:
            reduced = super().reducer_override(value)
            if (roots := _pickling.roots) is None:
                return reduced
            if reduced is NotImplemented:
                roots.update(_defining_module(value))
            elif isinstance(value, FunctionType):  # The function is pickled by value.
                roots |= bytecode.all_imports(value.__code__, value.__globals__.get("__package__"))
            return reduced

    def serialize_with_modules(value: Any) -> Any:
        pickled, roots = serialize(value), _pickling.roots
        return pickled if roots is None else bundle.pack(catalog.bundle(roots), pickled)

    @functools.wraps(compile_stock)
    def compile_to_executable(*args: Any, **kwargs: Any) -> Any:
        if signature.bind(*args, **kwargs).arguments[devices][0].client not in channels:
            return compile_stock(*args, **kwargs)
        return _Executable(functools.partial(compile_stock, *args, **kwargs), catalog.version)

    serialization.cloudpickle = SimpleNamespace(**vars(cloudpickle) | {"Pickler": Pickler})
    func._serialize = serialize_with_modules
    func._compile_to_executable = compile_to_executable


def _defining_module(value: Any) -> list[str]:
    """The module that unpickling `value` imports, if `value` is pickled by its name."""
    if isinstance(value, ModuleType):
        return [value.__name__]
    if isinstance(value, type | FunctionType):
        home = value.__module__
    elif callable(value):  # Such as a function under `functools.cache`.
        home = inspect.getattr_static(value, "__module__", None)
    else:
        home = type(value).__module__
    return [home] if isinstance(home, str) else []


class _Executable:
    """A compiled colocated function, which is compiled again after a module is reloaded.

    Each executable carries all the modules that it needs, even for a sidecar that starts later.
    Pickling again also sends by value the functions and classes that the reload has replaced.
    """

    def __init__(self, compile_stock: Callable[[], Any], version: Callable[[], int]) -> None:
        self._compile_stock, self._current_version = compile_stock, version
        self._lock = threading.Lock()
        self._version: int | None = None
        self._compiled: list[Any] = []
        """Every executable compiled for this function so far, oldest first.

        Old ones are kept, since a sidecar drops an object once no executable that used it is alive.
        """
        self._latest()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._latest()(*args, **kwargs)

    def _latest(self) -> Any:
        with self._lock:
            if (version := self._current_version()) != self._version:
                outer, _pickling.roots = _pickling.roots, set()
                try:
                    self._compiled.append(self._compile_stock())
                finally:
                    _pickling.roots = outer
                self._version = version
            return self._compiled[-1]
