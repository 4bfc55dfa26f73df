"""What a notebook or a sweep pays: wrappers of one jitted model, called again and again with no `jit` around them."""

import gc
from typing import Any

import jax
import numpy as np
import psutil
from linen_steps import Model
from measuring import in_turn, summary
from workloads import WIDTH, Workload

import jaxtap

WARM_UP_CALLS = 100
SITE = "layer0000/block"


class Sweep:
    def __init__(self, blocks: int) -> None:
        workload = Workload("unrolled", blocks)
        self.model, tokens = Model(workload), workload.tokens()
        self.args = jax.jit(self.model.init)(jax.random.key(0), tokens), tokens
        self.jitted = jax.jit(self.model.apply)
        self.kept = jaxtap.transform(self.jitted, where=SITE)
        self.random = np.random.default_rng(0)

    def trace(self) -> None:
        jax.jit(lambda *args: self.model.apply(*args)).trace(*self.args)

    def new_edit(self) -> Any:
        direction = self.random.normal(size=WIDTH).astype(np.float32)
        return jaxtap.patch(self.jitted, intermediates={SITE: lambda state: (state[0] + direction,)})(*self.args)


def print_times(blocks: int, rounds: int) -> None:
    sweep = Sweep(blocks)
    pairs = {
        "A new edit": (sweep.new_edit, "tracing the model", sweep.trace),
        "A kept wrapper": (lambda: sweep.kept(*sweep.args), "the untapped call", lambda: sweep.jitted(*sweep.args)),
    }
    print(f"\nRepeated calls of a jitted {blocks}-layer transformer's forward pass.")
    print("\n| Call | ms | Against | ms | Ratio |\n|---|--:|---|--:|--:|")
    for name, (call, against, baseline) in pairs.items():
        tasks = {"call": call, "baseline": baseline}
        in_turn(tasks, 1)
        mine, other = (np.multiply(seconds, 1e3) for seconds in in_turn(tasks, rounds).values())
        print(f"| {name} | {summary(mine, 1)} | {against} | {summary(other, 1)} | {summary(mine / other, 2)} |")


def print_growth(calls: int) -> None:
    sweep = Sweep(2)

    def megabytes_after(count: int) -> float:
        for _ in range(count):
            jax.block_until_ready(sweep.new_edit())
        gc.collect()
        return psutil.Process().memory_info().rss / 1e6

    before = megabytes_after(WARM_UP_CALLS)
    growth = megabytes_after(calls - WARM_UP_CALLS) - before
    print(
        f"\n{calls:,} new edits of a 2-layer one grow the process by {growth:.1f} MB after the first {WARM_UP_CALLS}."
    )
