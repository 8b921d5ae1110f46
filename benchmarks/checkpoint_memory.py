"""How much the client and the proxy grow while Orbax saves and restores a large checkpoint.

    python benchmarks/checkpoint_memory.py [--gib 2] [--folder PATH] [--safetensors]

With --safetensors, the work is `byways.load_safetensors` instead.
Growth is the kernel's high-water mark of resident memory, less the resident memory at the start.
"""

import argparse
import os
import re
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

import byways

LIMIT_MIB = 200
ARRAY_SHAPE = (4096, 4096)  # 64 MiB of 32-bit words


def memory_mib(pid, field):
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def watch_memory(cluster):
    """Returns a function that gives the growth of the client and the proxy since now."""
    pids = {"client": os.getpid(), "proxy": cluster.pids["proxy"]}
    for pid in pids.values():
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # Resets the high-water mark.
    before = {name: memory_mib(pid, "VmRSS") for name, pid in pids.items()}
    return lambda: {name: memory_mib(pid, "VmHWM") - before[name] for name, pid in pids.items()}


def measure_safetensors(cluster, folder, count):
    import jax
    from safetensors.numpy import save_file

    def values(seed):
        return np.random.default_rng(seed).integers(1 << 32, size=ARRAY_SHAPE, dtype=np.uint32)

    def traffic():  # The bytes that the proxy has read and written, on sockets too.
        counters = psutil.Process(cluster.pids["proxy"]).io_counters()
        return counters.read_chars + counters.write_chars

    folder.mkdir()
    for seed in range(count):
        save_file({str(seed): values(seed)}, folder / f"{seed}.safetensors")
    columns = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P(None, "x"))
    load, before, grown = byways.load_safetensors, traffic(), watch_memory(cluster)
    loaded = load(folder, sharding=columns)
    growth = grown()
    print(f"{traffic() - before:,} bytes passed the proxy, for {count / 16:g} GiB of weights")
    assert all(np.array_equal(loaded.pop(str(seed)), values(seed)) for seed in range(count))
    return growth


def measure(cluster, folder, count):
    import jax
    import orbax.checkpoint as ocp
    import pathwaysutils

    pathwaysutils.initialize()
    mesh = jax.sharding.Mesh(jax.devices(), "x")
    rows, columns = (jax.NamedSharding(mesh, spec) for spec in (jax.P("x"), jax.P(None, "x")))
    # Random bits, which do not compress.
    make = jax.jit(
        lambda seed: jax.random.bits(jax.random.key(seed), ARRAY_SHAPE), out_shardings=rows
    )
    state = jax.block_until_ready({f"w{seed}": make(seed) for seed in range(count)})
    like = {n: jax.ShapeDtypeStruct(w.shape, w.dtype, sharding=columns) for n, w in state.items()}
    saver = ocp.StandardCheckpointer(use_ocdbt=False)

    grown, began = watch_memory(cluster), time.monotonic()
    saver.save(folder, state)
    saver.wait_until_finished()
    saved = time.monotonic()
    restored = jax.block_until_ready(saver.restore(folder, like))
    print(f"saved in {saved - began:.1f} s, restored in {time.monotonic() - saved:.1f} s")
    growth = grown()

    same = jax.jit(lambda one, other: (one == other).all())
    assert all(np.asarray(same(state[name], restored[name])) for name in state)
    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    print(f"{size / 2**30:.2f} GiB on disk, and every restored value is right")
    return growth


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gib", type=float, default=2.0)
    parser.add_argument("--folder", help="where to put the checkpoint (default: $TMPDIR)")
    parser.add_argument("--safetensors", action="store_true")
    options = parser.parse_args()
    os.environ["ENABLE_PATHWAYS_PERSISTENCE"] = "1"
    with (
        tempfile.TemporaryDirectory(dir=options.folder) as folder,
        byways.Cluster(hosts=2) as cluster,
    ):
        count = max(round(options.gib * 16), 1)
        chosen = measure_safetensors if options.safetensors else measure
        growth = chosen(cluster, Path(folder).absolute() / "checkpoint", count)
    for name, mib in growth.items():
        print(f"the {name} grew by {mib:.1f} MiB")
    if max(growth.values()) >= LIMIT_MIB:
        raise SystemExit(f"that is over the limit of {LIMIT_MIB} MiB")


if __name__ == "__main__":
    main()
