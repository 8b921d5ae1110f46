"""An error names the program, the slice and host, and the remedy."""

import ast
import os
import re
import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from support import (
    ROOT,
    assert_lost,
    assert_ordinary,
    endless,
    error_of,
    fail_if,
    slice_devices,
    wait_until_busy,
    worker_pid,
)

JAX_SAYS = ("Unable to", "Socket closed", "Backend 'proxy'", "writes no", "IFRT proxy server dis")
JAX_SAYS += ("CANCELLED", "unable to hash", "Unsupported host", "DATA_LOSS")
JAX_SAYS += ("does not support multi-slice", "Unknown backend")


def test_a_failure_while_running(devices):
    def fragile(x):
        return fail_if(x.sum() > 0, x)

    message = error_of(jax.jit(fragile)(jax.device_put(np.ones(3), devices[6])) + 1)
    assert "jit_fragile failed on slice 1 host 1" in message
    assert message.count("mend the program") == 1
    assert_ordinary(message)


def test_a_host_that_is_out_of_memory(devices):
    def greedy(x):
        return jnp.broadcast_to(x, (1 << 23, 1 << 23))

    message = error_of(jax.jit(greedy)(jax.device_put(1.0, devices[2])))
    for words in ("RESOURCE_EXHAUSTED", "jit_greedy", "slice 0 host 1", "shard over more"):
        assert words in message


def test_a_program_that_does_not_compile(devices):
    def foreign(x):
        return jax.ffi.ffi_call("not_on_the_workers", jax.ShapeDtypeStruct((), x.dtype))(x)

    with pytest.raises(jax.errors.JaxRuntimeError) as caught:
        jax.jit(foreign)(1.0).block_until_ready()
    for words in ("jit_foreign", "not_on_the_workers", "--preload"):
        assert words in str(caught.value)


def test_a_loss_before_during_and_after_a_call(start_cluster):
    cluster = start_cluster(hosts=2, elastic_slices=1, max_slice_restarts=0)
    negate, victim = jax.jit(jnp.negative), worker_pid(cluster, 0, 1)
    x = jax.device_put(1, slice_devices(0)[0])
    before = negate(x)  # The client remembers an array that it has seen ready.
    assert before + 0 == -1
    during = endless(slice_devices(0))(np.ones(2))
    wait_until_busy(victim)
    os.kill(victim, signal.SIGKILL)
    for value, name in ((lambda: during, "loop"), (lambda: before, "neg"), (lambda: x + x, "add")):
        message = assert_lost(value(), 0)
        for words in (f"jit_{name}", "host 1", "restore a checkpoint"):
            assert words in message


def test_an_upload_through_a_shared_folder(shared_cluster, processes, tmp_path):
    env = shared_cluster.env | {
        "IFRT_PROXY_GRPC_LARGE_TRANSFER_OPTIMIZATION_THRESHOLD_BYTES": "1000000",
        "IFRT_PROXY_GRPC_LARGE_TRANSFER_OPTIMIZATION_DIRECTORY": str(tmp_path),
    }
    script = """
        try:
            jax.device_put(np.ones(1 << 20)).block_until_ready()
        except jax.errors.JaxRuntimeError as error:
            print(error)
        print("small:", jax.device_put(np.ones(7)).sum())
    """
    output = processes.client(env, script).finish()
    assert "unset IFRT_PROXY_GRPC_LARGE_TRANSFER_OPTIMIZATION_THRESHOLD_BYTES" in output
    assert "small: 7.0" in output


def test_the_messages_in_the_docs_are_real():
    sources = (ROOT / "src").rglob("*.py")
    nodes = [node for path in sources for node in ast.walk(ast.parse(path.read_text()))]
    ours = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    tables = (ROOT / "docs" / "troubleshooting.md").read_text().partition("## Connecting")[2]
    cells = re.findall(r"^\| (.*?) \|", tables, re.MULTILINE)
    quoted = [text for cell in cells for text in re.findall("`(.*?)`", cell)]
    assert len(quoted) > 30
    assert [text for text in quoted if text not in ours and not text.startswith(JAX_SAYS)] == []
