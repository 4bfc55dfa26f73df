"""`grad_with_taps` and `value_and_grad_with_taps`: jaxtap differentiates, so every site gets an adjoint."""

from __future__ import annotations

import functools
import numbers
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxtap._api.capturing import Capture
from jaxtap._api.differentiation import Differentiation
from jaxtap._api.headroom import with_headroom
from jaxtap._api.invocation import Invocation
from jaxtap._api.running import Marked, run
from jaxtap._api.wrapping import wraps
from jaxtap._frontends.values import is_stateful
from jaxtap._lowering.loop_steps import MaxSteps, Steps
from jaxtap._lowering.query import DEFAULT_MAX_BYTES, Query
from jaxtap._lowering.values import Reduce
from jaxtap._marking.session import Needs
from jaxtap._sites.selection import Where
from jaxtap._taps.taps import Taps
from jaxtap._trees import flatten, is_array, is_inexact, is_number

if TYPE_CHECKING:
    from flax import nnx

    from jaxtap._frontends.nnx.hijax import HijaxModules

    Argnums = int | nnx.DiffState | Sequence[int | nnx.DiffState]


class _Argument(NamedTuple):
    """One that is differentiated."""

    argnum: int
    filter: Any  # That of an `nnx.DiffState`, or `None`.


class _Leaf:
    """Stands for one of an invocation's leaves."""

    def __init__(self, index: int) -> None:
        self.index = index


def _as_jax_passes_them(args: Sequence[Any], entries: Sequence[_Argument]) -> list[Any]:
    """`jax.grad` sorts the dicts in the arguments that it differentiates, and a loss may iterate over one."""
    indices = [entry.argnum for entry in entries]
    return [
        jax.tree.map(lambda leaf: leaf, arg, is_leaf=is_stateful) if {index, index - len(args)} & {*indices} else arg
        for index, arg in enumerate(args)
    ]


def _gradient_trees(invocation: Invocation, entries: Sequence[_Argument], count: int) -> list[Any]:
    """Each differentiated argument as its gradient will be, with a `_Leaf` in place of each array."""
    parts, _ = invocation.rebuilt([_Leaf(index) for index in range(len(invocation.leaves))])
    trees = []
    for entry in entries:
        argnum, kind = entry.argnum, entry.filter
        if not -count <= argnum < count:
            raise TypeError(f"argnums={argnum} needs more than the {count} positional arguments that were given.")
        argument = parts[1 + invocation.bound_args + argnum % count]
        state_of = functools.partial(invocation.objects.differentiable_state, kind=kind)
        argument = jax.tree.map(state_of, argument, is_leaf=is_stateful)
        trees.append(_without_constants(argument, invocation.leaves))
    return trees


def _without_constants(argument: Any, values: Sequence[Any]) -> Any:
    """In an argument that mixes arrays with settings, as an Equinox module does, only inexact arrays count."""
    leaves = [values[leaf.index] if isinstance(leaf, _Leaf) else leaf for leaf in flatten(argument)[0]]
    if all(is_array(leaf) or (is_number(leaf) and not isinstance(leaf, bool)) for leaf in leaves):
        return argument
    if not any(map(is_array, leaves)):
        raise TypeError(f"Cannot differentiate with respect to {leaves[0]!r}: it is no array. Check `argnums`.")

    def is_variable(leaf: Any) -> bool:
        return isinstance(leaf, _Leaf) and is_array(values[leaf.index]) and is_inexact(jax.typeof(values[leaf.index]))

    return jax.tree.map(lambda leaf: leaf if is_variable(leaf) else None, argument)


def _checked(result: Any, has_aux: bool) -> Any:
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError(f"With has_aux=True the function must return (loss, aux), and it returned {_kind(result)}.")
    loss: Any = result[0] if has_aux else result
    if (
        not (is_array(loss) or is_number(loss))
        or jnp.shape(loss)
        or not jnp.issubdtype(jnp.result_type(loss), jnp.floating)
    ):
        raise TypeError(
            f"A gradient needs a real scalar loss, and the function returned {_kind(loss)}. Sum or average it, "
            "pass has_aux=True if it is (loss, aux), or use jaxtap.transform(jax.jacobian(fn))."
        )
    return (jnp.asarray(loss), result[1]) if has_aux else jnp.asarray(loss)


def _kind(value: Any) -> str:
    if is_array(value):
        return f"an array of shape {value.shape} and dtype {value.dtype}"
    return f"a {type(value).__name__}"


def _checked_argnum(entry: Any) -> _Argument:
    nnx = sys.modules.get("flax.nnx")
    if nnx is not None and isinstance(entry, nnx.DiffState):
        return _Argument(entry.argnum, entry.filter)
    if isinstance(entry, bool) or not isinstance(entry, numbers.Integral):
        raise TypeError(f"`argnums` must be integers or nnx.DiffState, and has {entry!r}.")
    return _Argument(int(entry), None)


def _hijax_modules(invocation: Invocation, args: Sequence[Any], entries: Sequence[_Argument]) -> HijaxModules | None:
    if not invocation.objects.has_hijax_variables:
        return None
    from jaxtap._frontends.nnx.hijax import HijaxModules  # It imports NNX.

    return HijaxModules(args, entries, invocation.objects.originals)


