"""Lets JAX differentiate an equation once, however often a model repeats it.

JAX keeps the derivative of a jitted function, such as `jnp.add`, and derives that of a bare primitive anew each time.
A jaxpr holds the bare primitives, so replaying it under `grad` would take longer than the function itself. From its
second time on, an equation therefore runs as one inlined `jit`, which leaves the same equations behind.
"""

from collections.abc import Callable, Hashable, Sequence

import jax
from jax.extend.core import JaxprEqn

from jaxtap._interpreter import compat
from jaxtap._interpreter.core import Value, bind
from jaxtap._interpreter.fingerprints import equation_key


class Repeats:
    def __init__(self) -> None:
        self._jitted: dict[Hashable, Callable[..., list[Value]]] = {}

    def bind(self, eqn: JaxprEqn, args: Sequence[Value]) -> list[Value]:
        key = equation_key(eqn, 0), *(atom.aval for atom in eqn.invars)
        if key in self._jitted:
            return self._jitted[key](*args)
        self._jitted[key] = jax.jit(lambda *args: bind(eqn, args), inline=compat.INLINE_AT_ONCE)
        return bind(eqn, args)
