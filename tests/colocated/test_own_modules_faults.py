"""The user's modules with whole programs, stock clients, new sidecars and other file systems."""

import importlib
import os
import pkgutil
import sys

import jax
import numpy as np
import pytest
from jax.experimental.colocated_python import (
    colocated_cpu_devices,
    colocated_python,
    colocated_python_class,
)

import byways
from byways.client.environment import pointed_at
from namespaces import needs_namespaces
from striking import strike, wait_until_safe
from support import error_of, sharded, slow

pytest.importorskip("cloudpickle")

PLUGIN = {"BYWAYS_PLUGIN": "1"}
SETUP = """
import importlib, pathlib, sys, jax, numpy as np
from jax.experimental.colocated_python import colocated_cpu_devices, colocated_python
import scaling
mesh = jax.sharding.Mesh(colocated_cpu_devices(jax.devices())[1:3], "d")  # Two hosts.
x = jax.device_put(np.ones(2, np.int32), jax.NamedSharding(mesh, jax.P("d")))
def on_hosts(): return np.asarray(colocated_python(lambda v: scaling.scale(v))(x)).tolist()
def edit(factor): pathlib.Path(scaling.__file__).write_text(f"def scale(v): return v * {factor}")
"""
EDITS = """
print("first", on_hosts(), flush=True)
input()
edit(sys.argv[1])
importlib.reload(scaling)
print("then", on_hosts())
"""


def times(factor):
    return f"def scale(v): return v * {factor}"


def ones(devices):
    devices = colocated_cpu_devices(devices)
    return jax.device_put(np.ones(len(devices), np.int32), sharded(devices, "x"))


def remote(function):
    return colocated_python(function).specialize(out_specs_fn=lambda x: x)


def put_on_the_hosts_path(folder, x):
    def add(v):
        sys.path.append(str(folder))
        return v

    remote(add)(x).block_until_ready()


@pytest.mark.parametrize("clients", [1, slow(2)])
def test_each_script_runs_the_module_beside_it(shared_cluster, project, processes, clients):
    started = []
    for n in range(1, clients + 1):
        project.write(f"{n}/main.py", SETUP + EDITS)
        project.write(f"{n}/scaling.py", times(3 * n))
        command = sys.executable, project.folder / f"{n}/main.py", 2000 * n
        started.append(processes.start(*command, env=shared_cluster.env | PLUGIN))
    for n, client in enumerate(started, 1):
        client.wait_for(f"first {[3 * n] * 2}")
    for n, client in enumerate(started, 1):
        client.proceed()
        assert f"then {[2000 * n] * 2}" in client.finish()


@pytest.mark.slow
@needs_namespaces
def test_workers_that_see_other_files_than_the_client(shared_cluster, project, processes):
    project.write("scaling.py", times(-1))
    script = 'mount -t tmpfs none "$1" && cd "$1" && echo "$2" > scaling.py && "$3" -c "$4" 2000'
    arguments = project.folder, times(3), sys.executable, SETUP + EDITS
    command = "unshare", "--mount", "sh", "-c", script, "sh", *arguments
    client = processes.start(*command, env=shared_cluster.env | PLUGIN)
    client.proceed()
    assert "first [3, 3]\nthen [2000, 2000]" in client.finish()
    assert (project.folder / "scaling.py").read_text() == times(-1)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["2", "2 --full"])
def test_autoreload_in_ipython(shared_cluster, project, processes, mode):
    pytest.importorskip("IPython")
    project.write("scaling.py", times(3))
    save = "edit({0}); __import__('os').utime(scaling.__file__, (2e9 + {0}, 2e9 + {0}))"
    show = "print('got', f(x).tolist())"
    cells = ["%load_ext autoreload", f"%autoreload {mode}", SETUP]
    cells += ["f = colocated_python(scaling.scale)", save.format(40), show]
    cells += [save.format(500), show, save.format(6000), show]
    script = f"""
from IPython import InteractiveShell
for cell in {cells!r}:
    InteractiveShell.instance().run_cell(cell).raise_error()
"""
    env = shared_cluster.env | PLUGIN | {"IPYTHONDIR": str(project.folder)}
    client = processes.start(sys.executable, "-c", script, env=env, cwd=project.folder)
    assert "got [40, 40]\ngot [500, 500]\ngot [6000, 6000]" in client.finish()


