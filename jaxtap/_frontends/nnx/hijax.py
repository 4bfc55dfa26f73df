"""Lets the gradient calls differentiate an NNX module whose variables are in hijax mode.

Such a variable is a pytree leaf, and shows no array. So the call takes plain copies of the weights in place of the
module, and puts the module together again inside the function.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from flax import nnx

from jaxtap._frontends.nnx.state import Snapshot, nodes


def _variables(tree: object) -> list[Any]:
    return [node for node in nodes([tree]) if isinstance(node, nnx.Variable)]


def _has_hijax_variables(arg: object) -> bool:
    return isinstance(arg, nnx.Pytree) and any(variable.hijax for variable in _variables(arg))


class HijaxModules:
    """Those among the differentiated arguments, which `entries` name by position and filter."""

    def __init__(self, args: Sequence[Any], entries: Sequence[tuple[int, Any]], objects: Sequence[Any]) -> None:
        """`objects` are the NNX objects of the whole call, each as often as it is passed."""
        holders = Counter(id(node) for each in objects for node in nodes([each]))
        self.args = list(args)
        self._rest: dict[int, tuple[Any, Any]] = {}
        for position, kind in entries:
            if -len(args) <= position < len(args) and _has_hijax_variables(args[position]):
                graph, weights, others = nnx.split(args[position], nnx.Param if kind is None else kind, ..., graph=True)
                if any(holders[id(variable)] > 1 for variable in _variables(weights)):
                    raise ValueError(
                        f"Argument {position} shares weights in hijax mode with another argument, whose uses of them "
                        "would get no gradient. Pass the module once."
                    )
                self.args[position] = nnx.with_vars(weights, hijax=False)
                self._rest[position] = graph, others

    def merging(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """`fn` as a function of `self.args`."""

        def merged(*args: Any, **kwargs: Any) -> Any:
            whole = list(args)
            for position, (graph, others) in self._rest.items():
                whole[position] = nnx.merge(graph, args[position], others)
            snapshot = Snapshot([args[position] for position in self._rest])
            result = fn(*whole, **kwargs)
            if snapshot.changes():
                raise ValueError(
                    "The function assigns a weight in hijax mode that it is differentiated by, and the module would "
                    "not get the new value. Assign it outside the gradient call."
                )
            return result

        return merged if self._rest else fn

    def gradient(self, position: int, plain: Any) -> Any:
        return nnx.with_vars(plain, hijax=True) if position in self._rest else plain
