"""Compiling for more CPU devices than XLA allows one process."""

import subprocess
import sys

# In a process of its own, since the platform configures JAX.
SCRIPT = """
from byways.platforms.cpu import platform as cpu
import numpy as np
from jaxlib import _jax
from byways.platforms.cpu.connecting import _MODULE, _place
from byways.protocol.programs import Source

platform = cpu.CpuPlatform(1)

def binary(replicas):
    options = _jax.CompileOptions()
    options.num_replicas = replicas
    return platform.compile(Source(_MODULE, options.SerializeAsString(), replicas, 1))[0]

assert binary(4096).executable
cpu._DEVICES_PER_RANK = 2  # So that a program compiled in the same way is small enough to run.
client = _jax.get_tfrt_cpu_client(num_devices=4)
place = _place(np.array([client.devices()]).T)
loaded = client.deserialize_executable(binary(4).executable, *place)
(sums,) = loaded.execute_sharded([]).disassemble_into_single_device_arrays()
print([int(each) for each in sums])
"""


def test_a_program_compiled_on_one_device_runs_on_all():
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT], capture_output=True, text=True, timeout=60
    )
    assert result.stdout.strip() == "[6, 6, 6, 6]", result.stderr
