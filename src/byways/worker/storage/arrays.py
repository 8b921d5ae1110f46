"""Reading and writing arrays in Orbax's formats: zarr 2 and 3, each plain or inside OCDBT.

Orbax records its choice of format in a checkpoint, and does not tell us. So one set of chunks gets
the metadata of both versions of zarr, and an OCDBT index that points at the chunks.
"""

import functools
import json
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from byways.base.errors import Code, refusal
from byways.base.locations import BUCKET
from byways.base.shapes import Box, Shape, cut_by_grid, slices_of
from byways.base.stores import kvstore_spec, tensorstore
from byways.ifrt.sharding import box_shape
from byways.platforms import Shard
from byways.protocol.storage import Reading, Stored, Written
from byways.worker.buffers import shards
from byways.worker.storage import ocdbt
from byways.worker.storage.jobs import Job, Transfer

_FORMATS = {".zarray": "zarr", "zarr.json": "zarr3"}
_OPENERS = 16


@functools.cache
def _context() -> Any:
    return tensorstore().Context({"file_io_concurrency": {"limit": 16}})


def _kvstore(spec: dict[str, Any]) -> Any:
    return tensorstore().KvStore.open(spec, context=_context()).result()


def root_of(location: str) -> Any:
    return _kvstore(kvstore_spec(location))


def _folder(stored: Stored) -> dict[str, Any]:
    return kvstore_spec(f"{stored.location}/{stored.name}")


def _peek(spec: dict[str, Any], key: str) -> Any:
    """A future of whether a key exists, which fetches no more than a byte."""
    return _kvstore(spec).read(key, byte_range=slice(0, 0))


def _own_memory() -> Any:
    """A TensorStore context whose `memory://` store starts empty, and is shared with no other."""
    return tensorstore().Context({"memory_key_value_store": {}}, parent=_context())


def _unwritten(stored: Stored, chunk: Shape, place: object, driver: str = "zarr") -> Any:
    """Open an array for writing chunks, without storing or reading its metadata."""
    ts = tensorstore()
    try:
        dtype = ts.dtype(stored.dtype)
    except ValueError:
        raise refusal(f"TensorStore cannot store {stored.dtype}", Code.UNIMPLEMENTED) from None
    metadata: dict[str, Any]
    if driver == "zarr":
        zstd = {"id": "zstd", "level": 1}
        metadata = {"chunks": chunk, "compressor": zstd, "dimension_separator": "."}
    else:
        metadata = {
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunk}},
            "chunk_key_encoding": {"name": "v2", "configuration": {"separator": "."}},
            "codecs": [
                {"name": "bytes", "configuration": {"endian": "little"}},
                {"name": "zstd", "configuration": {"level": 1}},
            ],
        }
    spec = {
        "driver": driver,
        "kvstore": place,
        "store_data_equal_to_fill_value": True,
        "metadata": {"shape": stored.shape, **metadata},
    }
    opening = ts.open(spec, dtype=dtype, open=True, assume_metadata=True, context=_own_memory())
    return opening.result()


@dataclass(frozen=True, slots=True)
class Chunk:
    """One chunk of a zarr array, which TensorStore is compressing for a checkpoint.

    It goes straight into its file, or for a bucket into memory first, since TensorStore does not
    tell the size of an object.
    """

    stored: Stored
    key: str
    values: int
    """The size in bytes of the chunk's values, before encoding."""
    encoding: Any
    memory: Any

    def deliver(self) -> tuple[int, Any]:
        """Start uploading the chunk if it is for a bucket. Call this once it has been encoded.

        Returns the encoded size, and the upload's future, which is None for a chunk in a folder.
        """
        if self.memory is None:
            return os.stat(f"{self.stored.location}/{self.stored.name}/{self.key}").st_size, None
        data = self.memory[self.key]
        del self.memory[self.key]
        return len(data), _kvstore(_folder(self.stored)).write(self.key, data)


