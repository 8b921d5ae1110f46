"""Restoring this host's shards from safetensors files."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from byways.base.errors import Code, refusal
from byways.base.shapes import Box
from byways.platforms import Shard
from byways.protocol.storage import Reading, Stored
from byways.safetensors.files import File, open_file
from byways.safetensors.header import Header, read_header
from byways.safetensors.shards import plan_reads
from byways.worker.storage import arrays
from byways.worker.storage.jobs import Transfer

_REMEDY = "Keep it in a bucket, or in a folder that every host shares with the client"


def read_shards(transfer: Transfer, readings: list[Reading]) -> list[dict[Box, Shard]]:
    """Reads this host's shards of tensors, from one safetensors file at a time.

    Returns a dict for each of `readings`, which maps each shard's bounds in the tensor to its
    values.
    """
    by_file, made = defaultdict(list), {}
    for reading in readings:
        by_file[reading.stored.location, reading.stored.fingerprint].append(reading)
    for group in by_file.values():
        made.update(_read_file(transfer, group))
    return [made[reading.handle] for reading in readings]


def _read_file(transfer: Transfer, readings: list[Reading]) -> dict[int, dict[Box, Shard]]:
    with transfer.about(readings[0].stored):
        file, header = _open(readings[0].stored)
    threads, made, reads = ThreadPoolExecutor(file.readers, "safetensors"), {}, []
    try:
        for reading in readings:
            stored = reading.stored
            with transfer.about(stored):
                tensor = header.tensors.get(stored.name)
                if tensor is None or tensor.dtype is None or tensor.shape != stored.shape:
                    raise refusal(f"the file has no such tensor of shape {stored.shape}")
                shards = made[reading.handle] = arrays.empty_shards(reading)
                typed = {box: shard.view(np.dtype(stored.dtype)) for box, shard in shards.items()}
                plan = plan_reads(file, header, stored.name, typed)
                reads += [(stored, threads.submit(read)) for read in plan]
        for stored, future in reads:
            with transfer.about(stored):
                transfer.job.wait(future, stored.timeout)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)  # A stalled disk must not hold the job.
    return made


def _open(stored: Stored) -> tuple[File, Header]:
    try:
        file = open_file(stored.location)
        header = read_header(file, stored.location)
    except (FileNotFoundError, PermissionError) as error:
        text = f"this host cannot open the file ({error.strerror}). {_REMEDY}"
        raise refusal(text, Code.FAILED_PRECONDITION) from None
    if header.fingerprint != stored.fingerprint:
        text = f"this host's file is not the one that the client read. {_REMEDY}"
        raise refusal(text, Code.FAILED_PRECONDITION)
    return file, header
