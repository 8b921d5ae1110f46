"""Compiled programs, and the messages between a proxy and its compiler process."""

import enum

import msgspec

from byways.base.errors import Failure
from byways.protocol.hardware import CPU
from byways.protocol.messages import Decoder, Message

DEFAULT_CACHE_BYTES = 4 << 30
MAX_JOBS = 8
"""How many programs one compiler process works on at a time."""


class Slot(msgspec.Struct, frozen=True, array_like=True):
    """The type, shape and layout of one device's shard of a program's parameter or result."""

    dtype: str
    shape: tuple[int, ...]
    order: tuple[int, ...] | None
    """Dimensions from major to minor, or None for row-major."""
    on_host: bool = False
    tiling: tuple[tuple[int, ...], ...] = ()


class Signature(msgspec.Struct, frozen=True, array_like=True):
    """What the proxy and the workers must know of a compiled program in order to run it."""

    name: str
    parameters: tuple[Slot, ...]
    results: tuple[Slot, ...]
    donated: tuple[int, ...]
    collective: bool
    """Whether the program's devices wait for one another."""
    callbacks: int = 0
    """How many host callbacks the program contains."""
    impure: bool = False
    """Whether a second run with the same arguments may give other results, or repeat an effect."""


class Source(msgspec.Struct, frozen=True, array_like=True):
    """A program to compile, for devices numbered from 0."""

    module: bytes
    options: bytes
    replicas: int
    partitions: int
    compiled: bool = False
    """Whether `module` is an executable that a client brought, and not MLIR."""
    config: str = ""
    """The `Hardware.config` of the devices that the program is for."""


class Binary(msgspec.Struct, frozen=True, array_like=True):
    """A compiled program, with its source.

    `target` names the kind of machine that `executable` is for. A worker of another kind compiles
    `source` itself.
    """

    source: Source
    executable: bytes
    target: str
    key: str = ""
    """If `executable` is empty, so that workers must compile the program: the id under which they
    share the compiled program with one another."""


class FusedLoop(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Several runs of one program, each feeding the next. Only the last run's results are kept."""

    length: int
    feeds: list[tuple[int, int]]
    """Pairs of an argument's index and the index of the previous run's result that replaces it."""


class Description(msgspec.Struct, frozen=True, array_like=True):
    """What a client may ask about a compiled program."""

    signature: Signature
    metadata: bytes
    """An encoded `LoadedExecutableMetadataResponse`."""
    cost: dict[str, float]
    text: bytes
    """The optimized program, compressed with zlib."""


class Origin(enum.StrEnum):
    """Where a program came from, as the proxy's log says it."""

    COMPILED = "compiled"
    SCRATCH = "found in the scratch location"
    CLIENT = "loaded from the client"


class Settings(msgspec.Struct, frozen=True):
    """The settings that a compiler process is started with."""

    scratch: str | None = None
    cache_bytes: int = DEFAULT_CACHE_BYTES
    xla_flags: str = ""
    platform: str = CPU
    preload: tuple[str, ...] = ()
    resumable: bool = False
    """Whether to hash each program, so that a run restarted with `--resume` can recognize it."""


class Ready(Message):
    """The compiler's first message."""

    problem: str | None


class Check(Message):
    """Asks the compiler to test the scratch location again."""


class Checked(Message):
    problem: str | None


class Compile(Message):
    """Asks the compiler to compile the encoded `Source` in the payload."""

    job: int


class Compiled(Message):
    """Answers `Compile`. The payload is an encoded `Binary`."""

    job: int
    description: Description
    origin: Origin
    key: bytes = b""


class CompileFailed(Message):
    job: int
    error: Failure


class UseBuild(Message):
    """Asks the compiler process to cache the payload, an executable that a worker has compiled.

    With no payload, it asks for the executable that is cached under `key` instead.
    """

    job: int
    key: str


class BuildUsed(Message):
    """Answers `UseBuild`. The payload is the cached executable, if one was asked for and found."""

    job: int


decode_to_compiler = Decoder(Compile | Check | UseBuild)
decode_from_compiler = Decoder(Ready | Checked | Compiled | CompileFailed | BuildUsed)
