"""Counts the bytes and the kernels of a training step that XLA has compiled for an H100. It needs no GPU.

    pip install --target FOLDER --no-deps jax-cuda12-pjrt==VERSION_OF_JAXLIB nvidia-cuda-nvcc-cu12
    python benchmarks/gpu_traffic.py --cuda=FOLDER

Each candidate reduces the result of every `Embed`, `LayerNorm` and `Dense` of a transformer, and its adjoint. Nothing
is run, so nothing is timed.
"""

import dataclasses
import math
import os
import pathlib
import re
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags, logging
from gpt2 import BATCH, CONTEXT, WIDTH, Step, Transformer, by_hand, rms_by_hand, untapped, with_flax, with_jaxtap
from jax._src.lib import xla_client  # JAX has no public way to describe a GPU that is not there.
from watching import EDGES, stats_by_hand

import jaxtap

CUDA = flags.DEFINE_string("cuda", None, "The folder into which pip has put the plugin and nvcc.", required=True)
LAYERS = flags.DEFINE_integer("layers", 2, "How many blocks the transformer has.", lower_bound=1)

TAPPED = (nn.Embed, nn.LayerNorm, nn.Dense)

# An `xla.GpuTargetConfigProto` for the SXM model.
H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
runtime_version { major: 12 minor: 9 }
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  device_memory_size: 84978434048  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
}
"""


@dataclasses.dataclass
class Traffic:
    bytes: int  # Of each kernel's operands and results.
    kernels: int
    memory: int  # Temporary, in bytes.
    taps: int  # How many numbers the step returns beside the gradients.


def size_of(hlo_type: str) -> int:
    """The bytes of a type such as `(bf16[8,768]{1,0}, pred[])`."""
    total = 0
    for element, dims in re.findall(r"(\w+)\[([\d,]*)\]", hlo_type):
        bits = re.search(r"\d+", element)
        total += math.prod(map(int, re.findall(r"\d+", dims))) * (int(bits[0]) // 8 if bits else 1)
    return total


def count(step: Step, args: Any) -> Traffic:
    lowered = jax.jit(step).lower(*args)
    compiled = lowered.compile()
    entry = compiled.as_text().partition("\nENTRY ")[2]
    sizes, moved = {}, []
    for name, hlo_type, opcode, operands in re.findall(r"(%\S+) = (.+?) ([a-z-]+)\(([^)]*)\)", entry):
        if opcode in ("while", "conditional", "call"):
            raise ValueError(f"The step has a {opcode}, whose kernels would not be counted.")
        sizes[name] = size_of(hlo_type)
        if opcode in ("fusion", "custom-call", "copy"):
            moved.append(sum(sizes[each] for each in {name, *re.findall(r"%[^\s,]+", operands)}))
    taps = sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(lowered.out_info[1]))
    return Traffic(sum(moved), len(moved), compiled.memory_analysis().temp_size_in_bytes, taps)


def absent_h100(folder: pathlib.Path) -> jax.sharding.Sharding:
    plugin = folder / "jax_plugins/xla_cuda12/xla_cuda_plugin.so"
    if not plugin.exists():
        raise app.UsageError(f"There is no {plugin}. Install the plugin as `--help` shows.")
    # Tuning would run kernels. Without it, cuBLAS is the choice for matrix products that does not depend on timings.
    os.environ["XLA_FLAGS"] = " ".join(
        [
            f"--xla_gpu_cuda_data_dir={folder / 'nvidia/cuda_nvcc'}",
            "--xla_gpu_autotune_level=0",
            "--xla_gpu_enable_triton_gemm=false",
        ]
    )
    jax.config.update("jax_platforms", "cpu")
    api = xla_client.load_pjrt_plugin_dynamically("cuda", str(plugin))
    xla_client.initialize_pjrt_plugin("cuda")
    topology = xla_client.make_c_api_device_topology(api, "", target_config=H100, topology="1x1x1")
    mesh = jax.sharding.Mesh(np.array(topology._make_compile_only_devices()), "gpu")
    return jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())


def main(_: Sequence[str]) -> None:
    sharding = absent_h100(pathlib.Path(CUDA.value))
    tokens = jax.ShapeDtypeStruct((BATCH, CONTEXT), jnp.int32)
    model = Transformer(layers=LAYERS.value, tapped=TAPPED)
    shapes = jax.eval_shape(model.init, jax.random.key(0), tokens)["params"], tokens
    args = jax.tree.map(lambda each: jax.ShapeDtypeStruct(each.shape, each.dtype, sharding=sharding), shapes)
    base = count(untapped(model), args)
    print(f"JAX {jax.__version__}. {LAYERS.value} layers of width {WIDTH}, on {BATCH} x {CONTEXT} tokens.")
    print(f"Untapped: {base.bytes / 1e9:.1f} GB in {base.kernels} kernels, with {base.memory / 1e9:.1f} GB of memory.")
    print("\n| Reducer | Taps | Bytes | Kernels | Memory |\n|---|---|--:|--:|--:|")
    for name, built_in, plain in [
        ("`rms`", jaxtap.rms, rms_by_hand),
        ("`stats`", jaxtap.stats, stats_by_hand),
        ("`histogram`, 64 bins", jaxtap.histogram(EDGES), None),  # `jnp.histogram` has a loop.
        ("`histogram()`", jaxtap.histogram(), None),
    ]:
        steps = {"jaxtap": with_jaxtap(model, built_in)}
        if plain is not None:
            steps |= {"by hand": by_hand(model, plain), "`capture_intermediates` + `perturb`": with_flax(model, plain)}
        found = {way: count(step, args) for way, step in steps.items()}
        if len({each.taps for each in found.values()}) > 1:
            raise ValueError(f"The candidates for {name} do not collect as much as each other: {found}")
        for way, each in found.items():
            ratios = each.bytes / base.bytes, each.kernels / base.kernels, each.memory / base.memory
            print(f"| {name} | {way} | " + " | ".join(f"{ratio:.2f}" for ratio in ratios) + " |", flush=True)


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
