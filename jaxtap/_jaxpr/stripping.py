"""Takes marks or events out of a jaxpr by editing it, which works also where no rule can rewrite a body."""

import functools
from collections.abc import Callable
from typing import Any

from jax.extend.core import JaxprEqn

from jaxtap._jax import compat
from jaxtap._jaxpr.constructs import construct_of
from jaxtap._jaxpr.effect import tap_effect
from jaxtap._jaxpr.interpreter import renamed


def without(unwanted: Callable[[JaxprEqn], bool], value: Any) -> Any:
    """A jaxpr, or an equation's parameters, less the unwanted equations, which are identities or sinks."""
    return compat.map_jaxprs(functools.partial(_stripped, unwanted), value)


def _stripped(unwanted: Callable[[JaxprEqn], bool], jaxpr: compat.Jaxpr) -> compat.Jaxpr:
    if tap_effect not in jaxpr.effects:
        return jaxpr
    body, eqns, sources = compat.opened(jaxpr), [], {}
    for eqn in body.eqns:
        if unwanted(eqn):
            sources.update(zip(eqn.outvars, renamed(eqn.invars, sources), strict=False))
            continue
        stripped = eqn.replace(invars=renamed(eqn.invars, sources), params=without(unwanted, eqn.params))
        bodies = construct_of(stripped).bodies
        is_clean = bodies and not any(tap_effect in inner.effects for inner in bodies)
        eqns.append(stripped.replace(effects=eqn.effects - {tap_effect}) if is_clean else stripped)
    effects = body.effects if any(tap_effect in eqn.effects for eqn in eqns) else body.effects - {tap_effect}
    return compat.with_body(jaxpr, eqns=eqns, outvars=renamed(body.outvars, sources), effects=effects)
