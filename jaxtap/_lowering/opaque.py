"""Takes the marks out of bodies that no rule can rewrite. Their primitives may not tolerate an effect."""

from typing import Any

from jax.extend.core import Literal

from jaxtap._interpreter import compat
from jaxtap._interpreter.effect import tap_effect
from jaxtap._sites import marks


def without_marks(value: Any) -> Any:
    """A parameter of an equation, or all of them, with no mark in any jaxpr."""
    if isinstance(value, dict):
        return {name: without_marks(param) for name, param in value.items()}
    if isinstance(value, tuple) and any(map(compat.is_jaxpr, value)):
        return getattr(type(value), "_make", tuple)(map(without_marks, value))
    if not compat.is_jaxpr(value) or tap_effect not in value.effects:
        return value
    body, eqns, sources = compat.opened(value), [], {}

    def renamed(atoms: list[Any]) -> list[Any]:
        return [atom if isinstance(atom, Literal) else sources.get(atom, atom) for atom in atoms]

    for eqn in body.eqns:
        if marks.is_mark(eqn):
            sources.update(zip(eqn.outvars, renamed(eqn.invars), strict=False))
            continue
        stripped = eqn.replace(invars=renamed(eqn.invars), params=without_marks(eqn.params))
        bodies = compat.bodies(stripped)
        is_clean = bodies and not any(tap_effect in inner.effects for inner in bodies)
        eqns.append(stripped.replace(effects=eqn.effects - {tap_effect}) if is_clean else stripped)
    effects = body.effects if any(tap_effect in eqn.effects for eqn in eqns) else body.effects - {tap_effect}
    new = body.replace(eqns=eqns, outvars=renamed(body.outvars), effects=effects)
    return new if body is value else value.replace(jaxpr=new)
