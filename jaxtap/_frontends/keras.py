"""Keras, on its JAX backend.

`Layer.__call__` casts the arguments, builds the layer and finds the masks. Then it hands over to `Operation.__call__`,
which is wrapped while any thread traces. A layer is so seen however it was reached, and its weights exist by then.

`stateless_call`, which `fit` uses, goes to the model's `call` directly and opens no scope. That is a site too, since
the model may use weights itself. But as in Keras's own scopes, its name is not in the paths of its layers.

A method that a user has added, such as `encode`, opens no scope either. It is a site only for the weights that it uses.
"""

import contextlib
import functools
import inspect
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
from jaxtap._frontends.whole_models import running_whole_model, whole_model_call
from jaxtap._jax.replacing import Replacements, Shared
from jaxtap._marking.labels import Address, OptimizerName
from jaxtap._marking.session import Session, sessions

_CALLS = ("call", "quantized_call")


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


def _without_donated(arrays: dict[str, Any]) -> dict[str, Any]:
    """A training loop may have donated the arrays of the variables, and pass their successors as arguments."""
    return {path: each for path, each in arrays.items() if not _is_deleted(each)}


def _is_deleted(array: Any) -> bool:
    return isinstance(array, jax.Array) and not isinstance(array, Tracer) and array.is_deleted()


def _methods(cls: type) -> Iterator[tuple[str, Callable[..., Any]]]:
    """The functions that a class defines or mixes in."""
    for owner in cls.__mro__:
        if owner is cls or not (issubclass(owner, Layer) or owner in Layer.__mro__):
            for name, value in list(vars(owner).items()):
                if inspect.isfunction(value) and inspect.getattr_static(cls, name) is value:
                    yield name, value


def _is_added(name: str, method: Callable[..., Any]) -> bool:
    """Whether a method is the user's own idea, and not one that Keras calls, such as `build` or `train_step`."""
    is_from_keras = (method.__module__ or "").startswith("keras.")
    return not (is_from_keras or name.startswith("__") or hasattr(Model, name))


class _RunningMethods(list[tuple[int, int]]):
    """For each added method that is running, the identities of its layer and of its `StatelessScope`."""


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
            running, identities = sessions()[-1].state(_RunningMethods), (id(layer), id(get_stateless_scope()))
            is_helper = identities in running
            call = None if is_helper else whole_model_call(f"{layer.name}.{name}", type(layer))
            if call is None:
                return method(layer, *args, **kwargs)
            weights, others = map(_without_donated, (self.possible_weights(layer), self.other_variables(layer)))
            running.append(identities)
            try:
                with running_whole_model(call, {}, weights, others, are_aliases=False):
                    return method(layer, *args, **kwargs)
            finally:
                running.pop()

        return wrapper

    def bound_method(self, fn: Any) -> tuple[Any, Any] | None:
        """Hides the layer of a method that is not to be looked up again, as after `model.step = watch(model.step)`."""
        if not (inspect.ismethod(fn) and self.owns_methods(fn.__self__)):
            return None
        name = getattr(fn, "__name__", "")
        is_wrapped = name in _CALLS or _is_added(name, fn)
        return None if is_wrapped and name not in vars(fn.__self__) else (fn, None)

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
