"""The compilation cache, XLA flags, and compiling ahead of time."""

import os
import pickle
import re
import subprocess
import sys
import textwrap

import jax
import numpy as np
import pytest
from jax.experimental.serialize_executable import deserialize_and_load

import byways
from support import ROOT, client_command, sharded

DEMO = [sys.executable, ROOT / "examples/train_transformer.py", "--steps=2", "--layers=1"]
needs_loading = pytest.mark.skipif(
    jax.__version_info__ < (0, 12, 1), reason="older clients refuse to load an executable"
)


def origins(output):
    return set(re.findall(r"program \S+: (compiled|found in the scratch location)", output))


@pytest.mark.slow
@pytest.mark.heavy
def test_a_second_start_of_the_demo_compiles_nothing(processes, tmp_path):
    flags = ["--hosts=2", "--log-level=info", "--scratch", tmp_path / "scratch"]
    first, second = (processes.byways("run", *flags, "--", *DEMO).finish() for _ in range(2))
    assert origins(first) == {"compiled"}
    assert origins(second) == {"found in the scratch location"}
    losses = [re.findall(r"loss (\S+)", output) for output in (first, second)]
    assert len(losses[0]) == 2 and losses[0] == losses[1]


@pytest.mark.slow
def test_compile_with_no_cluster_and_start_later(processes, tmp_path):
    setup = """
        mesh = jax.sharding.Mesh(jax.devices(), "x")
        x = jax.device_put(np.arange(8, dtype="f"), jax.NamedSharding(mesh, jax.P("x")))
        step = jax.jit(lambda x: (x * x).sum())
    """
    ahead = """
        step.lower(x).compile()
        try:
            print(step(x))
        except jax.errors.JaxRuntimeError as error:
            print(error)
    """
    flags = ["--slices=2", "--scratch", tmp_path / "scratch"]
    output = processes.byways("compile", *flags, "--", *client_command(setup + ahead)).finish()
    assert "compiled 1 program, and found 0" in output and "starts no workers" in output
    # The program is called from another line this time.
    later = client_command(f"\n\n{setup}\n        print('sum', step(x))")
    output = processes.byways("run", *flags, "--log-level=info", "--", *later).finish()
    assert "sum 140.0" in output and origins(output) == {"found in the scratch location"}


@pytest.mark.slow
def test_xla_flags_reach_the_compiler_and_the_cache_key(processes, tmp_path):
    script = """
        text = jax.jit(lambda x: jax.lax.neg(-x)).lower(np.ones(4, "f")).compile().as_text()
        print("simplified:", "negate" not in text, sys.argv[1:])
    """

    def compile_with(*flags, variable=""):
        client = ["env", "XLA_FLAGS=", *client_command(script), "--xla_mine"]
        command = ["compile", "--scratch", tmp_path, *flags, *client]
        output = processes.byways(*command, env={"XLA_FLAGS": variable}).finish()
        assert "['--xla_mine']" in output
        return "simplified: True" in output, "compiled 1 program" in output

    assert compile_with() == (True, True)
    assert compile_with("--xla_disable_hlo_passes=algsimp") == (False, True)
    assert compile_with(variable="--xla_disable_hlo_passes=algsimp") == (False, False)


def test_a_cluster_passes_flags_on(tmp_path):
    dump = tmp_path / 'a "dump"'
    with byways.Cluster(xla_flags=[f"--xla_dump_to={dump}"], scratch=tmp_path / "scratch"):
        assert jax.jit(lambda x: x + 1)(np.float32(1)) == 2
    assert list(dump.glob("*after_optimizations*"))
    assert list(tmp_path.glob("scratch/compilation-cache/v1/programs/*"))


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--scratch=/dev/null/cache", "cannot use --scratch /dev/null/cache: .*Not a directory"),
        ("--scratch=ftp://host/cache", "is not a location"),
        ("--xla_no_such_flag=1", "(?s)Unknown flag.*xla_no_such_flag.*could not start with"),
    ],
)
def test_bad_settings_fail_at_start_up(processes, flag, message):
    output = processes.byways("proxy", "--port=0", flag).finish(1)
    assert re.search(message, output) and "started with status OK" not in output


COMPILE_LOCALLY = """
    import pickle, sys, jax, numpy as np
    from jax.experimental.serialize_executable import serialize
    root = lambda x: jax.numpy.linalg.cholesky(x.reshape(1, 1))[0, 0]  # It needs LAPACK.
    def build(ids):
        mesh = jax.sharding.Mesh(np.array(jax.devices())[ids], "x")
        x = jax.ShapeDtypeStruct((8, 4), "float32", sharding=jax.NamedSharding(mesh, jax.P("x")))
        step = jax.jit(lambda x: (x - x.mean(), root(x.sum() ** 2)), donate_argnums=0)
        return serialize(step.lower(x).compile())
    groups = dict(all=list(range(8)), some=[6, 1, 4, 3], one=[5], foreign=[7, 8])
    with open(sys.argv[1], "wb") as file:
        pickle.dump({name: (ids, build(ids)) for name, ids in groups.items()}, file)
"""


@pytest.fixture(scope="module")
def executables(tmp_path_factory):
    path = tmp_path_factory.mktemp("executables") / "steps"
    local = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "9"}
    subprocess.run(
        [sys.executable, "-c", textwrap.dedent(COMPILE_LOCALLY), path], env=local, check=True
    )
    return pickle.loads(path.read_bytes())


@needs_loading
@pytest.mark.parametrize("name", ["all", "some", "one"])
def test_a_serialized_executable_loads(devices, executables, name):
    ids, serialized = executables[name]
    step, value = deserialize_and_load(*serialized), np.arange(32, dtype="f").reshape(8, 4)
    for _ in range(2):
        x = jax.device_put(value, sharded([devices[at] for at in ids], "x"))
        centred, total = step(x)
        np.testing.assert_array_equal(centred, value - value.mean())
        assert total == value.sum() and x.is_deleted()
    assert step.memory_analysis().argument_size_in_bytes == value.nbytes // len(ids)


@needs_loading
def test_bad_executables_are_refused(devices, executables):
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"compiled for devices \[7, 8\]"):
        deserialize_and_load(*executables["foreign"][1])
    for rubbish in (b"rubbish", b"\xff" * (3 << 20)):
        with pytest.raises(jax.errors.JaxRuntimeError, match="not a whole serialized executable"):
            devices[0].client.deserialize_executable(rubbish, devices)
    blob, *trees = executables["all"][1]
    with pytest.raises(jax.errors.JaxRuntimeError, match="cannot load the executable"):
        deserialize_and_load(blob.replace(b"\x7fELF", b"\x7fFLE"), *trees)
    assert jax.numpy.ones(2).sum() == 2
