"""The steps of a save. Every host writes its chunks, and then one host writes the metadata."""

import functools
import itertools
import re
from typing import Any

import msgspec

from byways.base.errors import Code, refusal
from byways.protocol import storage
from byways.worker.buffers.blocks import Block
from byways.worker.storage import arrays, ocdbt
from byways.worker.storage.jobs import Transfer

_PARTIAL_SAVE = re.compile(r"(?<=\.partial_save)\.orbax-checkpoint-tmp(?=/[^/]+/?$)")


def _must_be_absent(read: Any) -> None:
    if read.value:
        raise refusal(
            "an array is there already. Remove it, or save elsewhere", Code.ALREADY_EXISTS
        )


def refuse_existing(transfer: Transfer, writings: list[storage.Writing]) -> None:
    reader = arrays.Reader(transfer.job)
    for writing in writings:
        with transfer.about(writing.stored):
            reads = reader.find_existing(writing.stored)
            transfer.add(writing.stored, ((0, read) for read in reads), _must_be_absent)
    transfer.drain()


def write_chunks(transfer: Transfer, writings: list[storage.Writing], taken: list[Block]) -> None:
    """Write this host's chunks of each array, and then the receipt files that list their sizes.

    `taken` has this host's shards of each array in `writings`. Each item is removed from the list
    as its array is written, so that its memory can be freed.
    """
    uploads = transfer.sibling()
    receipts: dict[tuple[str, str], tuple[storage.Stored, dict[str, int]]] = {}

    def encoded(chunk: arrays.Chunk, receipt: str, _: object) -> None:
        stored, (size, upload) = chunk.stored, chunk.deliver()
        _, sizes = receipts.setdefault((stored.location, receipt), (stored, {}))
        sizes[f"{stored.name}/{chunk.key}"] = size
        if upload is not None:
            uploads.add(stored, [(size, upload)])

    for writing in writings:
        stored, views = writing.stored, map(taken.pop(0).host_view, range(len(writing.boxes)))
        with transfer.about(stored):
            for box, view in zip(writing.boxes.values(), views, strict=True):
                for chunk in arrays.write_shard(stored, writing.chunk, box, view):
                    then = functools.partial(encoded, chunk, writing.receipt)
                    transfer.add(stored, [(chunk.values, chunk.encoding)], then)
    transfer.drain()
    uploads.drain()
    for (location, receipt), (stored, sizes) in receipts.items():
        with transfer.about(stored):
            write = arrays.root_of(location).write(receipt, msgspec.msgpack.encode(sizes))
            transfer.add(stored, [(0, write)])


def _index_location(location: str) -> str:
    """Where the index of a location's arrays belongs.

    Orbax finalizes a partial save by moving each part's files into one folder, and refuses two
    files of one name. So all parts share an index in that folder, where their chunks will be.
    """
    return _PARTIAL_SAVE.sub("", location)


def make_arrays(transfer: Transfer, group: list[storage.Written]) -> None:
    """Finish saving the arrays of one checkpoint folder, once all hosts have written their chunks.

    This writes the index, if one is wanted, and last the metadata, which makes an array readable.
    """
    first = group[0].stored
    entries: dict[str, int | bytes] = {}

    def note(read: Any) -> None:
        if read.state != "value":
            raise refusal(
                "it cannot see what another host wrote. Save to a bucket, or to a folder that "
                "every host shares",
                Code.FAILED_PRECONDITION,
            )
        entries.update(msgspec.msgpack.decode(read.value))

    with transfer.about(first):
        root = arrays.root_of(first.location)
    files: dict[str, tuple[storage.Stored, bytes]] = {}
    for written in group:
        with transfer.about(stored := written.stored):
            transfer.add(stored, ((0, root.read(receipt)) for receipt in written.receipts), note)
            files |= {path: (stored, data) for path, data in arrays.metadata_of(written).items()}
            # Orbax may check an index for zarr 2 before it commits. It then takes `zarr.json` for
            # an array that lacks its metadata, and an array without chunks for a failure.
            entries[f"{stored.name}/zarr.json/.zarray"] = b""
            if 0 in stored.shape:
                entries[f"{stored.name}/0"] = b""
    transfer.drain()
    if any(written.indexed for written in group):
        entries |= {path: len(data) for path, (_, data) in files.items()}
        rows, wait = (
            iter(entries.items()),
            functools.partial(transfer.job.wait, timeout=first.timeout),
        )
        with transfer.about(first):
            while batch := dict(itertools.islice(rows, ocdbt.MAX_ENTRIES)):
                arrays.add_to_index(_index_location(first.location), batch, wait)
    for written in group:
        transfer.add(written.stored, ((0, root.write(path, None)) for path in written.receipts))
    transfer.drain()
    for path, (stored, data) in files.items():
        transfer.add(stored, [(0, root.write(path, data))])
