"""The stock client through a real nginx, with the configuration that the docs give."""

import re
import shutil
import signal
import time

import grpc
import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from numpy.testing import assert_array_equal

import byways
from byways.client.environment import pointed_at
from byways.ifrt.versions import own_jaxlib
from byways.proxy.io.service import SERVICE
from support import ROOT, SENDS_THE_TOKEN, error_of, fail_if, free_port, running, total, wait_until
from wire_client import WireClient, WireError

NGINX = shutil.which("nginx") or shutil.which("/usr/sbin/nginx")
CLIENT_TIMEOUT = 2
pytestmark = pytest.mark.skipif(NGINX is None, reason="needs Debian's nginx-light")


class Nginx:
    def __init__(self, processes, folder, upstream):
        self.port, self._folder = free_port(), folder
        documented = re.search("```nginx\n(.*?)```", (ROOT / "docs/sharing.md").read_text(), re.S)[
            1
        ]
        site = documented.replace("127.0.0.1:29000", str(upstream))
        site = site.replace("listen 8443", f"listen 127.0.0.1:{self.port}")
        kinds = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
        paths = "".join(f"{kind}_temp_path {kind};" for kind in kinds)
        (folder / "nginx.conf").write_text(
            "daemon off; pid nginx.pid; error_log stderr notice; events {}\n"
            f"http {{ access_log access.log; {paths} {site} }}"
        )
        self.process = processes.start(NGINX, "-e", "stderr", "-p", folder, "-c", "nginx.conf")
        self.process.wait_for("start worker process ")

    @property
    def complaints(self):
        return re.findall(r".*\[(?:error|crit|alert|emerg)\].*", self.process.output)

    def calls(self, method):
        return (self._folder / "access.log").read_text().count(method)

    def reload(self):
        """Returns once the old worker has sent its GOAWAYs."""
        before = self.process.output.count("gracefully shutting down")
        self.process.send_signal(signal.SIGHUP)
        wait_until(
            lambda: self.process.output.count("gracefully shutting down") > before, "the reload"
        )

    def stop(self):
        workers = psutil.Process(self.process.pid).children()
        self.process.terminate()
        self.process.wait()
        wait_until(lambda: not running(workers), "nginx's workers to end")


@pytest.fixture(scope="module")
def cluster(no_process_is_left_behind):
    options = {"client_timeout": CLIENT_TIMEOUT, "allow_anyone": True, "activate": False}
    with byways.Cluster(hosts=2, devices=2, **options) as cluster:
        yield cluster


@pytest.fixture
def nginx(cluster, processes, tmp_path):
    """With JAX in this process as a new client through it."""
    nginx = Nginx(processes, tmp_path, cluster.address)
    try:
        with pointed_at(cluster.env | {"JAX_BACKEND_TARGET": f"grpc://127.0.0.1:{nginx.port}"}):
            yield nginx
            assert nginx.complaints == []
    finally:
        nginx.stop()


def test_calls_and_many_small_fetches(cluster, nginx):
    assert total(jax.devices())
    step, x = jax.jit(lambda x: x + 1), jnp.zeros(3, jnp.int32)
    for _ in range(2000):
        x = step(x)
    values = [x := step(x) for _ in range(150)]  # More than nginx takes at once.
    assert [value[0] for value in jax.device_get(values)] == list(range(2001, 2151))
    wait_until(lambda: nginx.calls("HostBufferLookup") >= 150, "nginx to log the fetches")
    assert all(own_jaxlib() in client["jaxlib"] for client in cluster.status()["clients"])


def test_large_uploads_and_fetches(nginx):
    value = np.random.default_rng(0).integers(1 << 30, size=(4, 3 << 20), dtype=np.int32)
    split = jax.NamedSharding(jax.make_mesh((4,), ("x",)), jax.P("x"))
    for place in (jax.devices()[3], split):
        assert_array_equal(jax.device_put(value, place) + 1, value + 1)
    constant = value[0, : 1 << 19]  # The program itself is larger than any window.
    assert_array_equal(jax.jit(lambda x: x + constant)(1), constant + 1)


def test_errors_keep_their_words(nginx):
    def fragile(x):
        return fail_if(x.sum() > 0, x)

    result = jax.jit(fragile)(np.ones(3))
    assert "mend the program" in error_of(result)
    with pytest.raises(jax.errors.JaxRuntimeError, match="mend the program"):
        np.asarray(result)
    with pytest.raises(jax.errors.JaxRuntimeError, match="not_on_the_workers"):
        jax.ffi.ffi_call("not_on_the_workers", jax.ShapeDtypeStruct((), np.float32))(1.0)
    with WireClient(f"127.0.0.1:{nginx.port}") as client, pytest.raises(grpc.RpcError) as caught:
        client.channel.unary_unary(SERVICE + "x" * 6500)(b"")  # Nearly the longest of trailers.
    assert caught.value.details().endswith("x" * 6500)
    assert total(jax.devices())


def test_a_session_outlives_reloads(nginx):
    value = np.arange(1 << 21, dtype=np.int32)
    x = jax.device_put(value)
    for count in (1, 2):
        x = x + jax.device_put(value)  # It may be on its way during the reload.
        nginx.reload()
        assert_array_equal(x, value * (count + 1))
    assert nginx.calls("IfrtSession") == 0  # nginx logs a call as it ends.


@pytest.mark.slow
def test_an_idle_client_is_kept_and_one_that_leaves_is_not(cluster, nginx, processes):
    x = jax.device_put(7).block_until_ready()
    env = cluster.env | {"JAX_BACKEND_TARGET": f"grpc://127.0.0.1:{nginx.port}"}
    other = processes.client(env, "print('got', jax.numpy.add(1, 2)); input()")
    other.wait_for("got 3")
    time.sleep(CLIENT_TIMEOUT + 2.5)
    assert len(cluster.status()["clients"]) == 2
    other.kill()
    wait_until(lambda: len(cluster.status()["clients"]) == 1, "the killed client to be dropped")
    assert x + 1 == 8


@pytest.mark.slow
def test_a_token_keeps_out_those_whom_nginx_would_let_in(start_cluster, processes, tmp_path):
    cluster = start_cluster(token="a-token-of-some-length", activate=False)
    nginx = Nginx(processes, tmp_path, cluster.address)
    try:
        env = {"JAX_BACKEND_TARGET": f"grpc://127.0.0.1:{nginx.port}", "BYWAYS_PLUGIN": "1"}
        assert "got 3" in processes.client(cluster.env | env, SENDS_THE_TOKEN).finish()
        client = WireClient(f"127.0.0.1:{nginx.port}")
        with pytest.raises((WireError, grpc.RpcError), match="sent none"), client:
            pass
    finally:
        nginx.stop()
