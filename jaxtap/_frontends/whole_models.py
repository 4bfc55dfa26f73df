"""The weights that a model's code uses outside every module's call, as Haiku's transformed function does here:

    def forward(tokens):
        embed = hk.Embed(5, 3)
        return embed(tokens) @ embed.embeddings.T, hk.get_parameter("log_std", ...)

Such a function gets a call that has weights and nothing else, and is a site only if it has any. Its result is out of
reach, and may hold a weight. So it runs on aliases of the weights, and their gate outlasts the call.

A method that is no site gets such a call too: a property, a Keras model's `encode`, or the `setup` of a module from
Linen's `bind`. It reads the module's own arrays, so there are no aliases, and the gate ends with the method.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.core import Tracer

from jaxtap._frontends.observe import FrontEnd, floats
from jaxtap._frontends.values import can_alias, new_alias, request
from jaxtap._marking import session
from jaxtap._marking.labels import Call
from jaxtap._marking.weights import Opening


class _GatedByMethods(list[set[int]]):
    """For each method that is running in `with_weights`, the identities of the arrays that it has."""


def whole_model_call(name: str, module_type: type | None = None) -> Call | None:
    """`None` if no weights are wanted, or if a module around this call has them."""
    sessions = session.listening()
    if not sessions or not sessions[-1].needs.weights or sessions[-1].running:
        return None
    session.begin_marking()
    return Call("module", name, module_type=module_type, is_beside=True, is_whole_model=True)


def wants_weight_adjoints() -> bool:
    """Whether a gradient may pass through the code that is running, and no module around it has the weights."""
    sessions = session.listening()
    if not sessions or not sessions[-1].needs.weights or sessions[-1].running:
        return False
    return sessions[-1].needs.derivatives or session.is_differentiating()


def with_own_arrays(call: Call, weights: Any) -> Any:
    """The weights for the function to run on."""
    is_probed = session.listening()[-1].needs.derivatives

    def own(leaf: Any) -> Any:
        may_have_adjoint = isinstance(leaf, Tracer) or (is_probed and isinstance(leaf, jax.Array))
        return new_alias(call, leaf) if may_have_adjoint and can_alias(call, leaf) else leaf

    return jax.tree.map(own, weights)


@contextlib.contextmanager
def running_whole_model(
    call: Call, own: dict[str, Any], weights: dict[str, Any], other_variables: dict[str, Any], *, are_aliases: bool
) -> Iterator[None]:
    """The arguments are those of an `Opening`."""
    others = {f"variables/{path}" if path in weights else path: array for path, array in other_variables.items()}
    with call.scope():
        request(call, "weights", Opening(own, floats(weights), floats(others), None, are_aliases), phase="opening")
        yield
        request(call, "weights", own)


def is_gated_by_a_method(array: Any) -> bool:
    return any(id(array) in identities for identities in session.sessions()[-1].state(_GatedByMethods))


def _without_donated(arrays: dict[str, Any]) -> dict[str, Any]:
    """A training loop may have donated a model's arrays, and pass their successors as arguments."""
    return {path: each for path, each in arrays.items() if not _is_deleted(each)}


def _is_deleted(array: Any) -> bool:
    return isinstance(array, jax.Array) and not isinstance(array, Tracer) and array.is_deleted()


def with_weights(front_end: FrontEnd, module: Any, name: str, run: Callable[[], Any]) -> Any:
    """Runs a method that is no site, and lists the weights that it uses under `name`."""
    call = whole_model_call(name, type(module))
    if call is None:
        return run()
    weights = _without_donated(front_end.possible_weights(module))
    others = _without_donated(front_end.other_variables(module))
    arrays = [*weights.values(), *others.values()]
    if all(map(is_gated_by_a_method, arrays)):  # It is a helper of that one.
        return run()
    running = session.sessions()[-1].state(_GatedByMethods)
    running.append(set(map(id, arrays)))
    try:
        with running_whole_model(call, {}, weights, others, are_aliases=False):
            return run()
    finally:
        running.pop()


def giving_weights(front_end: FrontEnd, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    """A method or a property's getter that runs `with_weights` if a gradient may pass through it."""

    @functools.wraps(method)
    def wrapper(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(method, module, *args, **kwargs)
        owner = front_end.name_outside_calls(module) if wants_weight_adjoints() else None
        return run() if owner is None else with_weights(front_end, module, f"{owner}.{name}", run)

    return wrapper


def property_giving_weights(
    front_end: FrontEnd, name: str, attribute: Any
) -> property | functools.cached_property[Any] | None:
    """A copy of a property with such a getter. `None` for any other attribute."""
    if type(attribute) is property and attribute.fget:
        return attribute.getter(giving_weights(front_end, name, attribute.fget))
    if type(attribute) is not functools.cached_property:
        return None
    cached = functools.cached_property(giving_weights(front_end, name, attribute.func))
    cached.attrname = attribute.attrname
    return cached
