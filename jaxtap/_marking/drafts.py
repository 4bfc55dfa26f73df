"""Gates whose leaves are known only later, and the pass that gives them their final form.

When a scope ends, nobody knows yet which of its arrays the rest of the function will read. So all of them pass the
gate, and the mark gets a `Draft`, which is completed when the function returns. `settled` then edits the jaxpr:

    b = sin a;  c = cos b                       b = sin a;  c = cos b
    d e = gate b c;  record d e     becomes     e = gate c;  record e
    f = mul 2 e                                 f = mul 2 e

What flows *into* a scope shows only as the scope runs, so each input gets a gate of its own when it is first read.
Those pieces are joined into one gate at the start of the scope, and their adjoints into one record.
"""

from __future__ import annotations

import collections
import operator
from collections.abc import Hashable, Sequence
from typing import Any, TypeVar

from jax.extend.core import JaxprEqn, Var

from jaxtap._jax import compat
from jaxtap._jax.compat import Atom, Jaxpr
from jaxtap._jax.origins import Operation
from jaxtap._jaxpr.constructs import bodies_in
from jaxtap._jaxpr.interpreter import renamed
from jaxtap._marking import marks, session
from jaxtap._marking.marks import Draft, MarkParams

T = TypeVar("T")


def settled(jaxpr: T) -> T:
    """A jaxpr with final marks for the complete drafts. Itself, if it has none."""
    return _Settler().anything(jaxpr) if session.sessions()[0].has_drafts else jaxpr


def settled_params(eqn: Operation) -> dict[str, Any]:
    """The same for an equation's parameters."""
    return _Settler().anything(eqn.params) if session.sessions()[0].has_drafts and _holds_drafts(eqn) else eqn.params


class _Settler:
    def __init__(self) -> None:
        self._known: dict[int, Jaxpr] = {}  # Many equations share one body.

    def anything(self, value: Any) -> Any:
        if compat.is_jaxpr(value):
            if id(value) not in self._known:
                self._known[id(value)] = self._jaxpr(value)
            return self._known[id(value)]
        if isinstance(value, dict):
            new = {name: self.anything(param) for name, param in value.items()}
            return value if _are_same(list(new.values()), list(value.values())) else new
        if isinstance(value, tuple) and any(map(compat.is_jaxpr, value)):
            items = list(map(self.anything, value))
            return value if _are_same(items, value) else getattr(type(value), "_make", tuple)(items)
        return value

    def _jaxpr(self, jaxpr: Jaxpr) -> Jaxpr:
        if not _has_drafts(jaxpr):
            return jaxpr
        body = compat.opened(jaxpr)
        eqns = [self._within(eqn) if _holds_drafts(eqn) else eqn for eqn in body.eqns]
        if not any(map(_complete_draft, eqns)):
            return jaxpr if _are_same(eqns, body.eqns) else compat.with_body(jaxpr, eqns=eqns)
        bypassed: dict[Var, Atom] = {}  # From the result of a leaf that is dropped, to its operand.
        final = []
        for eqn in _joined(eqns):
            if any(isinstance(atom, Var) and atom in bypassed for atom in eqn.invars):
                eqn = eqn.replace(invars=renamed(eqn.invars, bypassed))
            draft = _complete_draft(eqn)
            final += [eqn] if draft is None else _final(eqn, draft, bypassed)
        return compat.with_body(jaxpr, eqns=final, outvars=renamed(body.outvars, bypassed))

    def _within(self, eqn: JaxprEqn) -> JaxprEqn:
        params = self.anything(eqn.params)
        return eqn if params is eqn.params else eqn.replace(params=params)


@compat.kept_with_jaxpr
def _has_drafts(jaxpr: Jaxpr) -> bool:
    for eqn in jaxpr.eqns:
        if marks.is_mark(eqn) and eqn.params["mark"].draft is not None:
            return True
        if _holds_drafts(eqn):
            return True
    return False


def _holds_drafts(eqn: Operation) -> bool:
    return any(map(_has_drafts, bodies_in(eqn)))


def _are_same(new: Sequence[object], old: Sequence[object]) -> bool:
    return all(map(operator.is_, new, old))


