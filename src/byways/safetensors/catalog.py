"""Finds the files of a model, and which of them holds each tensor."""

import json
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import msgspec

from byways.base.errors import refusal
from byways.base.locations import BUCKET
from byways.base.stores import open_store
from byways.safetensors.files import BUCKET_SECONDS, open_file, read
from byways.safetensors.header import MAX_HEADER_BYTES, Header, read_header

SUFFIX, INDEX_SUFFIX = ".safetensors", ".index.json"
_READERS = 16

Catalog = dict[str, Header]
"""Maps each tensor's name to the header of the safetensors file that holds the tensor."""


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


def find_tensors(path: str) -> Catalog:
    """Finds every tensor of the model at `path`, and reads the headers of its files.

    `path` is a safetensors file, an index of several files, or a folder that holds either.
    """
    if path.endswith(INDEX_SUFFIX):
        return _indexed(path)
    if path.endswith(SUFFIX) if BUCKET.fullmatch(path) else not os.path.isdir(path):
        return tensors_in([path])
    # Hidden files are other programs' notes, such as the `._NAME` that macOS leaves.
    keys = open_store(path, BUCKET_SECONDS).keys()
    names = sorted(name for name in keys if "/" not in name and not name.startswith("."))
    indexes = [name for name in names if name.endswith(INDEX_SUFFIX) and SUFFIX in name]
    if len(indexes) > 1:
        raise refusal(f"{path} has several indexes: give the path of one of {', '.join(indexes)}")
    if indexes:
        return _indexed(f"{path}/{indexes[0]}")
    if files := [f"{path}/{name}" for name in names if name.endswith(SUFFIX)]:
        return tensors_in(files)
    raise refusal(f"{path} has no *{SUFFIX} file. Give the folder that holds them")


def tensors_in(paths: Iterable[str]) -> Catalog:
    catalog: Catalog = {}
    for header in _headers(paths):
        for name in header.tensors:
            if (other := catalog.setdefault(name, header)) is not header:
                raise refusal(
                    f"both {other.path} and {header.path} have the tensor {name!r}. Give the path "
                    "of one file, or of an index"
                )
    return catalog


def _headers(paths: Iterable[str]) -> list[Header]:
    with ThreadPoolExecutor(_READERS, "byways-headers") as threads:
        return list(threads.map(lambda path: read_header(open_file(path), path), paths))


def _indexed(path: str) -> Catalog:
    folder, _, name = path.rpartition("/")
    file = open_file(path)
    if read(file, MAX_HEADER_BYTES, 1) is not None:
        raise refusal(f"{path} is over {MAX_HEADER_BYTES:,} bytes, which no index is")
    try:
        text = open_store(folder or "/", BUCKET_SECONDS).read(name) or b""
        file_names = msgspec.convert(json.loads(text), _Index).weight_map
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        raise refusal(f"{path} is not an index of safetensors files: {error}") from None
    distinct = sorted(set(file_names.values()))
    for each in distinct:
        if {"", ".."} & set(each.split("/")) or "\0" in each:
            raise refusal(f"{path} names {each!r}, which is not a file in its own folder")
    headers = dict(zip(distinct, _headers(f"{folder}/{each}" for each in distinct), strict=True))
    for tensor, each in file_names.items():
        if tensor not in headers[each].tensors:
            raise refusal(
                f"{path} says that {tensor!r} is in {each}, but it is not. Download the index and "
                "the files of one revision"
            )
    return {tensor: headers[each] for tensor, each in file_names.items()}
