"""Published weights, read by the workers, against what the format's own library wrote."""

import json
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

import byways
from byways.client import weights
from scraping import scrape
from striking import frozen, strike
from support import assert_ordinary, error_of, sharded, wait_until, worker_pid

NUMBERS = np.random.default_rng(0)
TENSORS = {
    "embed.weight": NUMBERS.normal(size=(1024, 1536)).astype(jnp.bfloat16),
    "layers.0.up": NUMBERS.normal(size=(512, 2048)).astype(np.float32),
    "layers.1.up": NUMBERS.normal(size=(8, 16, 8)).astype(np.float16),
    "/odd/../näme": NUMBERS.integers(-99, 99, (8, 8), np.int8),
    "steps": np.array(7),
    "nothing": np.zeros((0, 8), np.float32),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    files = {name: f"model-{n % 2}.safetensors" for n, name in enumerate(TENSORS)}
    for file in set(files.values()):
        save_file({name: TENSORS[name] for name in files if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


def like(name, sharding=None, dtype=np.float32):
    return jax.ShapeDtypeStruct(TENSORS[name].shape, dtype, sharding=sharding)


def uploaded(cluster):
    """Workers report once a second, so this waits until they have told of a last upload."""

    def total():
        rows = scrape(cluster).items()
        return sum(n for row, n in rows if "transfer_bytes" in row and "host_to_device" in row)

    before, marker = total(), np.zeros(8 << 12, np.uint8)
    jax.device_put(marker, sharded(jax.devices(), "x")).block_until_ready()
    wait_until(lambda: total() >= before + marker.size, "the workers to report")
    return total() - marker.size


@pytest.mark.parametrize("upload", [False, True])
def test_every_tensor_comes_with_its_sharding_and_type(cluster, model, upload):
    grid = sharded(jax.devices(), "x", "y", shape=(4, 2), names=("x", "y"))

    def place(name, shape):
        return grid if len(shape) > 1 and all(shape) else sharded(jax.devices()[2:5])

    before = uploaded(cluster)
    loaded = byways.load_safetensors(model, sharding=place, dtype=np.float32, upload=upload)
    share = (uploaded(cluster) - before) / sum(each.nbytes for each in TENSORS.values())
    assert share > 0.01 if upload else share < 0.01
    assert loaded.keys() == TENSORS.keys()
    for name, value in TENSORS.items():
        expected = value.astype(
            {"i": "i4" if value.itemsize > 4 else "i1"}.get(value.dtype.kind, "f")
        )
        assert loaded[name].sharding == place(name, value.shape) and loaded[name].committed
        np.testing.assert_array_equal(loaded[name], expected, strict=True)


def test_a_tree_names_its_tensors_and_may_span_clients(cluster, model, monkeypatch):
    monkeypatch.chdir(model.parent)
    columns, host = sharded(jax.devices(), None, "x"), sharded(jax.devices("cpu")[:1])
    tree = {
        "embed": {"weight": like("embed.weight", columns.with_memory_kind("pinned_host"))},
        "layers": [
            {"up": like("layers.0.up", dtype=jnp.bfloat16)},
            {"up": like("layers.1.up", host)},
        ],
    }
    loaded = byways.load_safetensors(model.name, tree, sharding=columns)
    arrays = jax.tree.leaves(loaded)
    assert jax.tree.structure(loaded) == jax.tree.structure(tree)
    assert [a.sharding for a in arrays] == [tree["embed"]["weight"].sharding, columns, host]
    for array, wanted, value in zip(arrays, jax.tree.leaves(tree), TENSORS.values(), strict=False):
        np.testing.assert_array_equal(array, value.astype(wanted.dtype), strict=True)


def test_shapes_from_eval_shape_take_the_current_mesh(cluster, model):
    with jax.set_mesh(jax.make_mesh((4,), ("x",), devices=jax.devices()[:4])):
        shapes = jax.eval_shape(lambda: jnp.zeros((512, 2048), out_sharding=jax.P("x")))
        loaded = byways.load_safetensors(model, {"layers.0.up": shapes})["layers.0.up"]
        assert jax.typeof(loaded).sharding.spec == jax.P("x", None)
        np.testing.assert_array_equal(loaded * 2, TENSORS["layers.0.up"] * 2)


def test_mistakes_are_named(cluster, model):
    thirds, wrong = sharded(jax.devices()[:3], "x"), jax.ShapeDtypeStruct((2048, 512), "f")
    for cause, path, options in [
        ("there is no .*/absent", model / "absent", {}),
        ("is not a safetensors file", __file__, {}),
        ("has no .*safetensors file", os.path.dirname(__file__), {}),
        (
            "no tensor 'layer.0.up'. The nearest are 'layers.0.up'",
            model,
            {"like": {"layer.0.up": wrong}},
        ),
        (r"has shape \(512, 2048\), not \(2048, 512\)", model, {"like": {"layers.0.up": wrong}}),
        ("of shape .* does not fit its sharding", model, {"sharding": thirds}),
        ("for a sharding", model, {"sharding": jax.P()}),
        ("give an array", model, {"like": {"steps": 7}}),
        ("is not a location", "https://example.org/model", {}),
    ]:
        with pytest.raises(byways.BywaysError, match=cause):
            byways.load_safetensors(path, **options)


@pytest.mark.parametrize("fate", ["deleted", "truncated", "replaced"])
def test_a_worker_whose_file_is_not_the_clients_says_so(cluster, tmp_path, monkeypatch, fate):
    path, find = tmp_path / "model.safetensors", weights.find_tensors
    save_file({"w": np.zeros(1 << 16, "f")}, path)
    cause, change = {
        "deleted": ("this host cannot open the file", path.unlink),
        "truncated": ("is truncated", lambda: os.truncate(path, 999)),
        "replaced": ("is not the one", lambda: save_file({"w": np.ones(1 << 16, "f")}, path)),
    }[fate]
    monkeypatch.setattr(weights, "find_tensors", lambda where: (find(where), change())[0])
    with pytest.raises(byways.BywaysError, match=f"{path}.*{cause}.*upload=True") as caught:
        byways.load_safetensors(path)
    assert_ordinary(str(caught.value))


@pytest.mark.parametrize("persistence", "01")
def test_orbax_loads_them(cluster, model, monkeypatch, persistence):
    ocp = pytest.importorskip("orbax.checkpoint.experimental.v1")
    monkeypatch.setenv("ENABLE_PATHWAYS_PERSISTENCE", persistence)
    rows, columns = sharded(jax.devices(), "x"), sharded(jax.devices(), None, "x")
    wanted = {
        "embed.weight": like("embed.weight", rows),
        "layers.0.up": like("layers.0.up", columns),
    }
    with ocp.Context(checkpoint_layout=ocp.options.CheckpointLayout.SAFETENSORS):
        before, loaded = uploaded(cluster), ocp.load(model, wanted)
        share = (uploaded(cluster) - before) / sum(TENSORS[name].nbytes for name in wanted)
        assert share < 0.01 if persistence == "1" else share > 0.01
        for name, array in loaded.items():
            assert array.sharding == wanted[name].sharding
            np.testing.assert_array_equal(array, TENSORS[name].astype("f"), strict=True)
        assert loaded.keys() == wanted.keys() and ocp.load(model)["steps"] == 7
        with pytest.raises(KeyError, match="no tensor 'head'"):
            ocp.load(model, {"head": like("steps")})
        with pytest.raises(ValueError, match="has shape"):
            ocp.load(model, {"layers.0.up": like("steps")})


@pytest.mark.slow
def test_repair_reads_the_file_again_unless_it_has_changed(start_cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("BYWAYS_PLUGIN", "1")
    cluster, paths = start_cluster(2, 1), [tmp_path / name for name in ("kept", "changed")]
    for path in paths:
        save_file({"w": np.arange(1 << 20, dtype="f")}, path)
    with frozen(worker_pid(cluster, 1)):  # No safe copy can be made meanwhile.
        kept, changed = (byways.load_safetensors(path)["w"] for path in paths)
        with paths[1].open("r+b") as file:  # These bytes are not in the file's fingerprint.
            file.seek(5000)
            file.write(b"other")
        strike(cluster, 0)
    np.testing.assert_array_equal(kept + 1, np.arange(1 << 20) + 1)
    assert "has changed since" in error_of(changed + 1)
