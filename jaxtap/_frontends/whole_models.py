"""The weights that Haiku's transformed function, or a function that Linen applies, uses outside every module's call.

    def forward(tokens):
        embed = hk.Embed(5, 3)
        return embed(tokens) @ embed.embeddings.T, hk.get_parameter("log_std", ...)

Such a function gets a call that has weights and nothing else, and is a site only if it has any. Its result is out of
reach, and may hold a weight. So it runs on aliases of the weights, and their gate outlasts the call.

A Keras model's own methods, such as `encode`, get such a call too. They read its variables, and so have no aliases.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
from jax.core import Tracer

from jaxtap._frontends.observe import floats
from jaxtap._frontends.values import can_alias, new_alias, request
from jaxtap._marking import session
from jaxtap._marking.labels import Call
from jaxtap._marking.weights import Opening


def whole_model_call(name: str, module_type: type | None = None) -> Call | None:
    """`None` if no weights are wanted, or if a module around this call has them."""
    sessions = session.listening()
    if not sessions or not sessions[-1].needs.weights or sessions[-1].running:
        return None
    session.begin_marking()
    return Call("module", name, module_type=module_type, is_beside=True, is_whole_model=True)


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