def _complete_draft(eqn: JaxprEqn) -> Draft | None:
    draft = eqn.params["mark"].draft if marks.is_mark(eqn) else None
    return draft if draft is not None and draft.is_complete else None


def _final(eqn: JaxprEqn, draft: Draft, bypassed: dict[Var, Atom]) -> list[JaxprEqn]:
    """The equation with the leaves that its draft keeps, or nothing if it is left without a purpose."""
    mark: MarkParams = eqn.params["mark"]
    is_value_record = eqn.primitive is marks.record_p and mark.phase == "value"
    gated = {leaf: place for leaf, place in draft.places.items() if leaf not in draft.ungated}
    places = draft.places if is_value_record else gated
    kept = [index for index, leaf in enumerate(mark.present) if leaf in places]
    kept.sort(key=lambda index: places[mark.present[index]])
    for index in set(range(len(eqn.outvars))).difference(kept):
        bypassed[eqn.outvars[index]] = eqn.invars[index]
    if draft.is_dropped or not (kept or is_value_record):
        return []
    new = mark.keep(kept).replace(
        present=tuple(places[mark.present[index]] for index in kept),
        gated=tuple(sorted(gated[leaf] for leaf in mark.gated if leaf in gated)),
        draft=None,
        **draft.changes,
    )
    others, values = mark.split_values(eqn.invars)
    if values:
        held = mark.values_in(values)
        new, values = new.with_values({gated[leaf]: held[leaf] for leaf in held if leaf in gated})
    invars = [*(others[index] for index in kept), *others[len(mark.present) :], *values]
    outvars = [eqn.outvars[index] for index in kept] if eqn.outvars else []
    return [eqn.replace(invars=invars, outvars=outvars, params={"mark": new})]


def _joined(eqns: Sequence[JaxprEqn]) -> list[JaxprEqn]:
    """The equations, with one mark in place of the pieces of each scope's inputs."""
    pieces: dict[Hashable, list[JaxprEqn]] = collections.defaultdict(list)
    for eqn in eqns:
        if key := _piece_key(eqn):
            pieces[key].append(eqn)
    if not pieces:
        return list(eqns)
    joined = []
    for eqn in eqns:
        key = _piece_key(eqn)
        if key is None:
            joined.append(eqn)
            continue
        draft, stack, phase, primitive = key
        if phase == "opening":
            gates = pieces[draft, stack, "value", marks.gate_p]
            joined += [_one_mark(gates)] if gates else []
            joined += pieces[draft, stack, "value", marks.record_p]
        elif phase == "adjoint" and primitive is marks.record_p:
            joined += [_one_mark(pieces[key])] if eqn is pieces[key][-1] else []
        elif phase != "value" or not pieces.get((draft, stack, "opening", marks.record_p)):
            joined.append(eqn)
    return joined


def _piece_key(eqn: JaxprEqn) -> tuple[Draft, tuple[int, ...], str, object] | None:
    """What the pieces of one mark share. Each backward pass has a name stack of its own."""
    draft = _complete_draft(eqn)
    if draft is None or not draft.is_in_pieces:
        return None
    return draft, tuple(map(id, eqn.source_info.name_stack.stack)), eqn.params["mark"].phase, eqn.primitive


def _one_mark(pieces: Sequence[JaxprEqn]) -> JaxprEqn:
    """Each piece has one leaf, and all have the same guards and steps."""
    parts: list[MarkParams] = [piece.params["mark"] for piece in pieces]
    first = parts[0]
    assert first.draft is not None
    present = tuple(part.present[0] for part in parts)
    mark = first.replace(
        present=present,
        gated=present if first.phase == "value" else tuple(first.draft.with_tangents),
        batch_dims=(*(part.batch_dims[0] for part in parts), *first.batch_dims[1:]),
        values=tuple(value for part in parts for value in part.values),
    )
    values = [atom for piece, part in zip(pieces, parts, strict=True) for atom in part.split_values(piece.invars)[1]]
    invars = [*(piece.invars[0] for piece in pieces), *first.split_values(pieces[0].invars)[0][1:], *values]
    outvars = [var for piece in pieces for var in piece.outvars]
    return pieces[0].replace(invars=invars, outvars=outvars, params={"mark": mark})
