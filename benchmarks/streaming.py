"""Measures streaming a loop's carry with whichever `jaxtap` this interpreter imports, and prints the costs as JSON.

`run.py` starts it once for this package and once for PyPI's `jax-tap`, which has the same import name.
"""

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags, logging
from measuring import measure

import jaxtap

LIBRARY = flags.DEFINE_enum("library", "jaxtap", ["jaxtap", "jax-tap"], "What `import jaxtap` gives here.")
STEPS = flags.DEFINE_integer("steps", 1000, "The length of the loop.")
STEP_ROUNDS = flags.DEFINE_integer("step_rounds", 5, "How often to time each loop.")
COMPILE_ROUNDS = flags.DEFINE_integer("compile_rounds", 3, "How often to time each compilation.")

BASELINE = "`debug.callback` per step"


def loop(x: jax.Array, report: Callable[[jax.Array, jax.Array], None] = lambda step, x: None) -> jax.Array:
    def body(x: jax.Array, step: jax.Array) -> tuple[jax.Array, None]:
        x = x + 1 / x  # It keeps growing, so that a lost or repeated event shows.
        report(step, x)
        return x, None

    return jax.lax.scan(body, x, jnp.arange(STEPS.value))[0]


def main(_: Sequence[str]) -> None:
    received = {}

    def with_callback(x: jax.Array) -> jax.Array:
        return loop(x, lambda step, x: jax.debug.callback(lambda step, x: received.update({int(step): x}), step, x))

    def with_library() -> Callable[[jax.Array], jax.Array]:
        if LIBRARY.value == "jax-tap":
            return jaxtap.verbose(
                loop, on_step=lambda event: received.update({event.step: event.value}), select=lambda leaves: leaves[0]
            )
        return jaxtap.stream(loop, lambda event: received.update({event.step[0]: event.value}))

    def check(calls: Mapping[str, Callable[[], Any]]) -> None:
        carries = {}
        for name, call in calls.items():
            received.clear()
            jax.block_until_ready(call())
            jax.effects_barrier()
            carries[name] = [received[step] for step in range(STEPS.value)]
        np.testing.assert_allclose(carries[LIBRARY.value], carries[BASELINE], rtol=1e-6)

    candidates = {BASELINE: lambda: with_callback, LIBRARY.value: with_library}
    costs = measure(candidates, [jnp.arange(1.0, 9.0)], check, STEP_ROUNDS.value, COMPILE_ROUNDS.value)
    print(json.dumps({name: dataclasses.asdict(cost) for name, cost in costs.items()}))


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)  # Or JAX lists each backend that it did not find.
    app.run(main)
