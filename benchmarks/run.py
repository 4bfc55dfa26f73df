"""Prints what jaxtap and its alternatives cost, as Markdown tables, with the hardware.

In the training tables, every candidate collects the RMS of each block's result and of its adjoint. In the streaming
table, every candidate hands each step's carry to Python. The run stops if two candidates disagree.
"""

import json
import os
import pathlib
import platform
import subprocess
import sys
import tempfile
import time
import venv
from collections.abc import Mapping, Sequence

import flax
import jax
import jaxlib
import linen_steps
import nnx_steps
import patching
import repeated_calls
import watching
from absl import app, flags, logging
from measuring import Cost, cells, measure
from workloads import BATCH, CONTEXT, WIDTH, Workload, check_agreement

USUAL_BLOCKS = {"scanned": 4, "unrolled": 3, "lstm": 64}
USUAL_STREAM = 1000
PEER = "jax-tap==0.3.1"
GROUPS = [*USUAL_BLOCKS, "watching", "patching", "streaming", "repeated"]

QUICK = flags.DEFINE_bool("quick", False, "Check that everything runs, with small sizes and too few rounds to trust.")
ONLY = flags.DEFINE_multi_enum("only", GROUPS, GROUPS, "What to measure.")
STEP_ROUNDS = flags.DEFINE_integer("step_rounds", 31, "How often to time each step.", lower_bound=1)
COMPILE_ROUNDS = flags.DEFINE_integer("compile_rounds", 3, "How often to time each compilation.", lower_bound=1)
PEER_PYTHON = flags.DEFINE_string(
    "peer_python", None, f"An interpreter that has {PEER} and absl-py. By default, pip fills a temporary environment."
)


def rounds() -> tuple[int, int]:
    return (3, 1) if QUICK.value else (STEP_ROUNDS.value, COMPILE_ROUNDS.value)


def sizes(usual: int) -> list[int]:
    return [(usual + 1) // 2] if QUICK.value else [usual, 10 * usual]


def print_header(*names: str) -> None:
    measures = ["Step, ms", "Ratio", "Compile, s", "Ratio", "Memory, KiB", "Ratio"]
    print("\n| " + " | ".join([*names, *measures]) + " |")
    print("|" + "---|" * len(names) + "--:|" * len(measures))


def print_rows(labels: Sequence[str], costs: Mapping[str, Cost]) -> None:
    baseline = next(iter(costs.values()))
    for name, cost in costs.items():
        print("| " + " | ".join([*labels, name, *cells(cost, baseline)]) + " |", flush=True)


def training(kinds: Sequence[str]) -> None:
    print(f"\nGradient steps: width {WIDTH}, batch {BATCH}, and {CONTEXT} tokens for the transformers.")
    print("The scanned transformer is rematerialized. Ratios are to the untapped step of the same library.")
    print_header("Model", "Library", "Taps")
    for workload in (Workload(kind, blocks) for kind in kinds for blocks in sizes(USUAL_BLOCKS[kind])):
        for library, steps in (("Linen", linen_steps), ("NNX", nnx_steps)):
            params, candidates = steps.candidates(workload)
            costs = measure(candidates, (params, workload.tokens()), check_agreement, *rounds())
            print_rows([str(workload), library], costs)


def edits() -> None:
    print("\nAdam steps with int8 kernels in every block and one unit ablated. Ratios are to the model edited by hand.")
    print_header("Model", "Edit")
    added = {}
    for workload in (Workload(kind, sizes(USUAL_BLOCKS[kind])[0]) for kind in ("scanned", "unrolled")):
        costs, added[str(workload)] = patching.costs(workload, *rounds())
        print_rows([str(workload)], costs)
    print("\nOutside jit, a call of the wrapper adds, in ms:", "; ".join(map(": ".join, added.items())))


def install_peer(folder: str) -> str:
    """Makes an environment with the peer and this one's JAX, and returns its interpreter."""
    builder = venv.EnvBuilder(with_pip=True, symlinks=os.name != "nt")
    builder.create(folder)
    python = builder.ensure_directories(folder).env_exe
    packages = [PEER, "absl-py", f"jax=={jax.__version__}", f"jaxlib=={jaxlib.__version__}"]
    if subprocess.run([python, "-m", "pip", "install", "-q", *packages], stdout=sys.stderr).returncode:
        sys.exit(f"pip could not install {PEER}. Install it in an environment of its own, and pass --peer_python.")
    return python


def streaming() -> None:
    script, (step_rounds, compile_rounds) = pathlib.Path(__file__).with_name("streaming.py"), rounds()
    with tempfile.TemporaryDirectory() as folder:
        # With -E, PYTHONPATH cannot put this package in the peer's place.
        pythons = {"jaxtap": [sys.executable], "jax-tap": [PEER_PYTHON.value or install_peer(folder), "-E"]}
        print(f"\nStreaming a scan's carry of 8 floats. Ratios are to the callback in the same process. Peer: {PEER}.")
        print_header("Steps", "Process", "Taps")
        for steps in sizes(USUAL_STREAM):
            for library, python in pythons.items():
                command = [*python, str(script), f"--library={library}", f"--steps={steps}"]
                # A callback per step takes seconds, and so needs fewer rounds.
                command += [f"--step_rounds={min(step_rounds, 5)}", f"--compile_rounds={compile_rounds}"]
                found = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
                print_rows([f"{steps:,}", library], {name: Cost(**cost) for name, cost in found.items()})


def hardware() -> str:
    info = pathlib.Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return (
        f"{names[0] if names else platform.machine()}, {cores} cores, {platform.system()}; "
        f"device: {jax.devices()[0].device_kind}. "
        f"Python {platform.python_version()}, JAX {jax.__version__}, Flax {flax.__version__}."
    )


def main(_: Sequence[str]) -> None:
    start = time.perf_counter()
    jax.config.update("jax_enable_compilation_cache", False)
    print(f"Hardware: {hardware()}\n")
    print("Times are medians ± half the interquartile range, with the candidates taking turns.")
    print("Compile time includes tracing. Memory is XLA's temporary buffers, and does not vary.")
    if kinds := [kind for kind in USUAL_BLOCKS if kind in ONLY.value]:
        training(kinds)
    if "watching" in ONLY.value:
        watching.print_times(1 if QUICK.value else 6, rounds()[0])
        watching.print_trainer_times(1 if QUICK.value else 6, rounds()[0])
        watching.print_memory()
    if "patching" in ONLY.value:
        edits()
    if "streaming" in ONLY.value:
        streaming()
    if "repeated" in ONLY.value:
        repeated_calls.print_times(2 if QUICK.value else 12, rounds()[0])
        repeated_calls.print_growth(110 if QUICK.value else 3000)
    print(f"\nThe run took {time.perf_counter() - start:.0f} s.")


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)  # Or JAX lists each backend that it did not find.
    app.run(main)
