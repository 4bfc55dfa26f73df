"""Keras, on its JAX backend.

`Layer.__call__` casts the arguments, builds the layer and finds the masks. Then it hands over to `Operation.__call__`,
which is wrapped while any thread traces. A layer is so seen however it was reached, and its weights exist by then.

`stateless_call`, which `fit` uses, goes to the model's `call` directly and opens no scope. That is a site too, since
the model may use weights itself. But as in Keras's own scopes, its name is not in the paths of its layers.

A user's `compute_loss`, or a method that they have added, opens no scope either. It is a site only for the weights that
it uses. A property, or a method that was looked up before tracing, runs unwrapped. But it must still ask a variable for
its `value`, and each such read becomes a site of that kind.
"""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.core import Tracer
from keras import Layer, Model, Operation
from keras.src.backend import name_scope
from keras.src.backend.common.keras_tensor import any_symbolic_tensors
from keras.src.backend.common.stateless_scope import get_stateless_scope
from keras.src.backend.common.symbolic_scope import in_symbolic_scope
from keras.src.backend.common.variables import Variable
from keras.src.optimizers.base_optimizer import BaseOptimizer

from jaxtap._frontends import keras_masks, keras_state
from jaxtap._frontends.attributes import nested, subclasses
from jaxtap._frontends.observe import Assignments, FrontEnd, joined_keys, observe
from jaxtap._frontends.values import is_stateful
from jaxtap._frontends.whole_models import (
    is_gated_by_a_method,
    running_whole_model,
    wants_weight_adjoints,
    whole_model_call,
    with_own_arrays,
    with_weights,
)
from jaxtap._jax import compat
from jaxtap._jax.replacing import Replacements, Shared
from jaxtap._marking.labels import Address, OptimizerName
from jaxtap._marking.session import Session, sessions

_CALLS = ("call", "quantized_call")
_LOSSES = compat.code_of(Layer.losses.fget)


def _is_observed(operation: object) -> bool:
    """Keras can also make its layers NNX modules, which that front end names."""
    return bool(sessions()) and isinstance(operation, Layer) and not is_stateful(operation)


def _running_layers() -> list[Layer]:
    return [call.module for call in sessions()[-1].running if isinstance(call.module, Layer)]


def _array(variable: Variable) -> Any:
    """As `variable.value`, before the cast of mixed precision."""
    scope = get_stateless_scope()
    array = None if scope is None else scope.get_current_value(variable)
    return variable._value if array is None else array


def _methods(cls: type) -> Iterator[tuple[str, Callable[..., Any]]]:
    """The functions that a class defines or mixes in."""
    for owner in cls.__mro__:
        if owner is cls or not (issubclass(owner, Layer) or owner in Layer.__mro__):
            for name, value in list(vars(owner).items()):
                if inspect.isfunction(value) and inspect.getattr_static(cls, name) is value:
                    yield name, value


def _is_added(name: str, method: Callable[..., Any]) -> bool:
    """Whether a method is the user's way into the model, and not a step of Keras's such as `build` or `train_step`."""
    is_from_keras = (method.__module__ or "").startswith("keras.")
    is_step = hasattr(Model, name) and name != "compute_loss"
    return not (is_from_keras or name.startswith("__") or is_step)


def _reading_method() -> tuple[Layer, str] | None:
    """The innermost running method of a layer that is the user's or a `call`. A regularizer is outside the model."""
    frame = sys._getframe(1)
    while frame is not None and frame.f_code is not _LOSSES:
        code, package = frame.f_code, frame.f_globals.get("__name__", "").partition(".")[0]
        may_be_one = package not in ("jax", "jaxtap", "keras") or code.co_name in _CALLS
        layer = frame.f_locals.get(code.co_varnames[0]) if may_be_one and code.co_argcount else None
        owners = [cls.__qualname__ for cls in type(layer).__mro__]
        if isinstance(layer, Layer) and code.co_qualname.rpartition(".")[0] in owners:
            return layer, code.co_name
        frame = frame.f_back
    return None


def _gated_for_reader(variable: Variable) -> Any:
    """An alias of a differentiated weight, if a method reads it that has no call. Otherwise `None`."""
    array = _array(variable) if wants_weight_adjoints() and variable.trainable else None
    reader = _reading_method() if isinstance(array, Tracer) and not is_gated_by_a_method(array) else None
    if reader is None:
        return None
    layer, method = reader
    call = whole_model_call(f"{layer.name}.{method}", type(layer))
    assert call is not None
    paths = (joined_keys(path) for path, each in _variables_below(layer) if each is variable)
    alias = with_own_arrays(call, array)
    with running_whole_model(call, {}, {next(paths, variable.path): alias}, {}, are_aliases=True):
        return alias


