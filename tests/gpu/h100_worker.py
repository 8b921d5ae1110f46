"""`byways worker`, but it says that it has an H100. It cannot run a program.

Pretend GPUs are too old for cuDNN's attention and for Mosaic GPU. This lets a head compile those.
"""

import sys

from byways.cli import main
from byways.platforms.cuda import nvidia
from byways.protocol.hardware import Hardware

# An H100 SXM, by its data sheet.
CONFIG = """
platform_name: "CUDA"  device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472  l2_cache_size: 52428800
  device_memory_size: 80000000000  memory_bandwidth: 3350000000000
}
"""

H100 = Hardware(
    "cuda",
    "NVIDIA H100 80GB HBM3",
    "9.0",
    CONFIG,
    core_count=132,
    shared_memory_per_block_optin=232448,
)

if __name__ == "__main__":
    nvidia.probe = lambda devices: H100
    sys.exit(main(["worker", *sys.argv[1:]]))
