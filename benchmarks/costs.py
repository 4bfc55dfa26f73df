"""Times `costs` and `parents` against JAX's own trace, at 200 and 2,000 sites and for 70 billion weights.

    python benchmarks/costs.py [--sites 200 2000] [--layers 80]

All arguments are shapes. Times are of the processor, and memory is Python's peak. Each call traces the model anew.
With cold caches, `jax.clear_caches` has just run. With warm ones, JAX still has its own functions from the last call.
Short tasks are repeated, and their best time counts. The whole takes about three minutes.
"""

import argparse
import functools
import gc
import time
import tracemalloc
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

import jaxtap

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

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(128256, 8192)(tokens)
        if self.is_scanned:
            lifted = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
            x, _ = nn.scan(nn.remat(Block), length=self.layers, **lifted)()(x, None)
        else:
            for _ in range(self.layers):
                x, _ = nn.remat(Block)()(x, None)
        return nn.logsumexp(dense(128256)(x), -1).mean()


def seconds(task: Callable[[], Any], *, is_cold: bool = False, budget: float = 2.0) -> float:
    """The best of as many runs as begin within `budget` seconds."""
    times, end = [], time.process_time() + budget
    while not times or time.process_time() < end:
        if is_cold:
            jax.clear_caches()
        gc.collect()
        start = time.process_time()
        task()
        times.append(time.process_time() - start)
    return min(times)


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
    cells = [f"{each:.3f}" for each in (seconds(trace), seconds(costs), seconds(parents, budget=0))]
    cells += [f"{megabytes(task):.1f}" for task in (costs, parents)]
    return f"| {count:,} | {' | '.join(cells)} |"


def large(model: Large) -> Iterator[str]:
    args = shapes(model, jax.ShapeDtypeStruct((1, 4096), jnp.int32))
    billions = sum(leaf.size for leaf in jax.tree.leaves(args[0])) / 1e9
    times = [(seconds(task, is_cold=True), seconds(task)) for task in tasks(model, args)]
    name = "Scanned" if model.is_scanned else "Unrolled"
    for caches, plain, counted in zip(("Cold", "Warm"), *times, strict=True):
        yield f"| {name} | {billions:.1f} billion | {caches} | {plain:.2f} | {counted:.2f} | {counted / plain:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites", type=int, nargs="*", default=[200, 2000])
    parser.add_argument("--layers", type=int, default=80)
    options = parser.parse_args()
    print("| Sites | Trace, s | `costs`, s | `parents`, s | `costs`, MB | `parents`, MB |\n|--:|--:|--:|--:|--:|--:|")
    for count in options.sites:
        print(growth(count), flush=True)
    print("\n| Layers | Weights | Caches | Trace, s | `costs`, s | Ratio |\n|---|--:|---|--:|--:|--:|")
    for is_scanned in (True, False):
        print(*large(Large(options.layers, is_scanned)), sep="\n", flush=True)


if __name__ == "__main__":
    main()
