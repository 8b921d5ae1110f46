"""Traces of the workers, through pathwaysutils."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from support import sharded, wait_until

profiling = pytest.importorskip("pathwaysutils.profiling")
from pathwaysutils.plugin_executable import PluginExecutable  # noqa: E402

HOSTS = [f"slice{index}-host{host}" for index in range(2) for host in range(2)]


def program(folder, **fields):
    return PluginExecutable(
        json.dumps({"profileRequest": {"traceLocation": str(folder), **fields}})
    )


def toggle(executable):
    executable.call()[1].result()


def modules_in(path):
    planes = jax.profiler.ProfileData.from_file(str(path)).planes
    events = (event for plane in planes for line in plane.lines for event in line.events)
    return {dict(event.stats).get("hlo_module") for event in events}


def work(devices):
    @jax.jit
    def traced_step(x):
        return jnp.sin(x @ x.T).sum()

    traced_step(jax.device_put(np.ones((64, 64), "f"), sharded(devices, "x"))).block_until_ready()


@pytest.mark.parametrize(("limit", "expected"), [(4, HOSTS), (1, HOSTS[:1])])
def test_one_trace_for_each_host(devices, tmp_path, monkeypatch, limit, expected):
    monkeypatch.setattr(profiling, "_validate_path", str)  # It allows nothing but gs://.
    options = jax.profiler.ProfileOptions()
    options.session_id, options.python_tracer_level = "session", 0
    with profiling.trace(tmp_path, profiler_options=options, max_num_hosts=limit):
        work(devices)
    traces = sorted((tmp_path / "plugins/profile/session").glob("slice*"))
    assert [path.name for path in traces] == [f"{host}.xplane.pb" for host in expected]
    assert all("jit_traced_step" in modules_in(path) for path in traces)


def test_a_request_with_no_options_traces_every_host(devices, tmp_path):
    trace = program(tmp_path)
    toggle(trace)
    work(devices[4:])
    toggle(trace)
    busy = [p.name for p in sorted(tmp_path.rglob("*.pb")) if "jit_traced_step" in modules_in(p)]
    assert len(list(tmp_path.rglob("*.pb"))) == 4
    assert busy == [f"{host}.xplane.pb" for host in HOSTS[2:]]


def test_a_host_records_one_trace_at_a_time(devices, tmp_path):
    first = program(tmp_path / "first", maxNumHosts=1)
    toggle(first)
    with pytest.raises(jax.errors.JaxRuntimeError, match="being taken already"):
        toggle(program(tmp_path / "second"))
    toggle(first)
    assert len(list(tmp_path.rglob("*.pb"))) == 1


def started(executable):
    return executable.call()[1].exception() is None


def test_a_trace_stops_recording_at_its_duration(devices, tmp_path):
    brief, other = program(tmp_path / "a", maxDurationSecs=0.01), program(tmp_path / "b")
    toggle(brief)
    wait_until(lambda: started(other), "the first trace to make way")
    work(devices)
    toggle(other)
    toggle(brief)
    assert ["jit_traced_step" in modules_in(p) for p in sorted(tmp_path.rglob("*.pb"))] == [
        *[False] * 4,
        *[True] * 4,
    ]


def test_a_client_that_leaves_frees_the_profiler(cluster, processes, tmp_path):
    request = json.dumps({"profileRequest": {"traceLocation": str(tmp_path / "left")}})
    script = f"""
        from jax.extend.ifrt_programs import ifrt_programs as programs
        trace = jax.devices()[0].client.compile_ifrt_program(
            programs.make_plugin_program({request!r}), programs.make_plugin_compile_options()
        )
        trace.execute_sharded([], with_tokens=True).consume_token().block_until_ready()
        os._exit(0)
    """
    processes.client(cluster.env, script).finish()
    trace = program(tmp_path / "next")
    wait_until(lambda: started(trace), "the profiler to be free")
    toggle(trace)
    assert {path.parts[-5] for path in tmp_path.rglob("*.pb")} == {"next"}


def test_bad_places_fail_at_the_start(devices, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(jax.errors.JaxRuntimeError, match="Not a directory"):
        toggle(program(tmp_path / "file"))
    with pytest.raises(jax.errors.JaxRuntimeError, match="cannot name a profiling session"):
        program(tmp_path, xprofTraceOptions={"traceSessionName": "../up"})
