"""Copies a trace whose only marks are those of `tap`, so that it can serve another call with sites of its own."""

from typing import Any

from jax.extend import source_info_util
from jax.extend.core import JaxprEqn

from jaxtap._jax import compat
from jaxtap._jax.compat import Jaxpr
from jaxtap._jaxpr.constructs import Kind, equations_within
from jaxtap._jaxpr.effect import tap_effect
from jaxtap._marking import marks
from jaxtap._marking.labels import Call, Label


@compat.kept_with_jaxpr
def can_copy(jaxpr: Jaxpr) -> bool:
    """The rules of a custom call would be shared, and an opaque construct does not show its bodies."""
    constructs = (each for _, each in equations_within(jaxpr) if each.kind in (Kind.CUSTOM, Kind.OPAQUE))
    # Effects would not tell. In 0.10, a hijax primitive does not pass on those of its body.
    within = (eqn for each in constructs for body in each.bodies for eqn, _ in equations_within(body))
    return not any(map(marks.is_mark, within))


def with_new_calls(jaxpr: Jaxpr) -> Jaxpr:
    return _Copier().copy(jaxpr)


class _Copier:
    def __init__(self) -> None:
        self._scopes: dict[Call, Any] = {}  # The name stack's entry for each new call, by the old one.

    def copy(self, jaxpr: Jaxpr) -> Jaxpr:
        if tap_effect not in jaxpr.effects:
            return jaxpr
        return compat.with_body(jaxpr, eqns=list(map(self._equation, compat.opened(jaxpr).eqns)))

    def _equation(self, eqn: JaxprEqn) -> JaxprEqn:
        if not marks.is_mark(eqn):
            return eqn.replace(params=compat.map_jaxprs(self.copy, eqn.params))
        mark: marks.MarkParams = eqn.params["mark"]
        if mark.call not in self._scopes:
            call = Call(mark.call.kind, mark.call.name)
            self._scopes[mark.call] = compat.scope_entry(Label(call.name, call, "silent"))
        scope = self._scopes[mark.call]
        entries = eqn.source_info.name_stack.stack
        entries = tuple(scope if getattr(entry.name, "call", None) is mark.call else entry for entry in entries)
        source_info = eqn.source_info.replace(name_stack=source_info_util.NameStack(entries))
        return eqn.replace(params={"mark": mark.replace(call=scope.name.call)}, source_info=source_info)
