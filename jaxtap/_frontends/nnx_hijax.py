"""Lets the gradient calls differentiate an NNX module whose variables are in hijax mode.

Such a variable is a pytree leaf, and shows no array. So the call takes plain copies of the weights in place of the
module, and puts the module together again inside the function.
"""

from collections.abc import Callable, Sequence
from typing import Any

from flax import nnx

from jaxtap._frontends.nnx_state import nodes


def _has_hijax_variables(arg: object) -> bool:
    return isinstance(arg, nnx.Pytree) and any(isinstance(node, nnx.Variable) and node.hijax for node in nodes([arg]))


class HijaxModules:
    """Those among the differentiated arguments, which `entries` name."""

    def __init__(self, args: Sequence[Any], entries: Sequence[nnx.DiffState]) -> None:
        self.args = list(args)
        self._rest: dict[int, tuple[Any, Any]] = {}
        for entry in entries:
            position = entry.argnum
            if -len(args) <= position < len(args) and _has_hijax_variables(args[position]):
                graph, weights, others = nnx.split(args[position], entry.filter, ..., graph=True)
                self.args[position] = nnx.with_vars(weights, hijax=False)
                self._rest[position] = graph, others

    def merging(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """`fn` as a function of `self.args`."""

        def merged(*args: Any, **kwargs: Any) -> Any:
            whole = list(args)
            for position, (graph, others) in self._rest.items():
                whole[position] = nnx.merge(graph, args[position], others)
            return fn(*whole, **kwargs)

        return merged if self._rest else fn

    def gradient(self, position: int, plain: Any) -> Any:
        return nnx.with_vars(plain, hijax=True) if position in self._rest else plain
