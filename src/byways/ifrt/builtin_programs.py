"""Built-in programs: requests in JSON that pathwaysutils and Orbax send in place of a program.

Pathways calls them plugin programs. In Byways, "the plugin" means the code that runs in the client.
"""

import re
from typing import Annotated, Any

import msgspec
from google.protobuf.message import DecodeError
from msgspec import Meta, Struct

from byways.base.errors import refusal
from byways.ifrt import dtypes
from byways.ifrt import ifrt_pb2 as pb
from byways.ifrt.sharding import Sharding, read_memory_kind, read_tiling

TYPE_NAME = "xla::ifrt::PluginProgram"
MAX_BYTES = 256 << 20
MAX_DEPTH = 32
MAX_NAME = 200
MAX_RESERVED = 64
MAX_SECONDS = 10**8
_PREFIX = b"__serialized_plugin_program "
_CAPITAL = re.compile("[A-Z]")
_ELEMENT_TYPES = {"PRED": "bool", "BF16": "bfloat16", "C64": "complex64", "C128": "complex128"}
_ELEMENT_TYPES |= {f"F{bits}": f"float{bits}" for bits in (16, 32, 64)}
_ELEMENT_TYPES |= {f"S{bits}": f"int{bits}" for bits in (8, 16, 32, 64)}
_ELEMENT_TYPES |= {f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)}
_NUMPY_TYPES = {dtype.name for dtype in dtypes.DTYPES if dtype.itemsize}


class Devices(Struct):
    device_ids: tuple[int, ...]

    def sharding(self, encoded: bytes, memory_kind: str = "") -> Sharding:
        try:
            tiling = read_tiling(pb.OpSharding.FromString(encoded), len(self.device_ids))
        except DecodeError:
            raise refusal("a plugin program has a sharding that is not an OpSharding") from None
        return Sharding(self.device_ids, read_memory_kind(memory_kind), tiling)


class Duration(Struct):
    seconds: Annotated[int, Meta(ge=0)] = 0
    nanos: Annotated[int, Meta(ge=0, lt=10**9)] = 0


class Transfer(Struct, kw_only=True):
    """The fields that the requests to save and to restore a checkpoint's array share."""

    b64_location: bytes
    b64_name: bytes
    b64_hlo_sharding_string: bytes = b""
    devices: Devices
    timeout: Duration = msgspec.field(default_factory=Duration)
    memory_kind: str = ""
    """The array's memory kind, which only Byways' own plugin sends."""

    @property
    def sharding(self) -> Sharding:
        return self.devices.sharding(self.b64_hlo_sharding_string, self.memory_kind)

    @property
    def seconds(self) -> float:
        return min(self.timeout.seconds, MAX_SECONDS) + self.timeout.nanos / 1e9 or 3600.0


class Write(Transfer):
    shape: tuple[int, ...] = ()
    indexed: bool = True
    """Whether Orbax may record that this checkpoint uses OCDBT. Only Byways' plugin sends this."""


class TypedShape(Struct):
    xla_primitive_type_str: str
    """XLA's name for the element type, or NumPy's name if Byways' own plugin sent it."""
    dimensions: tuple[int, ...] = ()

    @property
    def dtype(self) -> dtypes.DType:
        name = self.xla_primitive_type_str
        if name not in _ELEMENT_TYPES and name not in _NUMPY_TYPES:
            raise refusal(f"cannot restore as {name!r}: choose from {', '.join(_ELEMENT_TYPES)}")
        return dtypes.BY_NAME[_ELEMENT_TYPES.get(name, name)]


class Read(Transfer):
    shape: TypedShape
    fingerprint: bytes = b""
    """For a safetensors file: the fingerprint of its header, as Byways' own plugin read it."""


class Writes(Struct):
    write_requests: list[Write] = []


class Reads(Struct):
    read_requests: list[Read] = []


class Placed(Struct):
    devices: Devices
    xla_hlo_sharding: bytes = b""
    memory_kind: str = ""

    @property
    def sharding(self) -> Sharding:
        return self.devices.sharding(self.xla_hlo_sharding, self.memory_kind)


class Reshard(Struct):
    in_sharding: list[Placed]
    out_sharding: list[Placed]
    donate_input: bool = False


class TraceOptions(Struct):
    trace_session_name: str = ""
    host_trace_level: Annotated[int, Meta(ge=0, le=3)] = 2


