"""Times `costs` and `parents` against JAX's own trace, at 200 and 2,000 sites and for 70 billion weights.

    python benchmarks/costs.py [--sites 200 2000] [--layers 80]

All arguments are shapes. Times are of the processor, and memory is Python's peak. Each call traces the model anew.
With cold caches, `jax.clear_caches` has just run. With warm ones, JAX still has its own functions from the last call.
Python allocates room for frames in chunks, so a deep trace's time depends on the depth from which it is called. Each
task is therefore timed from several depths. The whole takes about a quarter of an hour.
"""

import argparse
import functools
import gc
import statistics
import time
import tracemalloc
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

import jaxtap

DEPTHS = range(0, 150, 30)
dense = functools.partial(nn.Dense, use_bias=False)


class Residual(nn.Module):
    """Each layer feeds all later ones, which is the hardest case for `parents`."""

    depth: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for _ in range(self.depth):
            x = x + jnp.tanh(dense(x.shape[-1])(x))
        return x.sum()


class Block(nn.Module):
    """With the sizes of Llama 2 70B."""

    @nn.compact
    def __call__(self, x: jax.Array, _: None) -> tuple[jax.Array, None]:
        h = nn.RMSNorm()(x)
        q, k, v = (dense(heads * 128)(h).reshape(*h.shape[:2], heads, 128) for heads in (64, 8, 8))
        x = x + dense(8192)(jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape))
        h = nn.RMSNorm()(x)
        return x + dense(8192)(nn.silu(dense(28672)(h)) * dense(28672)(h)), None


class Large(nn.Module):
    layers: int
    is_scanned: bool
    has_remat: bool

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(128256, 8192)(tokens)
        block = nn.remat(Block) if self.has_remat else Block
        if self.is_scanned:
            lifted = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
            x, _ = nn.scan(block, length=self.layers, **lifted)()(x, None)
        else:
            for _ in range(self.layers):
                x, _ = block()(x, None)
        return nn.logsumexp(dense(128256)(x), -1).mean()


def seconds(task: Callable[[], Any], depth: int = 0, *, is_cold: bool = False) -> float:
    """Of one run, which begins `depth` frames further down."""
    if depth:
        return seconds(task, depth - 1, is_cold=is_cold)
    if is_cold:
        jax.clear_caches()
    gc.collect()
    start = time.process_time()
    task()
    return time.process_time() - start


def compared(trace: Callable[[], Any], costs: Callable[[], Any], *, is_cold: bool = False) -> str:
    """The mean time of each, the ratio of those, and the range of the ratios at single depths."""
    pairs = [[seconds(task, depth, is_cold=is_cold) for task in (trace, costs)] for depth in DEPTHS]
    plain, counted = map(statistics.mean, zip(*pairs, strict=True))
    ratios = [second / first for first, second in pairs]
    return f"{plain:.2f} | {counted:.2f} | {counted / plain:.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def megabytes(task: Callable[[], Any]) -> float:
    tracemalloc.start()
    task()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def shapes(model: nn.Module, x: jax.ShapeDtypeStruct) -> tuple[Any, jax.ShapeDtypeStruct]:
    return jax.eval_shape(model.init, jax.random.key(0), x), x


def tasks(model: nn.Module, args: tuple[Any, ...]) -> tuple[Callable[[], Any], Callable[[], Any]]:
    """JAX's trace of the gradient, and its costs. Each makes a new function, so that no cache has it."""
    return lambda: jax.make_jaxpr(jax.grad(model.apply))(*args), lambda: jaxtap.costs(jax.grad(model.apply))(*args)


def growth(count: int) -> str:
    model = Residual(count - 1)
    args = shapes(model, jax.ShapeDtypeStruct((8, 64), jnp.float32))
    trace, costs = tasks(model, args)
    lists = [jaxtap.sites(model.apply)(*args) for _ in range(2)]  # Each finds its parents once.
    parents = lambda: lists.pop().parents
    cells = [compared(trace, costs), f"{seconds(parents):.3f}"]
    cells += [f"{megabytes(task):.1f}" for task in (costs, parents)]
    return f"| {count:,} | {' | '.join(cells)} |"


def large(model: Large) -> Iterator[str]:
    args = shapes(model, jax.ShapeDtypeStruct((1, 4096), jnp.int32))
    billions = sum(leaf.size for leaf in jax.tree.leaves(args[0])) / 1e9
    name = ("Scanned" if model.is_scanned else "Unrolled") + (", with remat" if model.has_remat else "")
    for caches in ("Cold", "Warm"):
        times = compared(*tasks(model, args), is_cold=caches == "Cold")
        yield f"| {name} | {billions:.1f} billion | {caches} | {times} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites", type=int, nargs="*", default=[200, 2000])
    parser.add_argument("--layers", type=int, default=80)
    options = parser.parse_args()
    print("| Sites | Trace, s | `costs`, s | Ratio | `parents`, s | `costs`, MB | `parents`, MB |\n" + "|--:" * 7 + "|")
    for count in options.sites:
        print(growth(count), flush=True)
    print("\n| Layers | Weights | Caches | Trace, s | `costs`, s | Ratio |\n|---|--:|---|--:|--:|--:|")
    for is_scanned, has_remat in ((True, True), (False, True), (False, False)):
        print(*large(Large(options.layers, is_scanned, has_remat)), sep="\n", flush=True)


if __name__ == "__main__":
    main()
