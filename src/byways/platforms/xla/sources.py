"""Applies this process's XLA flags to a program, and hashes it for caching and resuming."""

import functools
import hashlib
import io
import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import msgspec
import xxhash
from google.protobuf.unknown_fields import UnknownFieldSet
from jax._src.interpreters import mlir
from jaxlib import _jax
from jaxlib.mlir import ir, passmanager
from jaxlib.mlir.dialects import stablehlo  # noqa: F401  # Registers the portable dialect.

from byways.base.version import __version__
from byways.ifrt import ifrt_pb2 as pb
from byways.ifrt import wire
from byways.protocol.messages import encode
from byways.protocol.programs import Source

_PRINT_DEFAULTS = (
    "import sys; from jaxlib import _jax; options = _jax.CompileOptions(); "
    "options.executable_build_options.debug_options; "
    "sys.stdout.buffer.write(options.SerializeAsString())"
)
_MODEL_LINES = ("vendor_id", "cpu family", "model", "CPU implementer", "CPU part", "CPU variant")
_FIXED_WIDTHS = {1: 8, 5: 4}


def _fields(message: pb.CompileOptions.DebugOptions) -> dict[int, bytes]:
    """Splits XLA's debug options into the encoded bytes of each field, by field number.

    The fields stay encoded because Byways has no schema for XLA's flags.
    """
    fields: dict[int, bytes] = defaultdict(bytes)
    unknown: Any = UnknownFieldSet(pb.Empty.FromString(message.SerializeToString()))
    for field in unknown:
        number, kind, data = field.field_number, field.wire_type, field.data
        if isinstance(data, bytes):
            fields[number] += wire.opening(number, len(data)) + data
        elif isinstance(data, int):
            width = _FIXED_WIDTHS.get(kind)
            value = data.to_bytes(width, "little") if width else wire.varint(data)
            fields[number] += wire.varint(number << 3 | kind) + value
    return dict(fields)


def _debug_fields(options: bytes) -> dict[int, bytes]:
    return _fields(pb.CompileOptions.FromString(options).executable_build_options.debug_options)


class Flags:
    """Applies this process's `XLA_FLAGS` to programs, whose clients send a full set of their own.

    XLA parses the flags. The fields that they change are found by comparison with a process that
    has no flags.
    """

    def __init__(self, given: bool) -> None:
        self._changes: dict[int, bytes] = {}
        if given:
            options = _jax.CompileOptions()
            _ = options.executable_build_options.debug_options  # Reading the field fills it in.
            ours = _debug_fields(options.SerializeAsString())
            command = [sys.executable, "-Pc", _PRINT_DEFAULTS]
            plain = _debug_fields(
                subprocess.check_output(
                    command, stdin=subprocess.DEVNULL, env=os.environ | {"XLA_FLAGS": ""}
                )
            )
            self._changes = {
                number: ours.get(number, b"")
                for number in ours.keys() | plain.keys()
                if ours.get(number) != plain.get(number)
            }

    def apply(self, source: Source) -> Source:
        if not self._changes:
            return source
        options = pb.CompileOptions.FromString(source.options)
        build = options.executable_build_options
        if build.HasField("debug_options"):
            fields = _fields(build.debug_options) | self._changes
            build.debug_options.ParseFromString(b"".join(fields.values()))
        return msgspec.structs.replace(source, options=options.SerializeToString())


def _without_locations(module: bytes) -> bytes:
    """`module` without source locations, so that moving a script or a line keeps its cache key."""
    try:
        with mlir.make_ir_context():
            operation = ir.Module.parse(module).operation
            passmanager.PassManager.parse("builtin.module(strip-debuginfo)").run(operation)
            output = io.BytesIO()
            operation.write_bytecode(output)
            return output.getvalue()
    except ir.MLIRError:
        return module


@functools.cache
def machine() -> str:
    """This machine's processor model, for cache keys: LLVM tunes code for the exact model."""
    first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    return "\n".join(line for line in first.splitlines() if line.startswith(_MODEL_LINES))


def _canonical(source: Source) -> tuple[str, Source]:
    """XLA's flags and the program, in a form that does not vary between equal programs."""
    flags = os.environ.get("XLA_FLAGS", "").strip()  # Some flags are not in the options.
    if source.compiled:
        return flags, source
    # The client writes the maps in its options in any order, and jaxlib sorts them.
    options = _jax.CompileOptions.ParseFromString(source.options).SerializeAsString()
    program = msgspec.structs.replace(
        source, module=_without_locations(source.module), options=options
    )
    return flags, program


def cache_key(source: Source, target: str) -> str:
    return hashlib.sha256(encode((__version__, target, machine(), *_canonical(source)))).hexdigest()


def resume_key(source: Source, surroundings: str) -> bytes:
    """The hash by which a resumed job recognizes a program from its earlier run.

    Unlike a cache key, it stays the same after an upgrade of Byways or of the Linux kernel.
    """
    return xxhash.xxh3_128_digest(encode((surroundings, *_canonical(source))))
