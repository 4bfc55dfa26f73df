"""Times candidates in turn, so that a drift in the machine's speed cancels in their ratios."""

import dataclasses
import functools
import gc
import random
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np


@dataclasses.dataclass
class Cost:
    """One candidate's seconds in each round, and the bytes of XLA's temporary buffers."""

    step: list[float]
    compile: list[float]
    memory: int


def in_turn(
    tasks: Mapping[str, Callable[[], Any]], rounds: int, prepare: Callable[[], Any] = lambda: None
) -> dict[str, list[float]]:
    """The seconds that each task takes in each round. The order varies, since a task can slow the next one."""
    names, shuffler = list(tasks), random.Random(0)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for _ in range(rounds):
        for name in shuffler.sample(names, len(names)):
            prepare()
            start = time.perf_counter()
            jax.block_until_ready(tasks[name]())
            jax.effects_barrier()
            seconds[name].append(time.perf_counter() - start)
    return seconds


def measure(
    candidates: Mapping[str, Callable[[], Callable[..., Any]]],
    args: Sequence[Any],
    check: Callable[[Mapping[str, Callable[[], Any]]], None],
    step_rounds: int,
    compile_rounds: int,
) -> dict[str, Cost]:
    """Compiles and runs the function that each candidate builds.

    `check` gets the compiled calls before they are timed. It must run each once, which also warms it up.
    """
    compiled = {}

    def compile_(name: str) -> None:
        compiled[name] = jax.jit(candidates[name]()).lower(*args).compile()

    def forget() -> None:
        jax.clear_caches()
        gc.collect()

    compile_seconds = in_turn({name: functools.partial(compile_, name) for name in candidates}, compile_rounds, forget)
    calls = {name: functools.partial(compiled[name], *args) for name in candidates}
    check(calls)
    step_seconds = in_turn(calls, step_rounds)
    return {
        name: Cost(step_seconds[name], compile_seconds[name], compiled[name].memory_analysis().temp_size_in_bytes)
        for name in candidates
    }


def summary(values: Sequence[float] | np.ndarray, digits: int) -> str:
    """The median, and half the interquartile range."""
    low, median, high = np.percentile(values, [25, 50, 75])
    return f"{median:.{digits}f} ± {(high - low) / 2:.{digits}f}"


def cells(cost: Cost, baseline: Cost) -> list[str]:
    """Each measure, then its ratio to the baseline's. Times are divided round by round."""
    absolute = summary(np.multiply(cost.step, 1e3), 2), summary(cost.compile, 2), f"{cost.memory / 1024:,.1f}"
    ratios = (
        summary(np.divide(cost.step, baseline.step), 3),
        summary(np.divide(cost.compile, baseline.compile), 2),
        f"{cost.memory / baseline.memory:.2f}" if baseline.memory else "n/a",
    )
    return [cell for pair in zip(absolute, ("1",) * 3 if cost is baseline else ratios, strict=True) for cell in pair]
