"""Draws the random programs of a test, and gives each one a way to run."""

import contextlib
import enum
import hashlib
import os
from unittest import mock

import hypothesis
import jax
import numpy as np
from flags import upgraded_jax
from hypothesis import strategies as st
from stepping import step_through

W, X = np.float32([0.9, -1.1]), np.float32([0.6, 0.2])
TWO_INPUTS = ((W, X), (np.float32([-0.8, 1.2]), np.float32([0.5, 0.7])))
SHRINKING_SECONDS = 30
SOMETIMES = st.sampled_from([False, False, True])


class Route(enum.Enum):
    """Compiling is most of the time that a tiny program takes, so only some routes do."""

    STEPPED = "traced, and run one primitive at a time"
    COMPILED = "under jax.jit"
    PLAIN = "called with no trace around it"
    KEPT = "called twice with no trace around it, on a jitted function"

    def prepare(self, fn):
        """What to give to the wrapper."""
        return jax.jit(fn) if self is Route.KEPT else fn

    def run(self, wrapper, w, x):
        call = lambda w, x: wrapper(w, x)  # A new function, so that JAX has no trace of it.
        if self is Route.STEPPED:
            return step_through(call, w, x)
        if self is Route.COMPILED:
            call = jax.jit(call, compiler_options={"xla_backend_optimization_level": 0})
        return jax.device_get(call(w, x))

    def calls(self, wrap, fn):
        """Yields `w`, `x` and the result, for each call of `wrap(fn)`."""
        wrapper = wrap(self.prepare(fn))
        for w, x in TWO_INPUTS if self is Route.KEPT else TWO_INPUTS[:1]:
            yield w, x, self.run(wrapper, w, x)


SLOTS = [Route.STEPPED] * 14 + [Route.COMPILED] * 4 + [Route.PLAIN, Route.KEPT]


def route_of(program):
    """A draw would not keep the shares, as Hypothesis favors simple values. `hash` would differ between processes."""
    digest = hashlib.sha256(repr(program).encode()).digest()
    return SLOTS[int.from_bytes(digest) % len(SLOTS)]


def random_programs(count, upgraded=SOMETIMES, **strategies):
    """Runs a test on `count` draws of the strategies, with a `route`, unless the environment asks for others."""
    count, seed = int(os.environ.get("JAXTAP_PROGRAMS", count)), os.environ.get("JAXTAP_SEED", 0)
    return seeded_programs(count, seed, strategies, upgraded)


def seeded_programs(count, seed, strategies, upgraded=SOMETIMES):
    settings = hypothesis.settings(
        max_examples=count,
        deadline=None,
        phases=["generate", "shrink"],
        report_multiple_bugs=False,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )

    def decorate(test):
        failed_route = None

        @hypothesis.seed(f"{seed} {test.__name__}")
        @settings
        @hypothesis.given(upgraded, st.fixed_dictionaries(strategies))
        def search(upgraded, arguments):
            nonlocal failed_route
            # A smaller program has another hash, and the fault may lie on one route only.
            route = failed_route or route_of((upgraded, sorted(arguments.items())))
            hypothesis.note(f"Route: {route.value}")
            try:
                with upgraded_jax() if upgraded else contextlib.nullcontext():
                    test(route=route, **arguments)
            except hypothesis.errors.UnsatisfiedAssumption:
                raise
            except Exception as error:
                # JAX 0.10 itself cannot run a `shard_map` under its upgraded `remat`.
                hypothesis.assume("'RematTrace' object has no attribute 'process_shard_map'" not in str(error))
                failed_route = route
                raise

        def with_bounded_shrinking():
            with mock.patch("hypothesis.internal.conjecture.engine.MAX_SHRINKING_SECONDS", SHRINKING_SECONDS):
                search()

        return with_bounded_shrinking

    return decorate