def test_a_stock_client_is_refused_a_module_that_has_changed(shared_cluster, project):
    scaling = project.load("scaling", times(3))
    with pointed_at(shared_cluster.env):
        x, function = ones(jax.devices()[:1]), remote(lambda v: scaling.scale(v))
        assert "its plugin sends your modules" in error_of(function(x))
        put_on_the_hosts_path(project.folder, x)
        assert function(x).item() == 3
        project.load("scaling", times(3))
        assert function(x).item() == 3
        project.load("scaling", times(4))
        for each in (function, remote(scaling.scale)):
            assert "the module scaling may be out of date" in error_of(each(x))


def test_a_hosts_copy_of_a_module_that_was_not_sent_must_be_the_clients(shared_cluster, project):
    project.write("on_the_host/scaling.py", times(3))
    project.write("on_the_host/kit/__init__.py", "def read(v): return -v")
    project.write("on_the_host/kit/factor.txt", "12")
    scaling = project.load("scaling", times(3))
    with pointed_at(shared_cluster.env | PLUGIN):
        x = ones(jax.devices()[:1])
        put_on_the_hosts_path(project.folder / "on_the_host", x)
        unseen = remote(lambda v: pkgutil.resolve_name("scaling:scale")(v))
        assert unseen(x).item() == 3
        project.load("scaling", times(4))
        assert "on_the_host/scaling.py is not what the client has" in error_of(unseen(x))
        assert remote(scaling.scale)(x).item() == unseen(x).item() == 4

        read = "def read(v): return v * int(files('kit').joinpath('factor.txt').read_text())"
        project.write("kit/__init__.py", "from importlib.resources import files\n" + read)
        assert remote(importlib.import_module("kit").read)(x).item() == 12


def test_an_installed_module_is_sent_once_it_is_reloaded(shared_cluster, project, monkeypatch):
    front = "import back\ndef scale(v): return back.scale(v)"
    project.write("site-packages/front.py", front)
    project.write("site-packages/back.py", times(3))
    monkeypatch.syspath_prepend(project.folder / "site-packages")
    with pointed_at(shared_cluster.env | PLUGIN):
        x, function = ones(jax.devices()[:1]), remote(importlib.import_module("front").scale)
        put_on_the_hosts_path(project.folder / "site-packages", x)
        assert function(x).item() == 3
        project.write("site-packages/back.py", times(4))
        importlib.reload(sys.modules["back"])
        assert function(x).item() == 4


def test_a_new_sidecar_gets_the_modules_as_they_were_last_loaded(shared_cluster, project):
    text = times("{0}") + "\nclass Adder:\n    def add(self, v): return scale(v) + {0}"
    scaling = project.load("scaling", text.format(3))
    with pointed_at(shared_cluster.env | PLUGIN):
        x, function = ones(jax.devices()[:1]), remote(lambda v: scaling.scale(v))
        adder = colocated_python_class(scaling.Adder)()
        assert (function(x).item(), adder.add(x).item()) == (3, 6)
        project.load("scaling", text.format(40))
        assert function(x).item() == 40
        project.write("scaling.py", text.format(-1))
        assert "exited with status 7" in error_of(remote(lambda v: os._exit(7))(x))
        assert function(x).item() == 40
        assert "object is lost" in error_of(adder.add(x))
        assert colocated_python_class(scaling.Adder)().add(x).item() == 80


@pytest.mark.slow
def test_a_repaired_slice_gets_the_reloaded_modules(project):
    scaling = project.load("scaling", times(3))
    cluster = byways.Cluster(slices=2, repair=True, activate=False)
    with cluster, pointed_at(cluster.env | PLUGIN):
        x, function = ones(jax.devices()), remote(lambda v: scaling.scale(v))
        before = function(x)
        project.load("scaling", times(50))
        after = function(before).block_until_ready()
        wait_until_safe(cluster)
        (project.folder / "scaling.py").unlink()
        strike(cluster, 1)
        wait_until_safe(cluster)
        values = [np.asarray(each).tolist() for each in (before, after, function(after))]
        assert values == [[3, 3], [150, 150], [7500, 7500]]
