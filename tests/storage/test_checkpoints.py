"""Persistence, through Orbax and pathwaysutils."""

import datetime
import json
import os
import shutil
import subprocess
import sys
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest

from support import sharded

ocp = pytest.importorskip("orbax.checkpoint")
helper = pytest.importorskip("pathwaysutils.persistence.helper")
import tensorstore as ts  # noqa: E402
from orbax.checkpoint._src.metadata.array_metadata_store import Store  # noqa: E402
from orbax.checkpoint._src.serialization.cloud_pathways_array_handler import (  # noqa: E402
    CloudPathwaysArrayHandler,
)
from pathwaysutils.plugin_executable import PluginExecutable  # noqa: E402

MINUTE = datetime.timedelta(minutes=1)
SLICE_DOWN = ("DATA_LOSS", "INTERNAL", "NOT_FOUND", "DEADLINE_EXCEEDED")


def write(location, timeout=MINUTE, **arrays):
    return helper.write_arrays(str(location), list(arrays), list(arrays.values()), timeout)


def read(location, name, like, sharding, dtype=None):
    (array,), done = helper.read_arrays(
        str(location),
        [name],
        [np.dtype(dtype or like.dtype)],
        [like.shape],
        [sharding],
        sharding.mesh.devices,
        MINUTE,
    )
    done.result()
    return array


def refused(match, call, *arguments):
    with pytest.raises(jax.errors.JaxRuntimeError, match=match) as caught:
        call(*arguments)
    assert not any(word in str(caught.value) for word in SLICE_DOWN)


def grid(devices, *spec):
    return sharded(devices, *spec, shape=(2, -1), names=("a", "b"))


def checkpointer(on_workers, **options):
    arrays = CloudPathwaysArrayHandler if on_workers else ocp.type_handlers.ArrayHandler
    registry = ocp.type_handlers.create_type_handler_registry(
        (jax.Array, arrays(array_metadata_store=Store())), (int, ocp.type_handlers.ScalarHandler())
    )
    return ocp.Checkpointer(ocp.PyTreeCheckpointHandler(type_handler_registry=registry, **options))


def restore(folder, like):
    arguments = ocp.checkpoint_utils.construct_restore_args(like)
    return checkpointer(True).restore(folder, ocp.args.PyTreeRestore(like, restore_args=arguments))


def test_orbax_saves_on_the_workers_and_plain_orbax_reads_it(cluster, processes, tmp_path):
    """With each of Orbax's formats. Where there is a number, the client writes that part itself."""
    script = f"""
        import pathwaysutils, orbax.checkpoint as ocp, jax.numpy as jnp
        pathwaysutils.initialize()
        mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 4)), ("a", "b"))
        put = lambda x, *spec: jax.device_put(x, jax.NamedSharding(mesh, jax.P(*spec)))
        apart = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[4:], "x"), jax.P("x"))
        state = dict(
            w=put(np.arange(96.0).reshape(8, 12), "a", "b"),
            zeros=put(jnp.zeros((4, 3), jnp.bfloat16), "b"),
            scalar=put(np.int32(7)),
            key=put(jax.random.key(3)),
            apart=jax.device_put(np.arange(4), apart),  # Orbax sends a second request for it.
        )
        os.chdir({str(tmp_path)!r})
        with ocp.CheckpointManager(os.path.abspath("run")) as manager:
            manager.save(1, args=ocp.args.StandardSave(state))
        for ocdbt, zarr3 in np.ndindex(2, 2):
            handler = ocp.PyTreeCheckpointHandler(use_ocdbt=bool(ocdbt), use_zarr3=bool(zarr3))
            for extra in ({{}}, dict(step=5)):
                folder = os.path.abspath(f"format-{{ocdbt}}{{zarr3}}{{len(extra)}}")
                ocp.Checkpointer(handler).save(folder, state | extra)
                back = ocp.StandardCheckpointer().restore(folder, state | extra)
                assert back["key"] == state["key"] and back.get("step") == extra.get("step")
        assert back["w"].sharding == state["w"].sharding and (back["w"] == state["w"]).all()
    """
    processes.client(cluster.env | {"ENABLE_PATHWAYS_PERSISTENCE": "1"}, script).finish()
    folder = tmp_path / "run/1/default"
    assert json.loads((folder / "w/.zarray").read_text())["chunks"] == [4, 3]
    assert not [*tmp_path.rglob(".receipt*"), *tmp_path.rglob(".leaf*")]
    plain = f"""
        import glob, os, jax, numpy as np, orbax.checkpoint as ocp
        one = jax.sharding.SingleDeviceSharding(*jax.devices())
        like = lambda shape, dtype: jax.ShapeDtypeStruct(shape, dtype, sharding=one)
        arrays = dict(
            w=like((8, 12), "float32"), zeros=like((4, 3), "bfloat16"), scalar=like((), "int32"),
            key=like((), jax.random.key(0).dtype), apart=like((4,), "int32"),
        )
        saver = ocp.StandardCheckpointer()
        for folder in [{str(folder)!r}, *glob.glob({str(tmp_path / "format-*")!r})]:
            extra = dict(step=0) if folder.endswith("1") else {{}}
            state = saver.restore(folder, arrays | extra)
            np.testing.assert_array_equal(state["w"], np.arange(96.0).reshape(8, 12))
            assert not state["zeros"].any() and state["scalar"] == 7 and state["apart"][3] == 3
            assert state["key"] == jax.random.key(3) and state.get("step", 5) == 5
            assert saver.metadata(folder).item_metadata["w"].shape == (8, 12)
            print("read", folder)
        os.remove({str(folder / "w/1.2")!r})
        try:
            saver.restore({str(folder)!r}, arrays)
        except Exception:
            print("a lost chunk is an error")
    """
    local = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    output = processes.start(sys.executable, "-c", textwrap.dedent(plain), env=local).finish()
    assert output.count("read /") == 9 and "a lost chunk is an error" in output


