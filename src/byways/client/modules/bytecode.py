"""Inspects bytecode, to find the modules that it imports and whether it matches a loaded module."""

import bisect
import dis
import importlib.util
import inspect
import itertools
from collections import Counter
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

ANY_MODULE = "*"
"""Stands for any module in a set of imports, when code computes the name that it imports.

The entry `package.*` likewise stands for any submodule of that package.
"""

_IMPORT = dis.opmap["IMPORT_NAME"]
_IMPORTERS = frozenset({"import_module", "__import__"})
_LITERALS = ("LOAD_CONST", "LOAD_SMALL_INT")
_MAX_WRAPPERS = 16


def direct_imports(code: CodeType, package: str | None) -> set[str]:
    """The absolute names of the modules that the `import` statements in `code` may load.

    `from a.b import c` gives `a`, `a.b` and `a.b.c`, since `c` may be a module. Relative imports
    are resolved against `package`, and nested functions are not searched.
    """
    found: set[str] = set()
    steps = _steps(code) if _IMPORT in code.co_code[::2] else []
    for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opcode == _IMPORT and (
            name := _absolute("." * level.argval + step.argval, package)
        ):
            found.update(itertools.accumulate(name.split("."), "{}.{}".format))
            found.update(f"{name}.{member}" for member in members.argval or ())
    return found


def all_imports(code: CodeType, package: str | None) -> set[str]:
    """The modules that `code` or a function in it may import, by a statement or by a call."""
    found = set()
    for part in _nested(code):
        found |= direct_imports(part, package)
        if not _IMPORTERS.isdisjoint(part.co_names):
            texts = [text for text in part.co_consts if isinstance(text, str)]
            found |= {name for text in texts if (name := _absolute(text.rstrip("."), package))}
            found |= {ANY_MODULE, f"{package}.{ANY_MODULE}" if package else ANY_MODULE}
    return found


def functions(module: ModuleType) -> Iterator[FunctionType]:
    """The functions and methods that the module defined, also those under decorators."""
    members = list(vars(module).items())
    for _, value in members[:]:
        if issubclass(type(value), type) and vars(value).get("__module__") == module.__name__:
            members += vars(value).items()
    for name, value in members:
        for _ in range(_MAX_WRAPPERS):
            defined_here = type(value) is FunctionType and value.__globals__ is vars(module)
            if defined_here and value.__code__.co_name == name:
                yield value
            if type(value) in (staticmethod, classmethod):
                value = value.__func__
            elif type(value) is property:
                value = value.fget
            elif callable(value):
                value = inspect.getattr_static(value, "__wrapped__", None)
            else:
                break


def same_functions(code: CodeType, module: ModuleType) -> bool:
    """Whether the functions of `module` match `code`, ignoring leftovers from before a reload."""
    parts = {(part.co_qualname, _outline(part)) for part in _nested(code)}
    names = {name for name, _ in parts}
    loaded = [each.__code__ for each in functions(module) if each.__code__.co_qualname in names]
    return all((each.co_qualname, _outline(each)) in parts for each in loaded)


def same_constants(code: CodeType, module: ModuleType) -> bool:
    """Whether `module` has the same value for each global that `code` sets once, to a literal."""
    stores = Counter(
        step.argval
        for part in _nested(code)
        for step in _steps(part)
        if step.opname == "STORE_GLOBAL" or (step.opname == "STORE_NAME" and part is code)
    )
    return all(
        repr(vars(module).get(store.argval, load.argval)) == repr(load.argval)
        for load, store in itertools.pairwise(_steps(code))
        if load.opname in _LITERALS and store.opname == "STORE_NAME"
        if stores[store.argval] == 1 and not store.is_jump_target
    )


def _outline(code: CodeType) -> tuple[Any, ...]:
    """The instructions of `code`, in a form that does not depend on where it was compiled.

    IPython's autoreload compiles each function apart from its module.
    """
    steps = [step for step in _steps(code) if step.opname not in ("NOP", "PUSH_NULL")]
    offsets = [step.offset for step in steps]

    def argument(step: dis.Instruction) -> Any:
        if step.opcode in dis.hasjrel:
            return bisect.bisect_left(offsets, step.argval)
        if isinstance(step.argval, CodeType):
            return _outline(step.argval)
        return type(step.argval), step.argval

    return tuple((step.opname.replace("METHOD", "ATTR"), argument(step)) for step in steps)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _steps(code: CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]


def _absolute(name: str, package: str | None) -> str | None:
    try:
        name = importlib.util.resolve_name(name, package)
    except ImportError:
        return None
    return name if all(part.isidentifier() for part in name.split(".")) else None
