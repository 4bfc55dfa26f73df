"""Times `costs` and `parents` against JAX's own trace, at 200 and 2,000 sites and for 70 billion weights.

    python benchmarks/costs.py [--rounds 3]

All arguments are shapes. Times are of the processor, and the best of the rounds. Memory is Python's peak.
"""

import argparse
import functools
import gc
import time
import tracemalloc
from collections.abc import Callable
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
    is_scanned: bool

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(128256, 8192)(tokens)
        if self.is_scanned:
            blocks = nn.scan(nn.remat(Block), variable_axes={"params": 0}, split_rngs={"params": True}, length=80)
            x, _ = blocks()(x, None)
        else:
            for _ in range(80):
                x, _ = nn.remat(Block)()(x, None)
        return nn.logsumexp(dense(128256)(x), -1).mean()


def seconds(task: Callable[[], Any], rounds: int) -> float:
    times = []
    for _ in range(rounds):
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


def tasks(model: nn.Module, x: jax.ShapeDtypeStruct) -> tuple[Callable[[], Any], Callable[[], Any]]:
    """JAX's trace of the gradient, and its costs. Each makes a new function, so that no cache has it."""
    args = jax.eval_shape(model.init, jax.random.key(0), x), x
    return lambda: jax.make_jaxpr(jax.grad(model.apply))(*args), lambda: jaxtap.costs(jax.grad(model.apply))(*args)


def growth(count: int, rounds: int) -> str:
    model, x = Residual(count - 1), jax.ShapeDtypeStruct((8, 64), jnp.float32)
    trace, costs = tasks(model, x)
    variables = jax.eval_shape(model.init, jax.random.key(0), x)
    lists = [jaxtap.sites(model.apply)(variables, x) for _ in range(rounds + 1)]  # Each finds its parents once.
    parents = lambda: lists.pop().parents
    cells = [f"{seconds(task, rounds):.3f}" for task in (trace, costs, parents)]
    cells += [f"{megabytes(task):.1f}" for task in (costs, parents)]
    return f"| {count:,} | {' | '.join(cells)} |"


def large(is_scanned: bool, rounds: int) -> str:
    trace, costs = tasks(Large(is_scanned), jax.ShapeDtypeStruct((1, 4096), jnp.int32))
    weights = costs().total.weight_bytes / 4
    plain, counted = seconds(trace, rounds), seconds(costs, rounds)
    name = "Scanned" if is_scanned else "Unrolled"
    return f"| {name} | {weights / 1e9:.1f} billion | {plain:.2f} | {counted:.2f} | {counted / plain:.1f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    print("| Sites | Trace, s | `costs`, s | `parents`, s | `costs`, MB | `parents`, MB |\n|--:|--:|--:|--:|--:|--:|")
    for count in (200, 2000):
        print(growth(count, rounds), flush=True)
    print("\n| Layers | Weights | Trace, s | `costs`, s | Ratio |\n|---|--:|--:|--:|--:|")
    for is_scanned in (True, False):
        print(large(is_scanned, rounds), flush=True)


if __name__ == "__main__":
    main()
