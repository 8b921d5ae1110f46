"""Saves an array from the workers and restores it, with the requests that Orbax sends."""

import shutil
from pathlib import Path
from typing import Any

import jax

from byways.base.stores import open_store
from byways.client.builtin import load_builtin
from byways.diagnosis.check.figures import Figures
from byways.diagnosis.check.probes import by_rows, expect, random_integers


def _run(
    kind: str, location: str, ids: list[int], shape: Any, timeout: float, *arguments: Any
) -> Any:
    sharding = by_rows(ids)
    request = {
        "b64_location": location.encode(),
        "b64_name": b"values",
        "b64_hlo_sharding_string": sharding._to_xla_hlo_sharding(2).to_proto().SerializeToString(),
        "devices": {"device_ids": ids},
        "shape": shape,
        "timeout": {"seconds": int(timeout)},
    }
    program = load_builtin(sharding.mesh.devices[0].client, {kind: request})
    execution = program.execute_sharded(arguments, with_tokens=True)
    execution.consume_token().block_until_ready()
    return execution.disassemble_into_single_device_arrays()


def try_checkpoint(ids: list[int], location: str, timeout: float) -> Figures:
    """Tests that all workers share the storage at `location`.

    It saves an array from the devices `ids`, and restores it on the same devices in reverse order,
    so that hosts read what others wrote.
    """
    values, readers = random_integers(len(ids), 256), ids[::-1]
    array = jax.device_put(values, by_rows(ids))
    _run("persistence_write_request", location, ids, values.shape, timeout, array)
    typed = {"xla_primitive_type_str": "U32", "dimensions": values.shape}
    (shards,) = _run("persistence_read_request", location, readers, typed, timeout)
    restored = jax.make_array_from_single_device_arrays(values.shape, by_rows(readers), shards)
    expect("a restored checkpoint", restored, values)
    return {}


def remove(location: str, timeout: float) -> bool:
    """Deletes the test checkpoint. Returns whether this machine found and deleted it."""
    if "://" not in location:
        found = Path(location).exists()
        shutil.rmtree(location, ignore_errors=True)
        return found and not Path(location).exists()
    store = open_store(location, timeout)
    keys = store.keys()
    for key in keys:
        store.delete(key)
    return bool(keys)
