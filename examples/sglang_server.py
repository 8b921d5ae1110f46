"""sglang-jax's server, for workers that are not TPUs. It takes `sgl_jax.launch_server`'s flags.

    byways run --hosts 2 -- python examples/sglang_server.py --model-path FOLDER --tp-size 2 \
        --attention-backend native --enable-single-process --max-total-tokens 4096

On the `proxy` platform, sglang-jax looks a device's memory up in a table of TPUs, and raises
"Expected TPU devices" for any other. This asks the cluster instead, through the client plugin.
"""

import jax
from sgl_jax import launch_server
from sgl_jax.srt.utils import jax_utils


def device_memory() -> int:
    return min(device.memory_stats()["bytes_limit"] for device in jax.devices())


# Outside the guard below, since a scheduler in a process of its own needs it too.
jax_utils.get_device_hbm_limit = device_memory

if __name__ == "__main__":
    launch_server.main()
