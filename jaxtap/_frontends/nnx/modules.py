"""Flax NNX.

Its transformations take a module apart and build a copy. All that reaches the copy is the module's static
description, and that must stay equal to what it is without jaxtap. So one of its flags is replaced by an equal
value that remembers the original.
"""

from collections.abc import Iterable
from typing import Any

import jax
from flax import nnx
from flax.nnx import graphlib, pytreelib
from flax.nnx.transforms.compilation import JitWrapped, SimpleJitWrapped
from flax.nnx.transforms.iteration import _graph_updates_scan, _simple_scan

from jaxtap._frontends.attributes import AttributeFrontEnd, nested
from jaxtap._jax.replacing import Replacements
from jaxtap._jaxpr.constructs import Kind
from jaxtap._marking.carries import add_wrapper
from jaxtap._marking.session import begin_marking, sessions

add_wrapper(Kind.SCAN, _graph_updates_scan, "scan_wrapper", key=0, state_key=1)
add_wrapper(Kind.SCAN, _simple_scan, "simple_scan_wrapper", key=0)


class _Flag(int):
    """Equal to a boolean. A module's bookkeeping object serves as its token, since it holds no arrays."""

    origin: Any
    trace: Any

    def __reduce__(self) -> tuple[type, tuple[bool]]:
        return bool, (bool(self),)

    def __repr__(self) -> str:
        return repr(bool(self))


class _TraceToken:
    """Tells the flags of this session from those that an earlier one has left in a cache."""


def _trace_token() -> _TraceToken:
    return sessions()[0].state(_TraceToken)


def _origin(state: Any) -> Any:
    flag = state._is_setup
    return flag.origin if isinstance(flag, _Flag) and flag.trace is _trace_token() else state


def _is_setup(state: Any) -> int:
    if not sessions():
        return bool(state._is_setup)
    begin_marking()  # A cached trace would return the copy of this module for the next one too.
    flag = _Flag(state._is_setup)
    flag.origin, flag.trace = _origin(state), _trace_token()
    return flag


def _array_of(variable: nnx.Variable) -> Any:
    value = variable.get_raw_value()
    return value[...] if isinstance(value, jax.Ref) else value


class _Nnx(AttributeFrontEnd):
    base = nnx.Module

    def is_model_class(self, cls: type) -> bool:
        return cls not in (nnx.List, nnx.Dict)

    def is_node(self, value: object) -> bool:
        return isinstance(value, nnx.Pytree)

    def inner_jit(self, fn: Any) -> Any:
        is_wrapper = isinstance(fn, JitWrapped) or (isinstance(fn, SimpleJitWrapped) and not fn.partial_args)
        return fn.jitted_fn if is_wrapper else None

    def identities(self, module: Any) -> tuple[Any, Any]:
        return module._pytree__state, _origin(module._pytree__state)

    def attributes(self, module: Any) -> Iterable[tuple[str, Any]]:
        # Sorted, as in a copy.
        names = sorted(vars(module), key=lambda name: (0, int(name), "") if name.isdigit() else (1, 0, name))
        values = ((name, vars(module)[name]) for name in names if not name.startswith("_pytree__"))
        return [(name, value) for name, value in values if not isinstance(value, nnx.Variable)]

    def _leaves(self, module: Any) -> Iterable[tuple[tuple[Any, ...], Any]]:
        attributes = {name: value for name, value in vars(module).items() if not name.startswith("_pytree__")}
        return self.leaves_in(attributes.items(), lambda node: isinstance(node, nnx.Variable))

    def weights(self, module: Any) -> dict[str, Any]:
        return nested((keys, _array_of(leaf)) for keys, leaf in self._leaves(module) if isinstance(leaf, nnx.Param))

    def possible_weights(self, module: Any) -> dict[str, Any]:
        below = self.leaves_below(module, self._leaves)
        return {path: leaf.get_raw_value() for path, leaf in below if isinstance(leaf, nnx.Param)}

    def other_variables(self, module: Any) -> dict[str, Any]:
        others = (
            (path, leaf) for path, leaf in self.leaves_below(module, self._leaves) if not isinstance(leaf, nnx.Param)
        )
        return {path: leaf.get_raw_value() if isinstance(leaf, nnx.Variable) else leaf for path, leaf in others}

    def variables(self, module: Any) -> Any:
        return nnx.to_pure_dict(nnx.state(module, graph=True))

    def track_copies(self, replacements: Replacements) -> None:
        replacements.replace(pytreelib.PytreeState, "is_setup", property(_is_setup))
        unflatten = graphlib.unflatten

        def unflatten_and_name(*args: Any, **kwargs: Any) -> Any:
            """Lets the submodules of a merged model keep their paths, even if the model itself is never called."""
            node = unflatten(*args, **kwargs)
            if isinstance(node, nnx.Module):
                for session in sessions():
                    self.add_root(node, session)
            return node

        replacements.replace(graphlib, "unflatten", unflatten_and_name)


FRONT_END = _Nnx()
