"""Finds the calls of a module's methods that no front end has seen, so that they are listed as skipped.

NNX and Equinox have no hook for method calls, so jaxtap wraps the methods of their classes while it traces. A method
that was taken before then, as in `transform(jax.grad(model.loss))`, runs unwrapped. But each equation's traceback
holds the code of the methods that made it, and the wrapper's code is missing beside such a one.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from types import CodeType

from jax.extend.core import JaxprEqn

from jaxtap._jax import origins
from jaxtap._marking.eqn_contexts import EqnContext
from jaxtap._marking.session import Method, Methods


class UnseenMethods:
    def __init__(self, methods: Methods) -> None:
        self._methods = methods
        self._latest: tuple[object, list[CodeType]] = None, []  # A primitive's equations share one traceback.

    def _callers(self, eqn: JaxprEqn) -> list[CodeType]:
        """The methods and wrappers that were running when an equation was traced, innermost first."""
        if eqn.source_info.traceback is not self._latest[0]:
            by_code, wrapper = self._methods.by_code, self._methods.wrapper
            codes = [code for code in origins.callers(eqn) if id(code) in by_code or code is wrapper]
            self._latest = eqn.source_info.traceback, codes
        return self._latest[1]

    def may_be_at(self, eqn: JaxprEqn) -> bool:
        return bool(self._methods.by_code) and bool(self._callers(eqn))

    def at(self, eqn: JaxprEqn, enclosing: Sequence[JaxprEqn], eqn_context: EqnContext) -> Iterator[Method]:
        """Those that made an equation. `enclosing` are the equations around it, outermost first."""
        own = self._callers(eqn)
        for index, code in enumerate(own):
            if code is self._methods.wrapper or own[index + 1 : index + 2] == [self._methods.wrapper]:
                continue
            method = self._methods.by_code[id(code)]
            outward = [*own[index + 1 :], *(code for outer in reversed(enclosing) for code in self._callers(outer))]
            if not self._is_seen(method, outward, eqn_context):
                yield method

    def _is_seen(self, method: Method, outward: Sequence[CodeType], eqn_context: EqnContext) -> bool:
        """Whether a method that the wrapper did not call directly is part of a call that has its marks."""
        if outward and outward[0] is self._methods.wrapper:  # Behind a decorator such as `jit`.
            return True
        # Differentiation moves some equations out of their bodies. Those still lie under their module's label.
        calls = [scope.call for scope in eqn_context.scopes if scope.call and scope.call.method == method.name]
        if method.is_decorated and any(issubclass(call.module_type or object, method.owner) for call in calls):
            return True
        # A helper of its caller, or an inherited method that `super()` has reached.
        caller = self._methods.by_code[id(outward[0])] if outward else None
        return caller is not None and caller is not method and issubclass(caller.owner, method.owner)