class _Gradient(Capture):
    def __init__(self, query: Query, invocation: Invocation, variables: Sequence[int], has_aux: bool) -> None:
        super().__init__(query)
        positions = {index: position for position, index in enumerate(invocation.traced)}
        self.wrt, self.has_aux = tuple(positions[index] for index in variables), has_aux
        self.needs |= Needs(derivatives=True)
        self.leaves_dead_code |= bool(query.selection.matchers)  # From the probes of sites that are not selected.
        self.details = self.wrt, has_aux, query.attributes

    @with_headroom
    def mark(self, invocation: Invocation) -> Marked:
        loss = functools.partial(invocation.call, check=functools.partial(_checked, has_aux=self.has_aux))
        return Differentiation(invocation, loss, self.wrt, self.query, self.needs).marked()

    def can_use(self, marked: Marked) -> bool:
        """Only the sites that its first selection could match were put on the backward path."""
        assert marked.probing is not None
        if marked.probing.has_given_up:  # Another selection may fare better.
            return marked.probing.selection is self.query.selection
        selected = self.query.selection.matching(marked.survey.sites)
        slots = {(node.call, slot) for node in selected for slot in node.values if self.query.wants_adjoint(slot)}
        return marked.probing.passed_over.isdisjoint(slots)


def _with_gradient(fn: Any, argnums: Argnums, has_aux: bool, query: Query) -> Callable[..., tuple[Any, Taps]]:
    is_single = not isinstance(argnums, Iterable)
    entries = tuple(map(_checked_argnum, argnums if isinstance(argnums, Iterable) else (argnums,)))

    def tapped(*args: Any, **kwargs: Any) -> tuple[Any, Taps]:
        invocation = Invocation(fn, _as_jax_passes_them(args, entries), kwargs)
        hijax = _hijax_modules(invocation, args, entries)
        if hijax is not None:
            invocation = Invocation(hijax.merging(fn), _as_jax_passes_them(hijax.args, entries), kwargs)
        trees = _gradient_trees(invocation, entries, len(args))
        variables = sorted({leaf.index for leaf in jax.tree.leaves(trees)})
        invocation.also_trace(variables)
        value, gradients, taps = run(_Gradient(query, invocation, variables, has_aux), invocation)
        by_index = dict(zip(variables, gradients, strict=True))
        trees = jax.tree.map(lambda leaf: by_index[leaf.index], trees)
        if hijax is not None:
            trees = [hijax.gradient(entry.argnum, tree) for entry, tree in zip(entries, trees, strict=True)]
        return (value, trees[0] if is_single else tuple(trees)), taps

    return tapped


def value_and_grad_with_taps(
    fn: Callable[..., Any],
    argnums: Argnums = 0,
    has_aux: bool = False,
    *,
    where: Where = None,
    capture: str | Sequence[str] | None = None,
    reduce: Reduce = None,
    max_steps: MaxSteps = None,
    max_bytes: float | None = DEFAULT_MAX_BYTES,
    steps: Steps = None,
) -> Callable[..., tuple[Any, Taps]]:
    """Like `jax.value_and_grad`, and also returns the values inside `fn` and their adjoints.

    Args:
        fn: A function that returns a real scalar, or with `has_aux` a pair of that and anything.
        argnums: As for `grad_with_taps`.
        has_aux: As for `jax.value_and_grad`.
        where: As for `transform`.
        capture: As for `transform`.
        reduce: As for `transform`.
        max_steps: As for `transform`.
        max_bytes: As for `transform`.
        steps: As for `transform`.

    Returns:
        A function that returns what `jax.value_and_grad(fn)` returns, and a `Taps`.

    Raises:
        TypeError: At the call, if the loss is not a real scalar.

    Example:
        >>> import jaxtap
        >>> (value, grad), taps = jaxtap.value_and_grad_with_taps(lambda x: jaxtap.tap(3 * x, "y") ** 2)(1.0)
        >>> float(value), float(grad), float(taps.adjoints["y"])
        (9.0, 18.0, 6.0)
    """
    query = Query.checked(where, capture, reduce, max_steps, max_bytes, steps)
    return wraps(fn, "value_and_grad_with_taps")(_with_gradient(fn, argnums, has_aux, query))


def grad_with_taps(
    fn: Callable[..., Any],
    argnums: Argnums = 0,
    has_aux: bool = False,
    *,
    where: Where = None,
    capture: str | Sequence[str] | None = None,
    reduce: Reduce = None,
    max_steps: MaxSteps = None,
    max_bytes: float | None = DEFAULT_MAX_BYTES,
    steps: Steps = None,
) -> Callable[..., tuple[Any, Taps]]:
    """Like `jax.grad`, and also returns the values inside `fn` and their adjoints.

    Every selected site gets an adjoint, frozen layers included. It is zero where the loss does not depend on it.

    Args:
        fn: A function that returns a real scalar, or with `has_aux` a pair of that and anything.
        argnums: Which arguments to differentiate. For an NNX module the gradient is that of `nnx.grad`, and
            `nnx.DiffState` works as it does there.
        has_aux: As for `jax.grad`.
        where: As for `transform`.
        capture: As for `transform`.
        reduce: As for `transform`.
        max_steps: As for `transform`.
        max_bytes: As for `transform`.
        steps: As for `transform`.

    Returns:
        A function that returns what `jax.grad(fn)` returns, and a `Taps`.

    Raises:
        TypeError: At the call, if the loss is not a real scalar.

    Example:
        >>> import jaxtap
        >>> grad, taps = jaxtap.grad_with_taps(lambda x: jaxtap.tap(3 * x, "y") ** 2)(1.0)
        >>> float(grad), float(taps.adjoints["y"])
        (18.0, 6.0)
    """
    with_value = _with_gradient(
        fn, argnums, has_aux, Query.checked(where, capture, reduce, max_steps, max_bytes, steps)
    )

    @wraps(fn, "grad_with_taps")
    def tapped(*args: Any, **kwargs: Any) -> tuple[Any, Taps]:
        (value, gradients), taps = with_value(*args, **kwargs)
        return ((gradients, value[1]) if has_aux else gradients), taps

    return tapped
