"""Orbax with persistence and the plugin, against Orbax on the client's own CPU devices."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.layout import Format, Layout

from scraping import scrape
from support import sharded, slow

ocp = pytest.importorskip("orbax.checkpoint")
from orbax.checkpoint import v1  # noqa: E402


@pytest.fixture(autouse=True)
def persistence(cluster, monkeypatch):
    monkeypatch.setenv("ENABLE_PATHWAYS_PERSISTENCE", "1")


def state_on(devices):
    split, whole = sharded(devices, "x"), sharded(devices)
    numbers = np.arange(32).reshape(8, 4) % 7
    keys = jax.random.split(jax.device_put(jax.random.key(3), devices[0]), 8)
    return {
        "w": jax.device_put(numbers.astype("f"), split),
        "narrow": {
            name: jax.device_put(numbers.astype(getattr(jnp, name)), split)
            for name in ("float8_e4m3fn", "int4", "complex64")
        },
        "key": jax.device_put(jax.random.key(3), whole),
        "keys": jax.device_put(keys, split),
        "rbg": jax.device_put(jax.random.key(4, impl="rbg"), whole),
        "single": jax.device_put(np.int32(7), devices[5]),
        "offloaded": jax.device_put(numbers.astype("f"), split.with_memory_kind("pinned_host")),
        "step": 5,
    }


def abstract(state):
    def like(x):
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding)

    return jax.tree.map(lambda x: like(x) if isinstance(x, jax.Array) else x, state)


def assert_same(restored, expected):
    def compare(a, b):
        if isinstance(b, jax.Array):
            assert (
                jax.typeof(a) == jax.typeof(b) and a.sharding.memory_kind == b.sharding.memory_kind
            )
            assert a.sharding.is_equivalent_to(b.sharding, b.ndim)
            if jax.dtypes.issubdtype(b.dtype, jax.dtypes.prng_key):
                a, b = jax.random.key_data(a), jax.random.key_data(b)
        np.testing.assert_array_equal(a, b)

    jax.tree.map(compare, restored, expected)


def with_version_0(ocdbt, zarr3):
    def save(folder, state):
        handler = ocp.PyTreeCheckpointHandler(use_ocdbt=ocdbt, use_zarr3=zarr3)
        ocp.Checkpointer(handler).save(folder, state)

    return save, ocp.StandardCheckpointer().restore


def with_version_1(choice):
    def within(function):
        def call(*arguments):
            context = v1.Context()
            context.pathways.checkpointing_impl = choice
            with context:
                return function(*arguments)

        return call

    return within(v1.save), within(v1.load)


WAYS = {
    "default": lambda: with_version_0(True, False),
    "plain zarr 3": lambda: with_version_0(False, True),
    "version 1": lambda: with_version_1(None),
    "as MaxText": lambda: with_version_1(ocp.pathways.CheckpointingImpl.NO_DISPATCHER),
}


@pytest.mark.parametrize("way", WAYS)
def test_the_cluster_and_local_devices_read_each_others_checkpoints(devices, tmp_path, way):
    (save, restore), remote, local = WAYS[way](), state_on(devices), state_on(jax.devices("cpu"))
    save(tmp_path / "remote", remote)
    save(tmp_path / "local", local)
    assert list(tmp_path.glob("remote/**/w/7.0")), "the workers did not write it"
    assert not list(tmp_path.glob("local/**/w/7.0"))
    assert bool(list(tmp_path.glob("remote/**/manifest.ocdbt"))) == (way != "plain zarr 3")
    assert_same(restore(tmp_path / "remote", abstract(remote)), remote)
    assert_same(restore(tmp_path / "local", abstract(remote)), remote)
    assert_same(restore(tmp_path / "remote", abstract(local)), local)


def test_partial_saves_make_one_checkpoint(devices, tmp_path):
    remote, local = state_on(devices), state_on(jax.devices("cpu"))
    names = list(remote)
    for part in (names[:2], names[2:5], names[5:]):
        v1.partial.save(tmp_path / "c", {name: remote[name] for name in part})
    with pytest.raises(Exception, match="REPLACEMENT"):
        v1.partial.save(tmp_path / "c", {"w": remote["w"][:2] + 1})
    v1.partial.finalize(tmp_path / "c")
    assert list(tmp_path.glob("c/**/w/7.0")), "the workers did not write it"
    assert_same(v1.load(tmp_path / "c", abstract(remote)), remote)
    assert_same(v1.load(tmp_path / "c", abstract(local)), local)


@pytest.mark.filterwarnings("ignore:Sharding info not provided")
@pytest.mark.parametrize("way", ["default", "version 1"])
def test_arrays_on_the_clients_cpu_are_saved_beside_the_workers(devices, tmp_path, way):
    (save, restore), remote, local = WAYS[way](), state_on(devices), state_on(jax.devices("cpu"))
    state = {"a": remote, "b": local}
    save(tmp_path / "c", state)
    assert list(tmp_path.glob("c/**/a.w/7.0")) and not list(tmp_path.glob("c/**/b.w/7.0"))
    swapped = {"a": local, "b": remote}
    assert_same(restore(tmp_path / "c", abstract(swapped)), swapped)
    as_saved = restore(tmp_path / "c")["b"]
    assert as_saved["single"].devices() == {devices[5]} and as_saved["single"] == 7
    assert as_saved["key"] == remote["key"]


def test_no_array_passes_through_the_head(cluster, devices, tmp_path, monkeypatch):
    def through_the_head(name):
        def count():
            rows = scrape(cluster).items()
            return sum(n for row, n in rows if row.startswith("byways_transfer_bytes_total"))

        before, (save, restore) = count(), WAYS["as MaxText"]()
        save(tmp_path / name, state)
        saved = count()
        restored = jax.block_until_ready(restore(tmp_path / name, abstract(state)))
        moved = saved - before, count() - saved
        assert_same(restored, state)
        return moved

    state = {"w": jax.device_put(np.arange(1 << 20), sharded(devices, "x")) + 1}
    jax.block_until_ready(state)
    assert max(through_the_head("workers")) < 1000
    monkeypatch.delenv("ENABLE_PATHWAYS_PERSISTENCE")
    state = {"w": state["w"] + 1}
    assert min(through_the_head("client")) >= state["w"].nbytes


def test_casts_padding_layouts_and_explicit_axes_are_as_on_local_devices(devices, tmp_path):
    def run(devices, folder):
        split, saver = sharded(devices, "x"), ocp.PyTreeCheckpointer()
        explicit = jax.sharding.Mesh(devices, "x", axis_types=(jax.sharding.AxisType.Explicit,))
        value = jax.device_put(np.linspace(0, 9, 32, dtype="f").reshape(8, 4), split)
        asked = {
            "cast": {"sharding": split},
            "padded": {"sharding": split, "global_shape": (16, 3), "strict": False},
            "columns": {"sharding": Format(Layout((1, 0)), split)},
            "explicit": {"sharding": jax.NamedSharding(explicit, jax.P("x")), "dtype": jnp.int8},
            "as_saved": {},
        }
        casts = {
            name: ocp.SaveArgs(dtype=np.dtype(jnp.bfloat16) if name == "cast" else None)
            for name in asked
        }
        saver.save(folder, dict.fromkeys(asked, value), save_args=casts)
        arguments = {name: ocp.ArrayRestoreArgs(**options) for name, options in asked.items()}
        if devices[0].client is not jax.devices()[0].client:  # Orbax would look up the cluster's.
            arguments["as_saved"] = ocp.ArrayRestoreArgs(sharding=split)
        restored = saver.restore(folder, restore_args=arguments)
        assert restored["columns"].format.layout.major_to_minor == (1, 0)
        return {
            name: (str(jax.typeof(x)), x.sharding.spec, x.tolist()) for name, x in restored.items()
        }

    with pytest.warns(UserWarning, match="Sharding info not provided"):
        remote = run(devices, tmp_path / "remote")
    assert remote == run(jax.devices("cpu"), tmp_path / "local")
    assert json.loads((tmp_path / "remote/cast/.zarray").read_text())["dtype"] == "bfloat16"


def test_a_checkpoint_of_the_first_release_opens(devices, tmp_path):
    """It has only zarr 2, whatever its `_METADATA` says."""
    state, (save, restore) = state_on(devices), WAYS["default"]()
    del state["step"]
    save(tmp_path / "c", state)
    for path in [
        tmp_path / "c/manifest.ocdbt",
        tmp_path / "c/_sharding",
        *tmp_path.rglob("zarr.json"),
    ]:
        path.unlink()
    assert_same(restore(tmp_path / "c", abstract(state)), state)


@pytest.mark.parametrize("first", ["pathwaysutils", slow("the connection")])
def test_an_abstract_key_is_restored(cluster, start_client, tmp_path, first):
    """Orbax may be imported before the plugin is loaded, or after."""
    script = f"""
        if early := {first == "pathwaysutils"}:
            import pathwaysutils
            pathwaysutils.initialize()
        whole = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), ("x",)), jax.P())
        assert ("orbax" in sys.modules) == early
        import orbax.checkpoint as ocp
        key, folder = jax.device_put(jax.random.key(3), whole), {str(tmp_path / "c")!r}
        with ocp.StandardCheckpointer(use_ocdbt=False) as saver:
            saver.save(folder, dict(key=key))
            saver.wait_until_finished()
            like = jax.ShapeDtypeStruct(key.shape, key.dtype, sharding=whole)
            print("key", jax.random.key_data(saver.restore(folder, dict(key=like))["key"]))
    """
    output = start_client(cluster.env, script).finish()
    assert "key [0 3]" in output and "byways:" not in output
