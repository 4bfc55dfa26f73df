"""`tap` and `instrument`: what a user can add to a function to show jaxtap more. Without jaxtap they do nothing."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax

from jaxtap._api.invocation import Invocation
from jaxtap._api.pipeline import mark_all, trace, wraps
from jaxtap._frontends.observe import mark_value, new_call
from jaxtap._sites.labels import Label
from jaxtap._sites.session import listening

P = ParamSpec("P")
R = TypeVar("R")


def tap(value: R, name: str) -> R:
    """Names a value as a site, under the enclosing modules and scopes.

    It adds nothing to a program that runs without jaxtap.

    Args:
        value: Any pytree.
        name: The last component of the site's path.

    Returns:
        `value`. Use the result in its place: the adjoint is that of the result, and edits apply to it.

    Raises:
        TypeError: If `name` is not a string, or is empty.

    Example:
        >>> import jaxtap
        >>> grad, taps = jaxtap.grad_with_taps(lambda x: jaxtap.tap(3 * x, "tripled") ** 2)(1.0)
        >>> float(taps.intermediates["tripled"]), float(taps.adjoints["tripled"])
        (3.0, 6.0)
    """
    if not isinstance(name, str) or not name:
        raise TypeError(f"jaxtap.tap(value, name) needs a name that is a non-empty string, and got {name!r}.")
    sessions = listening()
    if not sessions:
        return value
    call = new_call("tag", name)
    with jax.named_scope(Label(name, call, "silent")):
        return mark_value(call, "intermediates", value, sessions[-1].needs)


def instrument(fn: Callable[P, R]) -> Callable[P, R]:
    """Lets jaxtap see the plain scopes, loops and ops of `fn` before your own `jax.grad` or `jax.vmap` does.

    Modules and `tap` need it only within a `cond` that the `vmap` batches. Outside jaxtap, it just calls `fn`.

    Args:
        fn: The function that is about to be transformed.

    Returns:
        A function with the same arguments and result.

    Example:
        >>> import jax, jaxtap
        >>> def loss(x):
        ...     return jax.named_scope("double")(lambda x: 2 * x)(x) ** 2
        >>> grad, taps = jaxtap.transform(jax.grad(jaxtap.instrument(loss)))(1.0)
        >>> float(taps.adjoints["double"])
        4.0
    """

    @wraps(fn, "instrument")
    def instrumented(*args: Any, **kwargs: Any) -> Any:
        sessions = listening()
        if not sessions:
            return fn(*args, **kwargs)
        invocation = Invocation(fn, args, kwargs)
        program = mark_all(trace(invocation), sessions[-1], tracks_lanes=True, wraps_rules=True)
        return invocation.result(program.staged(*invocation.arrays), program.packed)

    return instrumented