@pytest.mark.slow
def test_version_1_saves_whole_and_in_parts_with_the_stock_client(cluster, processes, tmp_path):
    """A whole save under persistence needs the setting that the doctor names."""
    script = f"""
        import pathwaysutils, orbax.checkpoint.experimental.v1 as ocp
        pathwaysutils.initialize()
        os.chdir({str(tmp_path)!r})
        rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "d"), jax.P("d"))
        state = dict(a=jax.device_put(np.arange(8), rows), b=jax.device_put(-np.arange(8), rows))
        state["step"] = 7
        def check(name):
            back = ocp.load(os.path.abspath(name), state)
            assert jax.tree.all(jax.tree.map(np.array_equal, back, state))
        for ocdbt in (True, False):
            context, path = ocp.Context(), os.path.abspath(f"parts-{{ocdbt}}")
            context.array.saving.use_ocdbt = ocdbt
            with context:
                for name, value in state.items():
                    ocp.partial.save(path, {{name: value}})
                ocp.partial.finalize(path)
            check(path)
        context = ocp.Context()
        context.asynchronous.create_directories_asynchronously = False
        with context:
            ocp.save(os.path.abspath("whole"), state)
        check("whole")
        os.environ["ENABLE_PATHWAYS_PERSISTENCE"] = "0"
        ocp.save(os.path.abspath("by-the-client"), state)
        check("by-the-client")
    """
    processes.client(cluster.env | {"ENABLE_PATHWAYS_PERSISTENCE": "1"}, script).finish()
    by_workers = {path.relative_to(tmp_path).parts[0] for path in tmp_path.glob("*/*/b/7")}
    assert by_workers == {"parts-True", "parts-False", "whole"}
    for name in by_workers:  # NumPy targets have plain Orbax read it.
        back = ocp.v1.load(tmp_path / name, {"a": np.zeros(8), "b": np.zeros(8), "step": 0})
        assert (back["a"][7], back["b"][7], back["step"]) == (7, -7, 7)


def as_tensorstore_reads_it(location, name):
    """In each format that Orbax may say that it has."""
    root = {"driver": "file", "path": f"{location}/"}
    for store in (root, {"driver": "ocdbt", "base": root}):
        for driver in ("zarr", "zarr3"):
            spec = {"driver": driver, "kvstore": store, "path": name}
            yield ts.open(spec | {"fill_missing_data_reads": False}).result().read().result()


def test_saves_at_the_same_time_share_one_index(devices, tmp_path):
    arrays = {f"é/{n}": jax.device_put(np.arange(4) + n, devices[n]) for n in range(8)}
    for saving in [write(tmp_path, **{name: array}) for name, array in arrays.items()]:
        saving.result()
    for name, array in arrays.items():
        for stored in as_tensorstore_reads_it(tmp_path, name):
            np.testing.assert_array_equal(stored, array)


def test_an_empty_array_passes_orbaxs_check_of_the_index(devices, tmp_path):
    like = {"w": jax.device_put(np.zeros((8, 0), "f"), sharded(devices, "x")), "step": 5}
    checkpointer(True).save(tmp_path / "c", like)
    assert restore(tmp_path / "c", like)["w"].shape == (8, 0)


def test_a_checkpoint_of_the_first_release_opens(devices, tmp_path):
    """It has only zarr 2, whatever its `_METADATA` says."""
    like = {"w": jax.device_put(np.arange(8, dtype="f"), sharded(devices, "x"))}
    checkpointer(True).save(tmp_path / "c", like)
    for name in ("manifest.ocdbt", "w/zarr.json"):
        (tmp_path / "c" / name).unlink()
    np.testing.assert_array_equal(restore(tmp_path / "c", like)["w"], np.arange(8))


