"""Reads and checks the header of a safetensors file.

A file has 8 bytes that give the header's length, the header in JSON, and then the bytes of each
tensor, in row-major order and with no gaps.
"""

import math
from dataclasses import dataclass
from typing import Annotated

import ml_dtypes
import msgspec
import numpy as np
import xxhash
from msgspec import Meta

from byways.base.errors import FailureError, refusal
from byways.safetensors.files import File, read

MAX_HEADER_BYTES = 100_000_000
MAX_RANK = 32
_SAMPLES, _SAMPLE_BYTES = 8, 4096
_DTYPES = {
    "BOOL": np.bool_,
    "BF16": ml_dtypes.bfloat16,
    "C64": np.complex64,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_AGAIN = "Download or copy it again"
# Files that are often mistaken for a safetensors file, by their first bytes.
_MISTAKES = {
    b"version ": "a Git LFS pointer. Run `git lfs pull` in its folder",
    b"<": f"a web page. {_AGAIN}",
    b"PK\3\4": "a zip archive, as PyTorch's own checkpoints are. Convert it to safetensors",
    b"GGUF": "a GGUF file. Use the model's safetensors files",
}

_Size = Annotated[int, Meta(ge=0, lt=1 << 62)]


class Tensor(msgspec.Struct, frozen=True, gc=False):
    """One tensor's entry in a safetensors header: its type, shape and range of bytes."""

    type_name: str = msgspec.field(name="dtype")
    shape: Annotated[tuple[_Size, ...], Meta(max_length=MAX_RANK)]
    data_offsets: tuple[_Size, _Size]

    @property
    def dtype(self) -> np.dtype | None:
        """The tensor's NumPy dtype, or None if there is none, as for packed 4-bit types."""
        return np.dtype(_DTYPES[self.type_name]) if self.type_name in _DTYPES else None


@dataclass(frozen=True, slots=True)
class Header:
    """The checked header of one safetensors file. Tensors' offsets count from `data_start`."""

    path: str
    tensors: dict[str, Tensor]
    data_start: int
    fingerprint: bytes
    """A hash of the header and of samples of the data, to check that hosts see the same file."""


def read_header(file: File, path: str) -> Header:
    """Reads the header of a safetensors file, and raises if the file is damaged or truncated.

    Every size is checked against the file before memory of that size is allocated.
    """
    opening = read(file, 0, 9)
    if opening is None:
        raise refusal(f"{path} is empty or truncated. {_AGAIN}")
    size = int.from_bytes(opening[:8], "little")
    if size > MAX_HEADER_BYTES or opening[8:] != b"{":
        raise _not_safetensors(path, opening, size)
    text = read(file, 8 + size - 1, 1) and read(file, 8, size)
    if text is None:
        raise refusal(f"{path} is truncated: it ends within its header. {_AGAIN}")
    tensors = _decode(text, path)
    end = 8 + size + _data_bytes(tensors, path)
    if read(file, end - 1, 1) is None:
        raise refusal(f"{path} is truncated: its header describes {end:,} bytes. {_AGAIN}")
    if read(file, end, 1) is not None:
        raise refusal(f"{path} is longer than the {end:,} bytes that it describes. {_AGAIN}")
    digest, sample = xxhash.xxh3_128(text), min(_SAMPLE_BYTES, end)
    for number in range(1, _SAMPLES + 1):
        digest.update(read(file, (end - sample) * number // _SAMPLES, sample) or b"")
    return Header(path, tensors, 8 + size, digest.digest())


def _not_safetensors(path: str, opening: bytes, size: int) -> FailureError:
    for start, mistake in _MISTAKES.items():
        if opening.startswith(start):
            return refusal(f"{path} is not a safetensors file, but {mistake}")
    if opening[8:] == b"{":
        return _damaged(path, f"it has {size:,} bytes, and the limit is {MAX_HEADER_BYTES:,}")
    return refusal(f"{path} is not a safetensors file. Check the path")


def _damaged(path: str, cause: str) -> FailureError:
    return refusal(f"the header of {path} is damaged: {cause}. {_AGAIN}")


def _decode(text: bytes, path: str) -> dict[str, Tensor]:
    where, tensors, decode = "", {}, msgspec.json.Decoder(Tensor).decode
    try:
        for name, entry in msgspec.json.decode(text, type=dict[str, msgspec.Raw]).items():
            if name != "__metadata__":
                where = f"in {name!r}, "
                tensors[name] = decode(entry)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise _damaged(path, f"{where}{error}") from None
    return tensors


def _data_bytes(tensors: dict[str, Tensor], path: str) -> int:
    """The total bytes of all tensors. Raises if tensors overlap, leave gaps or have wrong sizes."""
    position = 0
    for name, tensor in sorted(tensors.items(), key=lambda item: item[1].data_offsets):
        start, stop = tensor.data_offsets
        if start != position or stop < start:
            raise _damaged(path, f"{name!r} overlaps another tensor, or leaves a gap")
        dtype = tensor.dtype
        if dtype is not None and math.prod(tensor.shape) * dtype.itemsize != stop - start:
            sizes = f"{tensor.type_name} of shape {tensor.shape}, but has {stop - start:,} bytes"
            raise _damaged(path, f"{name!r} is {sizes}")
        position = stop
    return position
