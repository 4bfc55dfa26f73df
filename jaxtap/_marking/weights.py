"""Decides where a module's weights are marked, and which of them can pass a gate.

A gate must come before the first use of a weight, but a library may know a module's weights only once it has run. So
a call leaves an *opening* as it starts and a request as it returns, and the request is moved up:

    opening                          request w      # The annotator gates `w` until the call ends.
    y = dot x w        becomes       y = dot x w
    request w
"""

from __future__ import annotations

from collections.abc import Sequence

from jax.extend.core import JaxprEqn, Literal

from jaxtap._jax import compat
from jaxtap._jax.compat import OpenJaxpr
from jaxtap._jaxpr.constructs import constants_within
from jaxtap._marking import marks
from jaxtap._marking.labels import Call
from jaxtap._marking.requests import is_request


def with_weights_first(jaxpr: OpenJaxpr) -> OpenJaxpr:
    """A jaxpr without openings, whose requests for weights say which leaves to gate."""
    eqns: list[JaxprEqn] = []
    starts: dict[Call, int] = {}
    for eqn in jaxpr.eqns:
        mark = eqn.params["mark"] if is_request(eqn) else None
        if mark is None or mark.slot != "weights":
            eqns.append(eqn)
        elif mark.phase == "opening":
            starts[mark.call] = len(eqns)
        else:
            start = starts[mark.call]
            made = {var for each in eqns[start:] for var in each.outvars}
            # An `init` makes its weights during the call, and a ref is read there.
            if any(not isinstance(atom, Literal) and atom in made for atom in eqn.invars):
                eqns.append(_gating(eqn, ()))
            else:
                eqns.insert(start, _gating(eqn, _followed(eqn, eqns[start:])))
    return compat.opened(compat.with_body(jaxpr, eqns=eqns)) if starts else jaxpr


def _followed(request: JaxprEqn, call: Sequence[JaxprEqn]) -> tuple[int, ...]:
    """The weights of which every use in the call reads a variable that no other weight has."""
    mark, atoms = request.params["mark"], request.invars
    # A `jit` keeps a concrete array that it closes over to itself.
    inside = {id(const) for eqn in call for const in constants_within(eqn)} if mark.constants else ()
    hidden = [index for index, array in mark.constants if id(array) in inside]
    return tuple(
        index
        for index in mark.gated
        if index not in hidden and not isinstance(atoms[index], Literal) and atoms.count(atoms[index]) == 1
    )


def _gating(request: JaxprEqn, gated: tuple[int, ...]) -> JaxprEqn:
    mark: marks.MarkParams = request.params["mark"]
    borrowed = tuple(index for index in mark.present if index not in gated)
    return request.replace(params={"mark": mark.replace(gated=gated, borrowed=borrowed, constants=())})
