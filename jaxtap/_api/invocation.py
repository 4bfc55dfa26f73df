"""One call of a wrapped function: its arguments as flat arrays, and its result back from flat arrays."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from types import MethodType
from typing import Any

import jax
import numpy as np
from jax.core import Tracer

from jaxtap import _frontends
from jaxtap._errors import explain
from jaxtap._frontends.objects import Packed
from jaxtap._frontends.values import NumpyArguments, is_stateful
from jaxtap._jax import compat, jits
from jaxtap._marking import session
from jaxtap._python_state.state import PythonState
from jaxtap._trees import Template, cut, cut_sorted, hides_tracers, is_array, is_data, joined

Check = Callable[[Any], Any]  # Raises for a result that the wrapper cannot use, and else returns it.

_CONCRETE_HINT = (
    "jaxtap: it traces the function as jax.jit does, so Python control flow cannot depend on an array's value. "
    "Use jax.lax.cond or jnp.where, or pass a Python value."
)
_OPTIONS_HINT = "jaxtap: put that jit outside, as in jax.jit(jaxtap.transform(fn), compiler_options=...)."
_NEEDS_CONCRETE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)


def _is_data_or_object(leaf: Any) -> bool:
    return type(leaf) is compat.DeviceArray or is_data(leaf) or is_stateful(leaf)


def _is_result(leaf: Any) -> bool:
    """Whether a leaf of what the function returns is a result of its jaxpr. The others stay Python values."""
    if isinstance(leaf, Tracer):
        return not isinstance(jax.typeof(leaf), compat.AbstractRef)
    return isinstance(leaf, compat.TYPED_CONSTANTS) or (isinstance(leaf, jax.Array) and is_array(leaf))


def _aval(leaf: Any) -> Any:
    if type(leaf) is compat.DeviceArray and type(leaf.sharding) is not jax.sharding.NamedSharding:
        return leaf.aval  # The same as below, and quicker.
    return jax.typeof(leaf)


def _typed(values: Sequence[Any]) -> Hashable:
    """`1`, `1.0` and `True` are equal, but trace differently."""
    return tuple((type(value), value) for value in values)


def _bound_method(fn: Any) -> tuple[Any, Any, str] | None:
    """The function, the module and the name of a method, which must be looked up again while tracing to be seen."""
    # By its class alone: `jax.grad` and other decorators copy a bound method's attributes to their wrapper.
    function, owner = (fn.__func__, fn.__self__) if isinstance(fn, MethodType) else (fn, None)
    for front_end in _frontends.loaded():
        function, owner = front_end.bound_method(fn) or (function, owner)
    # `nnx.jit` and `eqx.filter_jit` bind a method by applying it partially.
    applied, args = getattr(fn, "func", None), getattr(fn, "args", ())
    if jit_behind(applied)[0] is not None and len(args) == 1 and not getattr(fn, "keywords", None):
        function, [owner] = applied, args
    if not any(each.owns_methods(owner) for each in _frontends.loaded()):
        return None
    name = getattr(function, "__name__", "")
    current = getattr(type(owner), name, object)  # An enclosing wrapper's trace may have wrapped it.
    is_that_of_its_class = inspect.unwrap(current, stop=lambda each: each is function) is function
    return (function, owner, name) if is_that_of_its_class else None


def _plain_jit(fn: Any) -> Any:
    """The `jax.jit` function behind a library's own `jit`, if both take the same arguments. Else `fn`."""
    inner = (front_end.inner_jit(fn) for front_end in _frontends.loaded())
    return next((jitted for jitted in inner if jitted is not None), fn)


def jit_behind(fn: Any) -> tuple[Any, bool]:
    """The function from `jax.jit` or `pmap` that `fn` is or calls, else `None`, and whether it takes `fn`'s arguments.

    Only then does it trace Python numbers.
    """
    for front_end in _frontends.loaded():
        if (filtered := front_end.filtered_jit(fn)) is not None:
            return filtered if compat.is_jitted(filtered) else None, False
    jitted = _plain_jit(fn)
    return (jitted, True) if compat.is_jitted(jitted) or jits.is_pmapped(jitted) else (None, False)