class Profile(Struct):
    trace_location: str
    max_num_hosts: Annotated[int, Meta(ge=0)] = 0
    max_duration_secs: Annotated[float, Meta(ge=0, le=MAX_SECONDS)] = 0.0
    xprof_trace_options: TraceOptions | None = None


# The requests below come from Byways' own client plugin.


class Leaf(Struct, frozen=True, array_like=True):
    dtype: str
    shape: tuple[int, ...]
    sharding: int
    """The index of this leaf's sharding in `Leaves.shardings`."""


class Leaves(Struct):
    devices: Devices
    shardings: list[bytes]
    leaves: Annotated[list[Leaf], Meta(min_length=1)]


class Unpacks(Leaves):
    pass


class Packs(Leaves):
    pass


class Upload(Placed, kw_only=True):
    """Asks for a built-in program that makes an array from bytes which the client uploads.

    The bytes come separately, on the client plugin's connection for uploads.
    """

    dtype: str
    shape: tuple[int, ...]
    rows: list[int]
    """For each of the array's devices, the index of its shard among those that are uploaded."""
    reserved: Annotated[int, Meta(ge=0, le=MAX_RESERVED)] = 0
    """If not 0, a run of this program uploads nothing yet, but reserves this many arrays. Each gets
    its bytes when a later run takes it as an argument."""


class Fetch(Struct):
    """Asks for a built-in program that sends the bytes of its arguments to the client.

    The bytes go separately, on the client plugin's connection for fetches.
    """

    devices: Devices
    shards: list[int]
    """The indices of the shards to fetch, of each argument."""


class Named(Struct):
    name: Annotated[str, Meta(min_length=1, max_length=MAX_NAME)]


class Offer(Struct):
    """Asks for a built-in program that hands its argument arrays to the proxy.

    A later `Publish` shares them with other clients. A program's arguments must all have the same
    number of shards, so a pytree may need several.
    """

    devices: Annotated[list[int], Meta(min_length=1)]


class Publish(Named):
    description: bytes
    shardings: list[bytes]
    leaves: list[tuple[int, int]]
    """For each array, the number of its `Offer` and its index among that offer's arguments."""


class Lookup(Named):
    pass


class Unpublish(Named):
    pass


class Names(Struct):
    pass


class Interrupt(Struct):
    serial: int


Request = (
    Writes | Reads | Reshard | Profile | Unpacks | Packs | Upload | Fetch
    | Offer | Publish | Lookup | Unpublish | Names | Interrupt
)  # fmt: skip
_KINDS: dict[str, type[Request | Write | Read]] = {
    "persistence_write_request": Write,
    "bulk_persistence_write_request": Writes,
    "persistence_read_request": Read,
    "bulk_persistence_read_request": Reads,
    "reshard_request": Reshard,
    "profile_request": Profile,
    "save_request": Writes,
    "restore_request": Reads,
    "safetensors_request": Reads,  # A name of its own, which a proxy without them refuses.
    "unpack_request": Unpacks,
    "pack_request": Packs,
    "upload_request": Upload,
    "fetch_request": Fetch,
    "offer_request": Offer,
    "publish_request": Publish,
    "lookup_request": Lookup,
    "unpublish_request": Unpublish,
    "names_request": Names,
    "interrupt_request": Interrupt,
}


def _snake_case(value: Any, depth: int = 0) -> Any:
    """Convert JSON keys to snake case. Protobuf allows camel case too, and clients mix the two."""
    if depth > MAX_DEPTH:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
    if isinstance(value, dict):
        return {
            _CAPITAL.sub(lambda letter: f"_{letter[0].lower()}", key): _snake_case(item, depth + 1)
            for key, item in value.items()
        }
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [_snake_case(item, depth + 1) for item in value]
    return value


def read_request(data: bytes) -> Request:
    try:
        if len(data) > MAX_BYTES:
            raise ValueError(f"it is longer than {MAX_BYTES:,} bytes")
        fields = _snake_case(msgspec.json.decode(data.removeprefix(_PREFIX), type=dict))
        if len(fields) != 1 or not fields.keys() <= _KINDS.keys():
            raise ValueError(f"it has {list(fields)}, and must have one of {', '.join(_KINDS)}")
        ((kind, body),) = fields.items()
        request: Request | Write | Read = msgspec.convert(body, _KINDS[kind], strict=False)
    except (ValueError, msgspec.MsgspecError, RecursionError) as error:
        raise refusal(f"Bad PluginProgram: {error}") from None
    if isinstance(request, Write):
        return Writes([request])
    return Reads([request]) if isinstance(request, Read) else request