@pytest.mark.parametrize("ocdbt", [False, True])
@pytest.mark.parametrize("zarr3", [False, True])
def test_restores_orbaxs_own_formats(devices, tmp_path, ocdbt, zarr3):
    values = {"w": np.arange(192, dtype="f").reshape(8, 24), "n": {"b": np.int32(3)}}
    shardings = {"w": sharded(devices[:4], "x"), "n": {"b": sharded(devices[:4])}}
    writer = checkpointer(False, use_ocdbt=ocdbt, use_zarr3=zarr3)
    writer.save(tmp_path / "c", jax.device_put(values, shardings))
    assert (tmp_path / "c/manifest.ocdbt").exists() == ocdbt
    assert ocdbt or (tmp_path / "c/w/zarr.json").exists() == zarr3
    like = jax.device_put(values, {"w": grid(devices, "a", "b"), "n": {"b": grid(devices)}})
    restored = restore(tmp_path / "c", like)
    assert restored["w"].sharding == like["w"].sharding
    jax.tree.map(np.testing.assert_array_equal, restored, values)


def test_restores_into_any_sharding(devices, tmp_path):
    value = np.random.default_rng(0).normal(size=(8, 24)).astype("f")
    shardings = [
        grid(devices, "a", "b"),
        grid(devices[::-1], None, ("b", "a")),
        grid(devices, "b"),
        sharded(devices[1:7], None, "x"),
        sharded(devices[2:6]),
        sharded(devices[5:6]),
    ]
    for index, source in enumerate(shardings):
        write(tmp_path, **{f"w{index}": jax.device_put(value, source)}).result()
        for target in shardings:
            array = read(tmp_path, f"w{index}", value, target)
            for shard in array.addressable_shards:
                np.testing.assert_array_equal(shard.data, value[shard.index])


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "bfloat16", "float16", "uint32"])
@pytest.mark.parametrize("shape", [(), (8, 3), (8, 0)])
def test_types_and_shapes(devices, tmp_path, dtype, shape):
    value = (np.arange(np.prod(shape)) % 3).reshape(shape).astype(dtype)
    sharding = sharded(devices, *["x"][: len(shape)])
    write(tmp_path, w=jax.device_put(value, sharding)).result()
    np.testing.assert_array_equal(read(tmp_path, "w", value, sharding), value, strict=True)
    for stored in as_tensorstore_reads_it(tmp_path, "w"):
        np.testing.assert_array_equal(stored, value, strict=True)


def test_a_restore_casts(devices, tmp_path):
    value, sharding = np.linspace(-3, 3, 16, dtype="f"), sharded(devices, "x")
    write(tmp_path, w=jax.device_put(value, sharding)).result()
    cast = read(tmp_path, "w", value, sharding, jnp.bfloat16)
    np.testing.assert_array_equal(cast, value.astype(jnp.bfloat16), strict=True)


def test_large_shards_are_cut_and_stay_off_the_head(cluster, devices, tmp_path):
    sharding = sharded(devices[:4:2], "x")
    make = jax.jit(
        lambda: jax.random.bits(jax.random.key(0), (10, 1 << 20)), out_shardings=sharding
    )
    value, proxy = make().block_until_ready(), psutil.Process(cluster.pids["proxy"])
    before = proxy.io_counters().read_chars
    write(tmp_path, w=value).result()
    restored = read(tmp_path, "w", value, sharded(devices[:4:2], None, "x"))
    assert proxy.io_counters().read_chars - before < value.nbytes // 100
    assert len(list((tmp_path / "w").glob("[0-9]*"))) > 2
    assert (restored == value).all()
    for stored in as_tensorstore_reads_it(tmp_path, "w"):
        assert (stored == np.asarray(value)).all()


def test_a_save_overlaps_steps_that_donate_its_arrays(cluster, devices, tmp_path):
    """One host of the array cannot finish the save while the other goes on training."""
    step = jax.jit(lambda x: x + 1, donate_argnums=0)
    state = step(jax.device_put(np.zeros(1 << 16, "f"), sharded(devices[:4], "x")))
    (tmp_path / "w").mkdir()
    # TensorStore reads this name before it writes, and opening a pipe waits for its other end.
    os.mkfifo(tmp_path / "w/zarr.json")
    saving = write(tmp_path, w=state)
    for _ in range(20):
        state = step(state)
    np.testing.assert_array_equal(state, 21)
    assert not saving.done()
    release = os.open(tmp_path / "w/zarr.json", os.O_RDWR)
    (tmp_path / "w/zarr.json").unlink()
    saving.result()
    os.close(release)
    np.testing.assert_array_equal(read(tmp_path, "w", state, state.sharding), 1)


