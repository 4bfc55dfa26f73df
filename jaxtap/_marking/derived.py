"""Lets a call's gates reach the values that its module derived from its weights beforehand.

Linen's `setup` may keep `-exp(w)`, or `w` with a sharding constraint. The call then never reads `w`, and would seem to
give it no gradient. So the call says which values its module holds, and they are computed again within it:

    a = exp w                        a = exp w
    derived w a        becomes       b = exp w      # XLA merges the two again.
    y = mul x a                      y = mul x b
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from jax.extend.core import JaxprEqn, Literal, Var

from jaxtap._jax import compat
from jaxtap._jax.compat import Atom, OpenJaxpr
from jaxtap._jaxpr.constructs import Kind, construct_of
from jaxtap._jaxpr.interpreter import renamed
from jaxtap._marking import marks, skip_reasons
from jaxtap._marking.labels import Label
from jaxtap._marking.requests import is_request, is_within
from jaxtap._marking.session import Needs


def with_derived_values_anew(jaxpr: OpenJaxpr, needs: Needs) -> OpenJaxpr:
    """A jaxpr without its "derived" records. Where a value cannot be computed again, the call's marks say so."""
    eqns = list(jaxpr.eqns)
    starts = [index for index, eqn in enumerate(eqns) if is_request(eqn) and eqn.params["mark"].phase == "derived"]
    for start in reversed(starts):
        _derive_anew(eqns, start, needs)
    return compat.opened(compat.with_body(jaxpr, eqns=eqns)) if starts else jaxpr


def _variables(atoms: Iterable[Atom]) -> set[Var]:
    return {atom for atom in atoms if not isinstance(atom, Literal)}


def _derive_anew(eqns: list[JaxprEqn], start: int, needs: Needs) -> None:
    """Changes `eqns` in place, for the call whose "derived" record is at `start`."""
    notice = eqns[start]
    mark: marks.MarkParams = notice.params["mark"]
    stop = next((index for index in range(start, len(eqns)) if not is_within(mark.call, eqns[index])), len(eqns))
    read = _variables(atom for eqn in eqns[start:stop] if not is_request(eqn) for atom in eqn.invars)
    weights, held = map(_variables, mark.template.fill(notice.invars))
    held = (held & read) - weights
    chain = _chain(eqns[:start], weights, held)
    sources = weights & _variables(atom for eqn in chain for atom in eqn.invars)
    # A value from outside this jaxpr may stand for any weight that is not seen to be used.
    is_any_from_outside = bool(held.difference(*(eqn.outvars for eqn in eqns[:start])))
    lost = weights - read - sources if is_any_from_outside else set()

    copies, anew = [], {}
    if any(needs.ops or needs.calls or not _is_repeatable(eqn, notice) for eqn in chain):
        lost |= sources
    else:
        copies, anew = _copied(chain, notice, held)
    eqns[start:stop] = [*copies, *(eqn.replace(invars=renamed(eqn.invars, anew)) for eqn in eqns[start + 1 : stop])]
    if lost:
        eqns[:] = [
            _without(lost, eqn) if marks.is_mark(eqn) and eqn.params["mark"].call is mark.call else eqn for eqn in eqns
        ]


def _chain(before: Sequence[JaxprEqn], weights: set[Var], held: set[Var]) -> list[JaxprEqn]:
    """The equations that lie on a way from a weight to a held value."""
    descendants, downstream = set(weights), []
    for eqn in before:
        if not descendants.isdisjoint(_variables(eqn.invars)):
            descendants.update(eqn.outvars)
            downstream.append(eqn)
    needed, chain = set(held), []
    for eqn in reversed(downstream):
        if not needed.isdisjoint(eqn.outvars):
            needed |= _variables(eqn.invars)
            chain.append(eqn)
    return chain[::-1]


def _copied(chain: Sequence[JaxprEqn], notice: JaxprEqn, held: set[Var]) -> tuple[list[JaxprEqn], dict[Var, Var]]:
    """Copies of equations for the start of a call, and the new variable of each held value that they compute."""
    hidden = notice.source_info.name_stack.extend(Label("jaxtap", role="hidden"))
    copies, anew = [], {}
    for eqn in chain:
        results, source = [Var(var.aval) for var in eqn.outvars], eqn.source_info.replace(name_stack=hidden)
        copies.append(eqn.replace(invars=renamed(eqn.invars, anew), outvars=results, source_info=source))
        anew.update(zip(eqn.outvars, results, strict=True))
    return copies, {var: new for var, new in anew.items() if var in held}


def _is_repeatable(eqn: JaxprEqn, notice: JaxprEqn) -> bool:
    """Whether no site lies at an equation. One that did would lose its adjoint and its edits to the copy."""
    construct, around_call = construct_of(eqn), set(map(id, notice.source_info.name_stack.stack))
    own_scopes = [entry.name for entry in eqn.source_info.name_stack.stack if id(entry) not in around_call]
    is_simple = construct.kind is Kind.PLAIN or construct.is_jax_function
    return is_simple and not (eqn.effects or marks.is_mark(eqn)) and all(isinstance(name, Label) for name in own_scopes)


def _without(lost: set[Var], eqn: JaxprEqn) -> JaxprEqn:
    """One of a call's marks, given that some uses of the weights in `lost` are out of its reach."""
    mark: marks.MarkParams = eqn.params["mark"]
    if mark.slot == "variables":
        mark = mark.replace(problem=skip_reasons.DERIVED_BEFORE)
    elif mark.slot == "weights":
        gated = tuple(index for index in mark.gated if not _variables([eqn.invars[index]]) & lost)
        mark = mark.replace(gated=gated)
    return eqn.replace(params={"mark": mark})
