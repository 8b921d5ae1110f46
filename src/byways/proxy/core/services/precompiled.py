"""Reads an executable that was compiled elsewhere, and that the client uploads."""

from byways.base.errors import Code, Failure, refusal
from byways.ifrt.executables import assigned_devices, read_compile_options
from byways.protocol.messages import Buffer
from byways.protocol.programs import Source

MAX_BYTES = (2 << 30) - 1


def _read(pieces: list[Buffer], offered: set[int]) -> tuple[tuple[int, ...], Source]:
    """Parse a serialized executable, and return its devices' ids and the compiler's input.

    `pieces` are its bytes, in chunks. Raises unless all of its devices are in `offered`.
    """
    if sum(map(len, pieces)) > MAX_BYTES:
        raise refusal("a serialized executable must be smaller than 2 GiB", Code.OUT_OF_RANGE)
    serialized = b"".join(pieces)
    options = read_compile_options(serialized)
    build = options.executable_build_options
    replicas, partitions = build.num_replicas, build.num_partitions
    devices = assigned_devices(build.device_assignment, replicas, partitions)
    if not offered.issuperset(devices):
        raise refusal(
            f"the executable was compiled for devices {list(devices)}, but is to run on "
            f"{sorted(offered)}. Compile it for this topology"
        )
    build.device_ordinal = -1  # The compiler left its own first device in this field.
    return devices, Source(serialized, options.SerializeToString(), replicas, partitions, True)


def read_executable(
    pieces: list[Buffer], offered: set[int]
) -> tuple[tuple[int, ...], Source] | Failure:
    """Returns an uploaded executable's devices and source, or the reason why it is unusable.

    This copies the bytes and is slow, so it should not run on the proxy's thread.
    """
    try:
        return _read(pieces, offered)
    except Exception as error:
        return Failure.from_exception(error, "reading a serialized executable")