def test_what_is_missing_or_damaged_is_an_error(devices, tmp_path):
    value, sharding = np.zeros((8, 4), "f"), sharded(devices, "x")
    write(tmp_path, w=jax.device_put(value, sharding)).result()
    refused("nothing: there is no such array", read, tmp_path, "nothing", value, sharding)
    refused(r"saved with shape \(8, 4\)", read, tmp_path, "w", value[:, :2], sharding)
    (tmp_path / "w/5.0").write_bytes(b"rubbish")
    refused("could not restore .*/w", read, tmp_path, "w", value, sharding)
    (tmp_path / "w/5.0").unlink()
    refused("could not restore .*/w.* missing", read, tmp_path, "w", value, sharding)


def test_a_save_never_overwrites_an_array(devices, tmp_path):
    ones = jax.device_put(np.ones(8, "f"), sharded(devices, "x"))
    write(tmp_path, w=ones).result()
    refused("there already", write(tmp_path, w=ones * 2).result)
    np.testing.assert_array_equal(read(tmp_path, "w", ones, ones.sharding), 1)
    shutil.rmtree(tmp_path / "w")  # The index still names it.
    refused("no such array", read, tmp_path, "w", ones, ones.sharding)
    write(tmp_path, w=ones * 3).result()
    np.testing.assert_array_equal(list(as_tensorstore_reads_it(tmp_path, "w")), 3)
    checkpointer(False).save(tmp_path / "orbax", {"w": ones})
    refused("there already", write(tmp_path / "orbax", w=ones).result)


def test_a_failed_array_is_not_saved(devices, tmp_path):
    ones = jax.device_put(np.ones(8, "f"), sharded(devices, "x"))
    (failed,), done = helper.read_arrays(
        str(tmp_path), ["absent"], [ones.dtype], [ones.shape], [ones.sharding], devices, MINUTE
    )
    refused("no such array", write(tmp_path, w=failed + 1).result)
    refused("no such array", done.result)
    assert not (tmp_path / "w/.zarray").exists()


def test_a_save_ends_at_its_timeout(devices, tmp_path):
    ones = jax.device_put(np.ones(8, "f"), sharded(devices, "x"))
    brief = datetime.timedelta(microseconds=1)
    refused("longer than its timeout", write(tmp_path, brief, w=ones).result)
    assert not (tmp_path / "w/.zarray").exists()


def test_a_full_disk_leaves_earlier_checkpoints_whole(devices, tmp_path):
    mount = ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", tmp_path]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs the right to mount a small file system")
    try:
        noise = np.random.default_rng(0).integers(1 << 31, size=1 << 19, dtype="uint32")
        small, large = (jax.device_put(x, sharded(devices, "x")) for x in (noise[:64], noise))
        checkpointer(True, use_ocdbt=False).save(tmp_path / "1", {"w": small})
        refused("RESOURCE_EXHAUSTED.*No space left", write(tmp_path / "2", w=large).result)
        refused("no such array", read, tmp_path / "2", "w", large, large.sharding)
        np.testing.assert_array_equal(restore(tmp_path / "1", {"w": small})["w"], noise[:64])
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_the_single_array_requests(devices, tmp_path):
    array = jax.device_put(np.arange(8, dtype="f"), sharded(devices, "x"))
    request = helper.get_write_request(str(tmp_path), "w", array, MINUTE)
    PluginExecutable(request).call([array])[1].result()
    request = helper.get_read_request(
        str(tmp_path), "w", array.dtype, array.shape, array.sharding, devices, MINUTE
    )
    (restored,), done = PluginExecutable(request).call([], [array.sharding], [array.aval])
    done.result()
    np.testing.assert_array_equal(restored, np.arange(8))


@pytest.mark.parametrize(
    ("location", "name", "message"),
    [
        ("relative/path", "w", "is not a location"),
        ("http://host/path", "w", "is not a location"),
        ("/tmp", "../w", "plain relative path"),
        ("/tmp", "", "plain relative path"),
    ],
)
def test_bad_places_are_refused(devices, location, name, message):
    refused(message, lambda: write(location, **{name: jnp.ones(2)}))


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        '{"somethingNew": {}}',
        '{"reshardRequest": {"inSharding": 3}}',
        '{"profileRequest": {"traceLocation": "/tmp", "maxNumHosts": -1}}',
        '{"profileRequest":' + "[" * 100_000 + "]" * 100_000 + "}",
    ],
    ids=lambda text: text[:24],
)
def test_malformed_programs_are_refused(devices, text):
    refused("Bad PluginProgram", PluginExecutable, text)
    assert jnp.ones(2).sum() == 2
