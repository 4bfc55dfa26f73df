"""One call of a wrapped function: its arguments as flat arrays, and its result back from flat arrays."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
from flax import nnx
from flax.errors import TraceContextError
from jax.core import Tracer

from jaxtap import _frontends
from jaxtap._errors import explain
from jaxtap._frontends import keras_state
from jaxtap._frontends.nnx import state as nnx_state
from jaxtap._frontends.values import is_stateful
from jaxtap._jax import compat
from jaxtap._trees import Template, cut, cut_sorted, hides_tracers, is_array, is_number

Check = Callable[[Any], Any]  # Raises for a result that the wrapper cannot use, and else returns it.

_CONCRETE_HINT = (
    "jaxtap: it traces the function as jax.jit does, so Python control flow cannot depend on an array's value. "
    "Use jax.lax.cond or jnp.where, or pass a Python value."
)
_NEEDS_CONCRETE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)


def _is_data(leaf: Any) -> bool:
    return is_array(leaf) or is_number(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)


def _is_data_or_object(leaf: Any) -> bool:
    return type(leaf) is compat.DeviceArray or _is_data(leaf) or is_stateful(leaf)


def _is_result(leaf: Any) -> bool:
    """Whether a leaf of what the function returns is a result of its jaxpr. The others stay Python values."""
    if isinstance(leaf, Tracer):
        return not isinstance(jax.typeof(leaf), compat.AbstractRef)
    return isinstance(leaf, jax.Array) and is_array(leaf)


def _aval(leaf: Any) -> Any:
    if type(leaf) is compat.DeviceArray and type(leaf.sharding) is not jax.sharding.NamedSharding:
        return leaf.aval  # The same as below, and quicker.
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return jax.make_jaxpr(lambda value: value)(leaf).in_avals[0]
    return jax.typeof(leaf)


def _typed(values: Sequence[Any]) -> Hashable:
    """`1`, `1.0` and `True` are equal, but trace differently."""
    return tuple((type(value), value) for value in values)


def _bound_method(fn: Any) -> tuple[Any, Any, str] | None:
    """The function, the module and the name of a method, which must be looked up again while tracing to be seen."""
    function, owner = getattr(fn, "__func__", fn), getattr(fn, "__self__", None)
    # `nnx.jit` and `eqx.filter_jit` bind a method by applying it partially.
    if _jit_behind(getattr(fn, "func", None))[0] is not None and len(getattr(fn, "args", ())) == 1 and not fn.keywords:
        function, [owner] = fn.func, fn.args
    if not any(each.owns_methods(owner) for each in _frontends.loaded()):
        return None
    name = getattr(function, "__name__", "")
    is_that_of_its_class = inspect.unwrap(getattr(type(owner), name, object)) is inspect.unwrap(function)
    return (function, owner, name) if is_that_of_its_class else None


def _jit_behind(fn: Any) -> tuple[Any, bool]:
    """The function from `jax.jit` that `fn` is or calls, else `None`, and whether it traces Python numbers."""
    for front_end in _frontends.loaded():
        if (filtered := front_end.filtered_jit(fn)) is not None:
            return filtered if compat.is_jitted(filtered) else None, False
    jitted = nnx_state.without_nnx_jit(fn)
    return (jitted, True) if compat.is_jitted(jitted) else (None, False)


def _are_static(jitted: Any, count: int, kwargs: Mapping[str, Any]) -> list[bool]:
    """For the function and each argument, whether `jit` takes it as a whole."""
    positions, names = ((), ()) if jitted is None else compat.static_arguments(jitted)
    return [
        False,
        *(i in positions or i - count in positions for i in range(count)),
        *(name in names for name in kwargs),
    ]


def _cut_part(part: Any, *, is_static: bool, is_jitted: bool) -> tuple[list[Any], Template]:
    if is_static:
        return cut(part, lambda _: False, lambda _: True)
    cutter = cut_sorted if is_jitted else cut  # A `jit` would sort the keys anyway.
    return cutter(part, _is_data_or_object, is_stateful)


class Invocation:
    """A function and its arguments.

    Only the leaves in `traced` become inputs of the jaxpr. The function closes over the rest, so that it can use
    them in every way that it can without jaxtap. NNX objects are always copied, and `result` updates them.
    """

    def __init__(self, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        given, self.method = len(args), None
        while isinstance(fn, functools.partial) and type(fn) is functools.partial and not _bound_method(fn):
            fn, args, kwargs = fn.func, (*fn.args, *args), {**fn.keywords, **kwargs}
        if bound := _bound_method(fn):
            fn, owner, self.method = bound
            args = (owner, *args)
        self.bound_args = len(args) - given
        self.keywords = tuple(kwargs)
        self.parts = [fn, *args, *kwargs.values()]
        self.jitted, traces_numbers = _jit_behind(fn)

        are_static = _are_static(self.jitted if traces_numbers else None, len(args), kwargs)
        pieces = [
            _cut_part(part, is_static=is_static, is_jitted=self.jitted is not None)
            for part, is_static in zip(self.parts, are_static, strict=True)
        ]
        self.templates = [template for _, template in pieces]
        self.found = [leaf for leaves, _ in pieces for leaf in leaves]
        self.objects = list(filter(is_stateful, self.found))
        # Hijax variables under a transformation cannot be split. They, and those that hold refs, change in place.
        can_split = bool(self.objects) and not any(isinstance(node, Tracer) for node in nnx_state.nodes(self.objects))
        self.graph, state = nnx.split(self.objects, graph=True) if can_split else (None, None)
        state_leaves, self.state = cut(state, _is_data)
        has_refs = any(isinstance(leaf, jax.Ref) for leaf in self.state.leaves)
        self.copies_objects = not self.objects or (can_split and not has_refs)
        # A plain variable comes apart into its value, so one that is left whole is in hijax mode.
        self.has_hijax_variables = any(map(is_stateful, self.state.leaves)) if can_split else bool(self.objects)

        self.leaves = [*itertools.filterfalse(is_stateful, self.found), *state_leaves] if self.objects else self.found
        if self.jitted is None:
            self.traced = [index for index, leaf in enumerate(self.leaves) if isinstance(leaf, jax.ShapeDtypeStruct)]
        elif traces_numbers:
            self.traced = list(range(len(self.leaves)))
        else:
            self.traced = [index for index, leaf in enumerate(self.leaves) if hasattr(leaf, "dtype")]

    def also_trace(self, indices: Sequence[int]) -> None:
        self.traced = sorted({*self.traced, *indices})

    @property
    def arrays(self) -> list[Any]:
        return [self.leaves[index] for index in self.traced]

    @property
    def avals(self) -> list[Any]:
        return list(map(_aval, self.arrays))

    def key(self) -> Hashable | None:
        """What the trace of a jitted function depends on, beside that function. `None` for any other."""
        if self.jitted is None or not self.copies_objects:
            return None
        # The key must not hold the function, or JAX's cache would never let go of it.
        is_own_key = nnx_state.without_nnx_jit(self.parts[0]) is self.jitted
        templates = [*self.templates[1 if is_own_key else 0 :], self.state]
        static = tuple((each.structure, each.holes, _typed(each.static_leaves())) for each in templates)
        numbers = _typed([self.leaves[index] for index in sorted(set(range(len(self.leaves))).difference(self.traced))])
        objects = tuple(map(is_stateful, self.found)) if self.objects else ()
        key = static, numbers, objects, self.method, self.keywords, self.graph, tuple(self.traced), tuple(self.avals)
        try:
            hash(key)
        except TypeError:
            return None
        return key

    def rebuilt(self, leaves: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The function and its arguments with other leaves, and the copies of the NNX objects among them."""
        data, copies = iter(leaves), self.objects
        if self.graph is not None and self.copies_objects:
            copies = nnx.merge(self.graph, self.state.fill(leaves[len(leaves) - len(self.state.holes) :]), copy=True)
        objects = iter(copies)
        new = iter([next(objects if is_stateful(leaf) else data) for leaf in self.found])
        old, parts = iter(self.found), []
        for part, template in zip(self.parts, self.templates, strict=True):
            values, before = (list(itertools.islice(leaves, len(template.holes))) for leaves in (new, old))
            is_unchanged = all(a is b for a, b in zip(values, before, strict=True))
            parts.append(part if is_unchanged else template.fill(values))
        return parts, copies

    def _with_arrays(self, arrays: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        traced = dict(zip(self.traced, arrays, strict=True))
        return self.rebuilt([traced.get(index, leaf) for index, leaf in enumerate(self.leaves)])

    def positional(self, arrays: Sequence[Any]) -> tuple[Any, ...]:
        """The positional arguments that the wrapper was given, with traced `arrays` in them."""
        parts = self._with_arrays(arrays)[0]
        return tuple(parts[1 + self.bound_args : len(parts) - len(self.keywords)])

    def call(self, arrays: Sequence[Any], check: Check | None) -> tuple[list[Any], nnx_state.Packed]:
        """Calls the function on traced `arrays`. Returns the arrays of its result and of its changes, and the rest."""
        parts, copies = self._with_arrays(arrays)
        for front_end in _frontends.loaded():
            front_end.adopt(parts)
        snapshot = nnx_state.Snapshot(copies if self.copies_objects else [])
        fn, *args = parts[: len(parts) - len(self.keywords)]
        kwargs = dict(zip(self.keywords, parts[len(args) + 1 :], strict=True))
        try:
            with keras_state.deferring() as assignments:
                result = getattr(args[0], self.method)(*args[1:], **kwargs) if self.method else fn(*args, **kwargs)
        except TraceContextError as error:
            if not snapshot.was_changing(error):
                explain(error, nnx_state.CLOSURE_HINT)
            raise
        except _NEEDS_CONCRETE as error:
            explain(error, _CONCRETE_HINT)
            raise
        except ValueError as error:
            if "compiler_options" in str(error):
                explain(
                    error, "jaxtap: put that jit outside, as in jax.jit(jaxtap.transform(fn), compiler_options=...)."
                )
            raise
        result = check(result) if check else result
        outputs, packed = nnx_state.pack((result, snapshot.changes(), assignments), snapshot.nodes, _is_result)
        if hiding := [leaf for leaf in packed.template.leaves if hides_tracers(leaf)]:
            raise TypeError(
                f"The function returns arrays in a {type(hiding[0]).__name__}, which is no pytree, so they cannot "
                "leave jaxtap's trace. Return them in a dict, or register the class with jax.tree_util."
            )
        return outputs, packed

    def result(self, arrays: Sequence[Any], packed: nnx_state.Packed) -> Any:
        """What the function returned. Its changes to NNX objects and Keras variables take effect now."""
        nnx_state.consume_static_cache()
        originals = nnx_state.nodes(self.objects if self.copies_objects else [])
        result, changes, assignments = packed.unpack(arrays, originals)
        nnx_state.apply_changes(originals, changes)
        for assign, value in assignments:
            assign(value)
        return result
