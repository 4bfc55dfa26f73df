"""Checks, on a JAX or Flax that jaxtap was not tested with, what it cannot check by importing a name.

jaxtap also leans on behaviour: that a name stack keeps the very objects that it is given, how a carry's paths are
spelled, what differentiation hoists out of a scan, how a finished trace looks. Each program here shows one such thing
in its paths and shapes. They are only traced.
"""

import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jaxtap import _frontends
from jaxtap._api.invocation import Invocation
from jaxtap._api.pipeline import survey_call
from jaxtap._errors import warn
from jaxtap._frontends.values import mark_tag
from jaxtap._jax import compat
from jaxtap._jaxpr.constructs import equations_within
from jaxtap._marking.eqn_contexts import is_recomputation
from jaxtap._marking.session import Needs
from jaxtap._sites.selection import describe

# The releases of JAX that continuous integration runs, each with its release of Flax.
TESTED = {"0.10.2": "0.12.8", "0.12.1": "0.12.12", "0.12.2": "0.12.12"}


class Check(NamedTuple):
    subject: str
    program: Callable[[jax.Array], Any]
    # For each site in order: its path, its shape, and how many records its adjoint has.
    expected: list[tuple[str, Any, int]]
    library: str = "jax"  # It runs only if the user has imported this.


def _scopes(x: jax.Array) -> jax.Array:
    wave = jax.named_scope("wave")(lambda x: lax.sin(x))
    return lax.cond(True, lambda: wave(wave(x)), lambda: wave(jax.numpy.einsum("i->", x)) + x)


def _carry(x: jax.Array) -> Any:
    return lax.fori_loop(0, 3, lambda _, carry: {"h": lax.sin(carry["h"])}, {"h": x})


def _invariant(x: jax.Array) -> jax.Array:
    def loss(x: jax.Array) -> jax.Array:
        return lax.scan(lambda h, _: (h * mark_tag(x, "w"), None), x, length=3)[0]

    return jax.vmap(jax.grad(loss))(x)


def _recomputed(x: jax.Array) -> jax.Array:
    gradient = jax.make_jaxpr(jax.grad(jax.checkpoint(lambda x: lax.sin(lax.sin(x)))))(1.0)
    scopes = [entry for eqn, _ in equations_within(gradient) for entry in eqn.source_info.name_stack.stack]
    return mark_tag(x, "told" if any(map(is_recomputation, scopes)) else "mistaken")


def _kept(x: jax.Array) -> jax.Array:
    kept = []
    with jax.check_tracer_leaks(False):
        jax.make_jaxpr(kept.append)(x)
    return mark_tag(x, "told" if compat.has_escaped(kept[0]) and not compat.has_escaped(x) else "mistaken")


def _linen(x: jax.Array) -> Any:
    import flax.linen as nn

    class Cell(nn.Module):
        def __call__(self, h: jax.Array, _: None) -> tuple[jax.Array, None]:
            return lax.sin(h), None

    return nn.scan(Cell, length=3)(name="cell").apply({}, x, None)


def _nnx(x: jax.Array) -> Any:
    from flax import nnx

    class Inner(nnx.Module):
        def __call__(self, x: jax.Array) -> jax.Array:
            return lax.sin(x)

    class Outer(nnx.Module):
        def __init__(self) -> None:
            self.inner = Inner()

        def __call__(self, x: jax.Array) -> jax.Array:
            return nnx.merge(*nnx.split(self.inner))(x)

    return Outer()(x)


CHECKS = (
    Check("scopes and branches", _scopes, [("wave#0", (2,), 0), ("wave#1", (2,), 0), ("wave#2", (), 0)]),
    Check("the structure of carries", _carry, [("scan", {"h": (3, 2)}, 0)]),
    Check("loops under vmap and grad", _invariant, [("w", (2, 3), 1), ("scan", (2, 3), 1)]),
    Check("the scope rematted_computation", _recomputed, [("told", (2,), 0)]),
    Check("tracers of finished traces", _kept, [("told", (2,), 0)]),
    Check("Linen's scan", _linen, [("cell", ((3, 2), None), 0), ("scan", (3, 2), 0)], "flax.linen"),
    Check("copies of NNX modules", _nnx, [("Outer/inner", (2,), 0), ("Outer", (2,), 0)], "flax.nnx"),
)


def _found(program: Callable[[jax.Array], Any]) -> Any:
    try:
        _, survey = survey_call(Invocation(program, [jax.ShapeDtypeStruct((2,), np.float32)], {}), Needs())
        return [(node.path, describe(node).shape, len(node.adjoints[node.call.main_slot])) for node in survey.sites]
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def differences() -> list[str]:
    """A line for each check that fails."""
    results = [(check, _found(check.program)) for check in CHECKS if _frontends.is_in_use(check.library)]
    return [
        f"{check.subject}: expected {check.expected}, found {found}"
        for check, found in results
        if found != check.expected
    ]


_is_due = threading.Lock()  # Taken by the first caller, and never given back.


def run_once() -> None:
    flax_version = getattr(sys.modules.get("flax"), "__version__", None)
    is_tested = jax.__version__ in TESTED and flax_version in (None, TESTED[jax.__version__])
    if is_tested or not _is_due.acquire(blocking=False):
        return
    if found := differences():
        installed = f"JAX {jax.__version__}" + (f" with Flax {flax_version}" if flax_version else "")
        tested = " or ".join(f"JAX {release} with Flax {flax}" for release, flax in TESTED.items())
        warn(
            f"{installed} differs from what jaxtap knows, so captured values may be "
            f"wrong or missing. Upgrade jaxtap, or use {tested}. The differences:"
            + "".join(f"\n  {line}" for line in found)
        )
