"""Finds the calls of a module's methods that no front end has seen, so that they are listed as skipped.

NNX and Equinox have no hook for method calls, so jaxtap wraps the methods of their classes while it traces. A method
that was taken before then, as in `transform(jax.grad(model.loss))`, runs unwrapped. But each equation's traceback
holds the code of the methods that made it, and the wrapper's code is missing beside such a one.
"""

from __future__ import annotations

import inspect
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
            # Behind a decorator such as `jit`, the wrapper is in the traceback of an enclosing equation.
            is_outermost = index == len(own) - 1
            if method.is_decorated and is_outermost and self._is_wrapped_outside(method, enclosing, eqn_context):
                continue
            if not _continues_a_call(method, eqn_context):
                yield method

    def _is_wrapped_outside(self, method: Method, enclosing: Sequence[JaxprEqn], eqn_context: EqnContext) -> bool:
        if method.code is self._methods.wrapped_function:
            return True
        outer = next((codes[0] for eqn in reversed(enclosing) if (codes := self._callers(eqn))), None)
        # Differentiation moves some equations out of their bodies. Those still lie under their module's label.
        types = (scope.call.module_type for scope in eqn_context.scopes if scope.call is not None)
        return outer is self._methods.wrapper or any(each and issubclass(each, method.owner) for each in types)


def _continues_a_call(method: Method, eqn_context: EqnContext) -> bool:
    """Whether it is a helper of the innermost module call, or an inherited method that `super()` has reached."""
    calls = [scope.call for scope in eqn_context.scopes if scope.call is not None and scope.call.module_type]
    if not calls or not issubclass(calls[-1].module_type or object, method.owner):
        return False
    entered = inspect.unwrap(getattr(calls[-1].module_type, calls[-1].method, object))
    return getattr(entered, "__code__", None) is not method.code