def _seeing_reads(value: Any) -> property:
    def read(variable: Variable) -> Any:
        alias = _gated_for_reader(variable)
        return value.fget(variable) if alias is None else variable._maybe_autocast(alias)

    return value.getter(read)


def _by_name(items: list[Any]) -> dict[str, Any]:
    """Layers or variables, each once. Keras lets several have one name, and the later ones are then numbered."""
    named: dict[str, Any] = {}
    for item in {id(item): item for item in items}.values():
        name, number = item.name, 0
        while name in named:
            number += 1
            name = f"{item.name}#{number}"
        named[name] = item
    return named


def _own_variables(layer: Layer) -> dict[str, Variable]:
    return _by_name([*layer._trainable_variables, *layer._non_trainable_variables])


def _variables_below(layer: Layer) -> Iterator[tuple[Address, Variable]]:
    """Those of a layer and of all within it, each by its shortest path."""
    queue: list[tuple[Address, Layer]] = [((), layer)]
    seen = {id(layer)}
    for path, holder in queue:
        for name, item in _by_name([*_own_variables(holder).values(), *holder._layers]).items():
            if id(item) in seen:
                continue
            seen.add(id(item))
            if isinstance(item, Layer):
                queue.append(((*path, name), item))
            else:
                yield (*path, name), item


def _naming_scopes(initialize: Callable[..., None]) -> Callable[..., None]:
    def initialize_scope(scope: Any, name: str, **kwargs: Any) -> None:
        initialize(scope, name, **kwargs)
        if _is_observed(scope.caller):  # The layer's label takes its place.
            scope._jax_name_scope = contextlib.nullcontext()
        elif sessions() and isinstance(scope.caller, BaseOptimizer):
            scope._jax_name_scope = jax.named_scope(OptimizerName(name))

    return initialize_scope


class _Keras(FrontEnd):
    base = Layer

    def __init__(self) -> None:
        self._wrapped = Shared(self._wrapping)

    def intercepting(self) -> contextlib.AbstractContextManager[None]:
        return self._wrapped

    @contextlib.contextmanager
    def _wrapping(self) -> Iterator[None]:
        with Replacements() as replacements:
            replacements.replace(name_scope, "__init__", _naming_scopes(name_scope.__init__))
            replacements.replace(Variable, "value", _seeing_reads(Variable.value))
            replacements.replace(Operation, "__call__", self._observing(Operation.__call__, is_direct=False))
            for cls in (Layer, *subclasses(Layer)):
                for name, method in _methods(cls):
                    if name in _CALLS:
                        replacements.replace(cls, name, self._observing(method, is_direct=True))
                    elif _is_added(name, method):
                        replacements.replace(cls, name, self._giving_weights(name, method))
            keras_masks.share_with_aliases(replacements)
            yield

    def _observing(self, method: Callable[..., Any], *, is_direct: bool) -> Callable[..., Any]:
        @functools.wraps(method)
        def wrapper(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
            run = functools.partial(method, layer)
            if not _is_observed(layer) or in_symbolic_scope() or any_symbolic_tensors(args, kwargs):
                return run(*args, **kwargs)
            running = _running_layers()
            # Within a layer, a direct `call` is part of that layer. So is the layer itself, as in Keras's scopes.
            if running and (is_direct or running[-1] is layer):
                return run(*args, **kwargs)
            return observe(self, layer, "__call__", layer.call, run, args, kwargs, is_beside=is_direct)

        return wrapper

    def _giving_weights(self, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def wrapper(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
            # A constructor may call a method before that of `Layer` has run.
            if not _is_observed(layer) or not hasattr(layer, "_layers") or in_symbolic_scope():
                return method(layer, *args, **kwargs)
            return with_weights(self, layer, f"{layer.name}.{name}", functools.partial(method, layer, *args, **kwargs))

        return wrapper

    def owns_methods(self, value: object) -> bool:
        return isinstance(value, Layer) and not is_stateful(value)

    def deferring(self, assignments: Assignments) -> contextlib.AbstractContextManager[None]:
        return keras_state.deferring(assignments)

    def address(self, module: Layer, session: Session) -> Address:
        return (module.name,)

    def weights(self, module: Layer) -> dict[str, Any]:
        return {name: _array(variable) for name, variable in _own_variables(module).items() if variable.trainable}

    def possible_weights(self, module: Layer) -> dict[str, Any]:
        return {joined_keys(path): _array(each) for path, each in _variables_below(module) if each.trainable}

    def other_variables(self, module: Layer) -> dict[str, Any]:
        return {joined_keys(path): _array(each) for path, each in _variables_below(module) if not each.trainable}

    def variables(self, module: Layer) -> Any:
        return nested((path, _array(variable)) for path, variable in _variables_below(module))


FRONT_END = _Keras()
