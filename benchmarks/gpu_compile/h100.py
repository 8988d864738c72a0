"""An H100 that XLA can compile for, and that is not there."""

import functools

import jax
from jax.experimental import topologies

from tffrun.engines.compiled import placing
from tffrun.launch import startup

# The SXM model, in the terms of XLA's `GpuTargetConfigProto`.
_DESCRIPTION = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  driver_version: "13.0.0" runtime_version: "12.8.0" dnn_version: "9.10.0"
  compile_time_toolkit_version: "12.8.0" cub_version: "3.1.2"

  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  device_memory_size: 84942979072 memory_bandwidth: 3352320000000
  l2_cache_size: 52428800 device_address_bits: 64

  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
}
"""


@functools.cache
def device() -> jax.Device:
    placing.ask_for_exact_arithmetic()
    with startup.without_noise():  # The plug-in says that it finds no driver.
        jax.devices()
        topology = topologies.get_topology_desc(
            platform="cuda", topology="1x1x1", target_config=_DESCRIPTION
        )
    return topology.devices[0]
