"""Checkpoints, weights, traces, a resumed run and the compilation cache in a bucket.

Each test runs this file as a script, in a network namespace with no route out.
"""

import contextlib
import datetime
import fcntl
import json
import os
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import urllib.request
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy

import byways
import resuming
from byways.base.errors import BywaysError
from byways.base.stores import Bucket, kvstore_spec
from byways.protocol.snapshots import PART_BYTES
from byways.proxy.io.run_storage import open_run
from fake_gcs import BUCKET, FakeGcs, Handler
from support import assert_ordinary, client_command, heavy, sharded, wait_until

ISOLATED = ["unshare", "--map-root-user", "--net"]
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
MINUTE = datetime.timedelta(minutes=1)


TOOLS = os.environ.get("BYWAYS_ENGINE_TOOLS", "/var/tmp/byways-engine-tools")
MINIO = shutil.which("minio") or shutil.which("minio", path=f"{TOOLS}/bin")
needs_minio = pytest.mark.skipif(not MINIO, reason="needs MinIO's server: see .ci/engines")


@pytest.mark.slow
@pytest.mark.parametrize("scheme", [heavy("gs"), pytest.param("s3", marks=needs_minio)])
def test_everything_works_in_a_bucket(processes, scheme):
    pytest.importorskip("pathwaysutils")
    if subprocess.run([*ISOLATED, "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make a network namespace")
    path = {"PYTHONPATH": os.pathsep.join(sys.path)}
    script = processes.start(*ISOLATED, sys.executable, __file__, scheme, env=path)
    assert "all is in the bucket" in script.finish()


@pytest.mark.slow
def test_safe_copies_are_written_and_deleted_many_at_once(processes):
    pytest.importorskip("tensorstore")
    if subprocess.run([*ISOLATED, "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make a network namespace")
    path = {"PYTHONPATH": os.pathsep.join(sys.path)}
    script = processes.start(*ISOLATED, sys.executable, __file__, "overlap", env=path)
    assert "they overlap" in script.finish()


def overlap():
    """The stand-in is slow with safe copies, until it has had 16 requests of a kind at once."""
    met = {"POST": threading.Event(), "DELETE": threading.Event()}
    held = {method: set() for method in met}

    class Holding(Handler):
        def hold(self):
            if "cuts" in self.path:
                held[self.command].add(self)
                if len(held[self.command]) >= 16:
                    met[self.command].set()
                met[self.command].wait(1)  # A first request must end, or curl sends no others.
                held[self.command].remove(self)
            self.serve()

        do_POST = do_DELETE = hold

    def copies():
        return [name for name in list(gcs.objects) if "/cuts/" in name]

    gcs = FakeGcs()
    gcs.RequestHandlerClass = Holding
    os.environ.update(gcs.env)
    with byways.Cluster(scratch=f"gs://{BUCKET}/s", max_replay=2, activate=False) as cluster:
        client = client_command("""
            arrays = jax.jit(lambda: [jax.numpy.arange(9) + n for n in range(40)])()
            step = jax.jit(lambda arrays: [x + 1 for x in arrays])
            while True:
                arrays = jax.block_until_ready(step(arrays))
                time.sleep(0.1)
        """)
        with subprocess.Popen(client, env=os.environ | cluster.env) as running:
            try:
                wait_until(met["POST"].is_set, "16 writes at once")
                wait_until(met["DELETE"].is_set, "16 deletions at once")
            finally:
                running.kill()
        wait_until(lambda: not copies(), "the last copies to go")
    print("they overlap")


@contextlib.contextmanager
def minio():
    """Yields the variables that lead to it. The namespace is all ours, and so is the port."""
    endpoint, user, password = "http://127.0.0.1:9000", "tester", "only-for-tests"
    settings = {"MINIO_ROOT_USER": user, "MINIO_ROOT_PASSWORD": password, "MINIO_UPDATE": "off"}

    def ready():
        with (
            contextlib.suppress(OSError),
            urllib.request.urlopen(f"{endpoint}/minio/health/cluster"),
        ):
            return True

    with tempfile.TemporaryDirectory() as home:
        Path(home, "data", BUCKET).mkdir(parents=True)
        command = [MINIO, "server", "--quiet", "--address=127.0.0.1:9000", f"{home}/data"]
        env = os.environ | settings | {"MINIO_BROWSER": "off", "HOME": home}
        with subprocess.Popen(command, env=env) as server:
            try:
                wait_until(ready, "MinIO")
                yield {
                    "AWS_ENDPOINT_URL_S3": endpoint,
                    "AWS_REGION": "us-east-1",
                    "AWS_ACCESS_KEY_ID": user,
                    "AWS_SECRET_ACCESS_KEY": password,
                    "AWS_CONFIG_FILE": os.devnull,
                    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
                    "AWS_EC2_METADATA_DISABLED": "true",
                }
            finally:
                server.kill()


def checkpoint(scheme, array):
    import tensorstore as ts
    from pathwaysutils.persistence import helper

    run = f"{scheme}://{BUCKET}/run"

    def save(name, location=run):
        return helper.write_arrays(location, [name], [array], MINUTE)

    def restore(name):
        target = sharded(jax.devices(), None, "x")
        (restored,), done = helper.read_arrays(
            run, [name], [array.dtype], [array.shape], [target], jax.devices(), MINUTE
        )
        done.result()
        return restored

    # The stand-in for Google's service lacks the conditional writes that several at once need.
    names = ["w"] if scheme == "gs" else ["w", "a", "b", "c", "d", "e"]
    for saving in list(map(save, names)):
        saving.result()
    root = kvstore_spec(run)
    keys = ts.KvStore.open(root).result().list().result()
    assert {key for key in keys if key.startswith(b"w/")} == {
        b"w/.zarray",
        b"w/zarr.json",
        b"w/0.0",
        b"w/1.0",
    }
    for name in names:
        spec = {"driver": "zarr3", "kvstore": {"driver": "ocdbt", "base": root}, "path": name}
        np.testing.assert_array_equal(ts.open(spec).result().read().result(), array)
    np.testing.assert_array_equal(restore("w"), array)
    with pytest.raises(jax.errors.JaxRuntimeError, match="no such array"):
        restore("absent")
    with pytest.raises(jax.errors.JaxRuntimeError, match="there already"):
        save("w").result()
    with pytest.raises(
        jax.errors.JaxRuntimeError, match=f"could not save {scheme}://other/run/w"
    ) as caught:
        save("w", f"{scheme}://other/run").result()
    assert_ordinary(str(caught.value))


def weights(scheme, value):
    files = Bucket(f"{scheme}://{BUCKET}/model", 60)
    whole = safetensors.numpy.save({"w": value})
    files.write("a.safetensors", whole)
    files.write("b.safetensors", safetensors.numpy.save({"v": value + 1}))
    files.write("old/c.safetensors", whole[:-1])
    files.write("old/d.safetensors", whole + b" ")

    def load(name, **options):
        path, columns = f"{scheme}://{BUCKET}/model/{name}", sharded(jax.devices(), None, "x")
        loaded = byways.load_safetensors(path, sharding=columns, dtype="float16", **options)
        return {name: array.tolist() for name, array in loaded.items()}

    expected = {"w": value.tolist(), "v": (value + 1).tolist()}
    assert load("") == load("", upload=True) == expected
    index = {"weight_map": {"v": "b.safetensors"}}
    files.write("model.safetensors.index.json", json.dumps(index).encode())
    assert load("") == {"v": expected["v"]}
    for name, cause in ("c", "is truncated"), ("d", "is longer"), ("e", "there is no"):
        with pytest.raises(BywaysError, match=cause):
            load(f"old/{name}.safetensors")


def trace(objects, array):
    from pathwaysutils import profiling

    # The client would write its own trace to the real service, so that half is left out.
    profiling._original_start_trace = profiling._original_stop_trace = lambda **_: None
    with profiling.trace(f"gs://{BUCKET}/logs", max_num_hosts=2):
        (array @ array.T).block_until_ready()
    traces = [data for name, (_, data) in objects.items() if name.endswith(".xplane.pb")]
    assert len(traces) == 2 and all(b"jit_matmul" in data for data in traces)


def main(scheme):
    assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en"))] == []
    with socket.socket() as sock:
        fcntl.ioctl(sock, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    if scheme == "overlap":
        overlap()
    elif scheme == "gs":
        gcs = FakeGcs()
        os.environ.update(gcs.env)
        use_bucket(scheme, lambda array: trace(gcs.objects, array))
    else:
        with minio() as variables:
            os.environ.update(variables)
            use_bucket(scheme, lambda array: None)  # pathwaysutils traces only to gs://.


def resume(location):
    """The state's one shard is stored in two parts."""

    def count(steps):
        x = jax.jit(lambda: jax.numpy.arange(PART_BYTES // 4 + 3))()
        for _ in range(steps):
            x = jax.jit(jax.numpy.negative)(x)
        return int(x[-1])

    for steps, skipped in (3, 0), (4, 4):
        with byways.Cluster(resume=location, activate=False) as cluster:
            outcome = resuming.run(cluster, count, steps)
            assert outcome.result == (-1) ** steps * (PART_BYTES // 4 + 2)
            assert outcome.counts[:2] == (skipped, 0) and outcome.status["trouble"] is None
            with pytest.raises(BywaysError, match="is in use"):
                open_run(location)


def use_bucket(scheme, also):
    scratch, value = f"{scheme}://{BUCKET}/scratch", np.arange(32, dtype="f").reshape(4, 8)
    os.environ["BYWAYS_PLUGIN"] = "1"
    with byways.Cluster(hosts=2):
        weights(scheme, value)
    os.environ["BYWAYS_PLUGIN"] = "0"
    with byways.Cluster(hosts=2, scratch=scratch):
        array = jax.device_put(value, sharded(jax.devices(), "x"))
        checkpoint(scheme, array)
        (array @ array.T).block_until_ready()
        also(array)
    with tempfile.TemporaryDirectory() as logs:
        with byways.Cluster(hosts=2, scratch=scratch, log_dir=logs):
            array = jax.device_put(value, sharded(jax.devices(), "x"))
            np.testing.assert_array_equal(array @ array.T, value @ value.T)
        log = Path(logs, "proxy.log").read_text()
        assert "jit_matmul: found in the scratch location" in log and ": compiled" not in log
    resume(f"{scheme}://{BUCKET}/resumed")
    with pytest.raises(BywaysError, match="proxy"):
        byways.Cluster(scratch=f"{scheme}://other/scratch").start()
    print("all is in the bucket")


if __name__ == "__main__":
    main(*sys.argv[1:])
