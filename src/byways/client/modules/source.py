"""The source of one of the user's own modules, read once for each import or reload."""

import functools
import hashlib
import os
import sys
import time
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType

from byways.base.errors import BywaysError
from byways.client.modules import bytecode
from byways.platforms.sidecar import bundle

MAX_BYTES = 16 << 20
"""The most bytes of source code that are sent with one colocated function."""

# A sidecar always uses its own copy of these packages, even if the client's are in a checkout.
_RUNTIME = frozenset({"byways", "jax", "jaxlib", "jax_plugins", "numpy", "cloudpickle", "__main__"})


class Source:
    """The text of one of the user's own modules, with its version and what it imports."""

    def __init__(self, name: str, spec: ModuleSpec, version: int) -> None:
        self.name, self.version, self.file = name, version, bundle.source_file(spec)
        self.loaded_spec = spec_of(name)
        """The loaded module's spec, or None if it is not imported. A reload makes a new spec."""
        self._module = sys.modules[name] if self.loaded_spec else None
        self.folders = None
        if spec.submodule_search_locations is not None:
            self.folders = list(getattr(self._module, "__path__", spec.submodule_search_locations))
        self.size = os.path.getsize(self.file) if self.file else 0
        self.text = Path(self.file).read_bytes() if self.file and self.size <= MAX_BYTES else b""
        self.digest = hashlib.sha256(self.text).digest()
        self._written = os.path.getctime(self.file) if self.file else 0.0
        functions = bytecode.functions(self._module) if self._module else ()
        self._codes = [(function, function.__code__) for function in functions]
        # Another loader, such as pytest's, may have rewritten the code.
        self.must_match = self._module is not None and type(spec.loader) is SourceFileLoader
        """Whether `analyze` must check that the file's text matches the module as it was loaded."""
        self.imports: set[str] | None = None
        self.top_level_imports: set[str] = set()

    def was_reloaded(self) -> bool:
        return spec_of(self.name) is not self.loaded_spec

    def was_patched(self) -> bool:
        """Whether a function's code was replaced without a reload, as IPython's autoreload does."""
        return any(function.__code__ is not code for function, code in self._codes)

    def analyze(self) -> set[str]:
        """Return what the module may import. This is slow, so it is done only on demand."""
        if self.imports is None:
            try:
                code = compile(self.text, self.file or "", "exec", dont_inherit=True)
            except (SyntaxError, ValueError):
                code = None  # A sidecar that imports the module will report the error.
            if self.must_match and not self._matches(code):
                raise BywaysError(
                    f"colocated Python cannot send the module {self.name}, because {self.file} is "
                    f"not what this program imported. Save the file and call "
                    f"importlib.reload({self.name}), or start the program again"
                )
            package = self.name.rpartition(".")[0] if self.folders is None else self.name
            self.top_level_imports = bytecode.direct_imports(code, package) if code else set()
            self.imports = bytecode.all_imports(code, package) if code else set()
        return self.imports

    def _matches(self, code: CodeType | None) -> bool:
        """Whether the loaded module was made from `code`, judging by its functions and constants.

        Python keeps neither a module's text nor its top-level code.
        """
        if self._module is None or self._written < _process_start():
            return True
        return (
            code is not None
            and bytecode.same_functions(code, self._module)
            and bytecode.same_constants(code, self._module)
        )


def spec_of(name: str) -> ModuleSpec | None:
    """The spec of a loaded module, or None if `name` is an alias. A lazy module stays unloaded."""
    try:
        spec = object.__getattribute__(sys.modules[name], "__spec__")
    except (KeyError, AttributeError):
        return None
    return spec if isinstance(spec, ModuleSpec) and spec.name == name else None


def can_send(name: str, spec: ModuleSpec) -> bool:
    """Whether an installed module may be sent to replace the copy on the workers' hosts.

    It needs a source file, and may belong to neither the standard library nor the packages that run
    colocated Python there.
    """
    top = name.partition(".")[0]
    return top not in _RUNTIME | sys.stdlib_module_names and bool(bundle.source_file(spec))


def is_own(name: str, spec: ModuleSpec) -> bool:
    """Whether a module is the user's own: a Python file or namespace package, not installed."""
    if name.partition(".")[0] in _RUNTIME:
        return False
    if (file := bundle.source_file(spec)) is None:
        folders = spec.submodule_search_locations if spec.origin is None else None
        return not all(map(bundle.is_installed, folders or ()))
    if bundle.is_installed(file):
        return False
    parts = file.split(os.sep)
    depth = 1 + name.count(".") + (spec.submodule_search_locations is not None)
    return "/".join(parts[-depth:]) not in _installed_in(os.sep.join(parts[:-depth]))


@functools.cache
def _installed_in(folder: str) -> frozenset[str]:
    """The files that `pip install --target` has put in this folder."""
    records = Path(folder).glob("*.dist-info/RECORD")
    lines = (line for record in records for line in record.read_bytes().splitlines())
    return frozenset(os.fsdecode(line.partition(b",")[0]) for line in lines)


@functools.cache
def _process_start() -> float:
    """This process's start in Unix time. If unknown, 0, so that every file counts as newer."""
    try:
        ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
    except OSError:
        return 0.0
    # The kernel rounds down, and no module is imported within one more tick.
    since_boot = (ticks + 1) / os.sysconf("SC_CLK_TCK")
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + since_boot