def static_arguments(fn: Any) -> tuple[tuple[int, ...], tuple[str, ...]]:
    """The positions and keywords of the arguments that a `jit` or `pmap` takes as a whole."""
    jitted, takes_same_arguments = jit_behind(fn)
    return jits.static_arguments(jitted) if takes_same_arguments else ((), ())


def _are_static(fn: Any, count: int, kwargs: Mapping[str, Any]) -> list[bool]:
    """For the function and each argument."""
    positions, names = static_arguments(fn)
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


def _with_own_containers(argument: Any) -> Any:
    """A copy for the function to write to. A frozen dataclass needs none, so Equinox modules keep their sharing."""

    def is_frozen(node: Any) -> bool:
        if not dataclasses.is_dataclass(node):
            return False
        is_module = any(front_end.owns_methods(node) for front_end in _frontends.loaded())
        return is_module or node.__dataclass_params__.frozen  # pyright: ignore[reportAttributeAccessIssue]

    return joined(cut(argument, lambda _: False, lambda node: is_stateful(node) or is_frozen(node)))


class Invocation:
    """A function and its arguments.

    Only the leaves in `traced` become inputs of the jaxpr. The function closes over the rest, so that it can use
    them in every way that it can without jaxtap. As under `jax.jit`, it gets its arguments in containers of its own.
    NNX objects are copied too, and `result` updates them.
    """

    def __init__(self, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        given, given_keywords, self.method = len(args), set(kwargs), None
        while isinstance(fn, functools.partial) and type(fn) is functools.partial and not _bound_method(fn):
            fn, args, kwargs = fn.func, (*fn.args, *args), {**fn.keywords, **kwargs}
        if bound := _bound_method(fn):
            fn, owner, self.method = bound
            args = (owner, *args)
        self.bound_args = len(args) - given
        self.keywords = tuple(kwargs)
        self.parts = [fn, *args, *kwargs.values()]
        self._bound_keywords = {i for i, name in enumerate(kwargs, 1 + len(args)) if name not in given_keywords}
        self.jitted, traces_numbers = jit_behind(fn)

        are_static = _are_static(fn, len(args), kwargs)
        pieces = [
            _cut_part(part, is_static=is_static, is_jitted=self.jitted is not None)
            for part, is_static in zip(self.parts, are_static, strict=True)
        ]
        self._static = {index for index, is_static in enumerate(are_static) if is_static}
        self.templates = [template for _, template in pieces]
        self.found = [leaf for leaves, _ in pieces for leaf in leaves]
        self.objects = _frontends.objects(list(filter(is_stateful, self.found)))
        self.leaves = self.found
        if self.objects.originals:
            self.leaves = [*itertools.filterfalse(is_stateful, self.found), *self.objects.leaves]
        self.python_state: PythonState | None = None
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
        if self.jitted is None or not self.objects.are_copied:
            return None
        # The key must not hold the function, or JAX's cache would never let go of it.
        is_own_key = _plain_jit(self.parts[0]) is self.jitted
        templates = [*self.templates[1 if is_own_key else 0 :], self.objects.state]
        static = tuple((each.structure, each.holes, _typed(each.static_leaves())) for each in templates)
        numbers = _typed([self.leaves[index] for index in sorted(set(range(len(self.leaves))).difference(self.traced))])
        objects = tuple(map(is_stateful, self.found)) if self.objects.originals else ()
        key = static, numbers, objects, self.method, self.keywords, self.objects.graph
        key += tuple(self.traced), tuple(self.avals)
        try:
            hash(key)
        except TypeError:
            return None
        return key

    def rebuilt(self, leaves: Sequence[Any]) -> tuple[list[Any], Sequence[Any]]:
        """The function and its arguments with other leaves, and the copies of the NNX objects among them."""
        copies = self.objects.copies(leaves[len(leaves) - len(self.objects.leaves) :])
        data, objects = iter(leaves), iter(copies)
        new = iter([next(objects if is_stateful(leaf) else data) for leaf in self.found])
        old, parts = iter(self.found), []
        for index, (part, template) in enumerate(zip(self.parts, self.templates, strict=True)):
            values, before = (list(itertools.islice(leaves, len(template.holes))) for leaves in (new, old))
            is_unchanged = all(a is b for a, b in zip(values, before, strict=True))
            is_bound = index <= self.bound_args or index in self._bound_keywords
            if not is_unchanged:
                part = template.fill(values)
            elif not is_bound and index not in self._static:
                part = _with_own_containers(part)
            parts.append(part)
        return parts, copies

    def _with_arrays(self, arrays: Sequence[Any]) -> tuple[list[Any], Sequence[Any]]:
        traced = dict(zip(self.traced, arrays, strict=True))
        return self.rebuilt([traced.get(index, leaf) for index, leaf in enumerate(self.leaves)])

    def positional(self, arrays: Sequence[Any]) -> tuple[Any, ...]:
        """The positional arguments that the wrapper was given, with traced `arrays` in them."""
        parts = self._with_arrays(arrays)[0]
        return tuple(parts[1 + self.bound_args : len(parts) - len(self.keywords)])

    @contextlib.contextmanager
    def keeping_effects(self) -> Iterator[None]:
        """Within it, a function that is not jitted changes Python objects as it would if it were not traced."""
        if self.jitted is not None:
            yield
            return
        self.python_state = PythonState(list(self.parts))
        try:
            yield
        except BaseException:
            self.python_state.restore()
            raise

    def call(self, arrays: Sequence[Any], check: Check | None = None) -> tuple[list[Any], Packed]:
        """Calls the function on traced `arrays`. Returns the arrays of its result and of its changes, and the rest."""
        if self.python_state is None:
            parts, copies = self._with_arrays(arrays)
        else:
            parts, copies = self.python_state.parts, self.objects.copies(self.objects.leaves)
        numpy_arguments = (leaf for leaf in self.leaves if isinstance(leaf, np.ndarray))
        session.sessions()[-1].state(NumpyArguments).update((id(leaf), leaf) for leaf in numpy_arguments)

        def call() -> tuple[Any, _frontends.Assignments, list[Any]]:
            with self._lending(copies), _frontends.deferring() as assignments:
                results = [self._apply(parts)]  # No variable holds it, which would count as keeping it.
            kept = [] if self.python_state is None else self.python_state.kept([results, assignments], copies)
            return check(results[0]) if check else results[0], assignments, kept

        outputs, packed = self.objects.run(copies, call, _is_result)
        if hiding := [leaf for leaf in packed.template.leaves if hides_tracers(leaf)]:
            raise TypeError(
                f"The function returns arrays in a {type(hiding[0]).__name__}, which is no pytree, so they cannot "
                "leave jaxtap's trace. Return them in a dict, or register the class with jax.tree_util."
            )
        return outputs, packed

    @contextlib.contextmanager
    def _lending(self, copies: Sequence[Any]) -> Iterator[None]:
        """Where the function runs on the user's own containers, these hold the copies of NNX objects meanwhile."""
        if self.python_state is None:
            yield
            return
        with self.python_state.lending(self.objects.originals, copies), self.python_state.noting_tracers():
            yield

    def _apply(self, parts: Sequence[Any]) -> Any:
        for front_end in _frontends.loaded():
            front_end.adopt(parts)
        fn, *args = parts[: len(parts) - len(self.keywords)]
        kwargs = dict(zip(self.keywords, parts[len(args) + 1 :], strict=True))
        try:
            # On the class, since the instance may hold this very wrapper under the method's name.
            return (getattr(type(args[0]), self.method) if self.method else fn)(*args, **kwargs)
        except _NEEDS_CONCRETE as error:
            explain(error, _CONCRETE_HINT)
            raise
        except ValueError as error:
            if "compiler_options" in str(error):
                explain(error, _OPTIONS_HINT)
            raise

    def result(self, arrays: Sequence[Any], packed: Packed) -> Any:
        """What the function returned. Its changes to NNX, Keras and Python objects take effect now."""
        result, assignments, kept = self.objects.unpack(arrays, packed)
        for assign, value in assignments:
            assign(value)
        if self.python_state is not None:
            self.python_state.fill(kept)
        return result