def write_shard(stored: Stored, chunk: Shape, box: Box, shard: Shard) -> Iterator[Chunk]:
    """Start writing a shard's chunks, one for each step of the iterator."""
    in_bucket = BUCKET.fullmatch(stored.location)
    array = _unwritten(stored, chunk, "memory://" if in_bucket else _folder(stored))
    values = shard.view(array.dtype.numpy_dtype)
    for part in cut_by_grid(box, chunk):
        piece = values[slices_of(part, box)]
        key = ".".join(str(at // size) for (at, _), size in zip(part, chunk, strict=True)) or "0"
        writing = array[slices_of(part)].write(piece, can_reference_source_data_indefinitely=True)
        yield Chunk(stored, key, piece.nbytes, writing.commit, array.kvstore if in_bucket else None)


def metadata_of(written: Written) -> dict[str, bytes]:
    """The contents of an array's zarr 2 and 3 metadata files, by path within its checkpoint."""
    files = {}
    for key, driver in _FORMATS.items():
        spec = _unwritten(written.stored, written.chunk, "memory://", driver).spec().to_json()
        files[f"{written.stored.name}/{key}"] = json.dumps(spec["metadata"]).encode()
    return files


def add_to_index(
    location: str, entries: dict[str, int | bytes], wait: Callable[[Any], Any]
) -> None:
    """Add `entries` to the OCDBT index in the folder `location`, even while other saves do so.

    Each key is a path, and each value is either the size of the file at that path or inline bytes.
    """
    ts, root, context = tensorstore(), root_of(location), _own_memory()
    index = {"driver": "ocdbt", "base": kvstore_spec(location)}
    leaf, path = ocdbt.leaf(entries), f".leaf-{os.urandom(8).hex()}"
    memory = wait(ts.KvStore.open("memory://", context=context))
    memory[ocdbt.MANIFEST] = ocdbt.manifest(entries, path, len(leaf))
    wait(root.write(path, leaf))
    source = wait(ts.KvStore.open({**index, "manifest": "memory://"}, context=context))
    target = wait(ts.KvStore.open({**index, "config": ocdbt.CONFIG}, context=context))
    transaction = ts.Transaction(atomic=True)
    wait(source.experimental_copy_range_to(target.with_transaction(transaction)))
    wait(transaction.commit_async())
    wait(root.write(path, None))


class Reader:
    """Finds and opens saved arrays, with one cache of OCDBT indexes for all of them."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._indexed: dict[str, bool] = {}
        limit = {"cache_pool#index": {"total_bytes_limit": 64 << 20}}
        self._context = tensorstore().Context(limit, parent=_context())

    def _stores(self, stored: Stored) -> Iterator[tuple[dict[str, Any], Any]]:
        """The spec and the store of each place where the array may be: its folder, or the index."""
        ts, wait = tensorstore(), functools.partial(self._job.wait, timeout=stored.timeout)
        root, places = kvstore_spec(stored.location), [_folder(stored)]
        if stored.location not in self._indexed:
            self._indexed[stored.location] = wait(_peek(root, ocdbt.MANIFEST)).state == "value"
        if self._indexed[stored.location]:  # The index need not hold every array.
            index = {"driver": "ocdbt", "base": root, "cache_pool": "cache_pool#index"}
            places.append({**index, "path": f"{stored.name}/"})
        for place in places:
            yield place, wait(ts.KvStore.open(place, context=self._context))

    def find_existing(self, stored: Stored) -> list[Any]:
        """Start reading the array's metadata files. A read finds bytes only if the array exists."""
        return [store.read(key) for _, store in self._stores(stored) for key in _FORMATS]

    def open(self, stored: Stored) -> Any:
        ts, wait = tensorstore(), functools.partial(self._job.wait, timeout=stored.timeout)
        for place, store in self._stores(stored):
            for key, driver in _FORMATS.items():
                # The value is also empty if the index points at a file that is missing.
                if wait(store.read(key)).value:
                    spec = {"driver": driver, "kvstore": place, "fill_missing_data_reads": False}
                    array = wait(ts.open(spec, read=True, open=True, context=self._context))
                    _check_shape(array.shape, stored)
                    return array
        raise refusal(
            "there is no such array. Check the name, that its save finished, and that every host "
            "sees this location",
            Code.FAILED_PRECONDITION,
        )


def _check_shape(saved: Shape, stored: Stored) -> None:
    if saved != stored.shape:
        text = f"it was saved with shape {saved}, not {stored.shape}"
        if stored.dtype == "uint32" and stored.shape == saved + saved[-1:]:
            text += (
                ". Orbax asks for that when the target has an abstract random key. Install Byways "
                "beside the client's JAX, or give a real key as the target"
            )
        raise refusal(text)


def empty_shards(reading: Reading) -> dict[Box, Shard]:
    """Allocates a buffer for each distinct region of an array that this host is to restore.

    The result is keyed by region. Replicas on this host have the same region, and so share one
    buffer, which is written only once.
    """
    itemsize = np.dtype(reading.stored.dtype).itemsize
    return {box: shards.empty(box_shape(box), itemsize) for box in set(reading.boxes)}


def read_shards(transfer: Transfer, readings: list[Reading]) -> list[dict[Box, Shard]]:
    """Reads this host's shards of saved arrays, one array for each of `readings`.

    Returns a dict for each array, which maps each shard's bounds in the array to its values.
    """
    reader = Reader(transfer.job)

    def find(reading: Reading) -> Any:
        with transfer.about(reading.stored):
            return reader.open(reading.stored)

    with ThreadPoolExecutor(_OPENERS, "open") as openers:
        found = list(openers.map(find, readings))
    made = []
    for reading, array in zip(readings, found, strict=True):
        with transfer.about(reading.stored):
            made.append(empty_shards(reading))
            for box, shard in made[-1].items():
                transfer.add(reading.stored, _read_shard(array, reading.stored, box, shard))
    transfer.drain()
    return made


def _read_shard(array: Any, stored: Stored, box: Box, shard: Shard) -> Iterator[tuple[int, Any]]:
    """Start reading an array's `box` into `shard`. Yields each chunk's size and future."""
    if not shard.size:
        return
    ts, dtype = tensorstore(), np.dtype(stored.dtype)
    chunk = array.chunk_layout.read_chunk.shape or ()
    values, converted = shard.view(dtype), array.astype(dtype)
    for part in cut_by_grid(box, chunk):
        piece = values[slices_of(part, box)]
        source = converted[slices_of(part)].translate_to[0] if part else converted
        yield piece.nbytes, ts.array(piece, copy=False, write=True).write(source).commit
