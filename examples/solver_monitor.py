"""Watches a long `while_loop` converge as it runs, with no change to the solver."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from absl import app, flags

import jaxtap

POINTS = flags.DEFINE_integer("points", 100, "The size of the grid. Steps grow as its square.", lower_bound=1)
EVERY = flags.DEFINE_integer("every", 1000, "Report once in this many steps.", lower_bound=1)

State = dict[str, jax.Array]


def solve(start: jax.Array, tolerance: float = 1e-8) -> jax.Array:
    """Lets a rod with cold ends cool by Jacobi iteration, until no point changes by more than `tolerance`."""

    def sweep(state: State) -> State:
        padded = jnp.pad(state["heat"], 1)
        heat = (padded[:-2] + padded[2:]) / 2
        return {"heat": heat, "change": jnp.abs(heat - state["heat"]).max()}

    state = {"heat": start, "change": jnp.inf}
    return jax.lax.while_loop(lambda state: state["change"] > tolerance, sweep, state)["heat"]


def monitor(start: jax.Array, report: Callable[[jaxtap.Event], None], every: int) -> jax.Array:
    # The reducer and `every` run on the device. `buffer=1` sends each report at once, not in batches.
    watched = jaxtap.stream(solve, report, where="while", reduce=jaxtap.absmax, every=every, buffer=1)
    heat = jax.jit(watched)(start)
    jax.effects_barrier()
    return heat


def report(event: jaxtap.Event) -> None:
    print(f"step {event.step[0]:>6}: hottest {event.value['heat']:.3e}, change {event.value['change']:.3e}", flush=True)


def main(_: Sequence[str]) -> None:
    start = jnp.sin(jnp.linspace(0, jnp.pi, POINTS.value + 2)[1:-1])
    print(f"converged: hottest {monitor(start, report, EVERY.value).max():.3e}")


if __name__ == "__main__":
    app.run(main)
