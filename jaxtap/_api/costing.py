"""`costs`: the FLOPs and the bytes of each site."""

from collections.abc import Callable
from typing import Any, ParamSpec

from jaxtap._api.headroom import with_headroom
from jaxtap._api.invocation import Invocation
from jaxtap._api.pipeline import survey_call
from jaxtap._api.wrapping import wraps
from jaxtap._costs.counting import count_costs
from jaxtap._costs.places import needs_adjoints
from jaxtap._lowering.loop_steps import LoopSteps, MaxSteps, StepOptions
from jaxtap._marking.session import Needs
from jaxtap._sites.selection import Selection, Where
from jaxtap._taps.costs import Costs

P = ParamSpec("P")


def costs(fn: Callable[P, Any], *, where: Where = None, max_steps: MaxSteps = None) -> Callable[P, Costs]:
    """Counts the FLOPs and the bytes of each site. It only traces, so arguments may be `jax.ShapeDtypeStruct`s.

    Args:
        fn: Any JAX function, or an NNX or Equinox module. Give a gradient or a training step for the backward pass.
        where: Which sites, as for `transform`.
        max_steps: How many steps to count for each `while` loop, or a mapping from patterns of loops to that. Without
            it, one step is counted and the loop is in `skipped`.

    Returns:
        A function that takes what `fn` takes, and returns a read-only mapping from path to `Cost`, with `total` and
        `skipped`. That prints as a tree, and `plot` draws it.

    Raises:
        NoMatchError: At the call, if an entry of `where` or of `max_steps` matches nothing.
        ValueError: At the call, if a size is symbolic.

    Example:
        >>> import jax, jax.numpy as jnp, jaxtap
        >>> layer = jax.named_scope("layer")(lambda w, x: jnp.tanh(x @ w))
        >>> jaxtap.costs(layer)(jnp.ones((3, 5)), jnp.ones((2, 3)))["layer"].flops
        60
    """
    selection, options = Selection(where), StepOptions.checked(max_steps=max_steps)
    needs = Needs(weights=True) | selection.needs | options.needs

    @wraps(fn, "costs")
    @with_headroom
    def count(*args: Any, **kwargs: Any) -> Costs:
        _, survey = survey_call(Invocation(fn, args, kwargs), needs._replace(adjoints=False))
        if needs_adjoints(survey):
            _, survey = survey_call(Invocation(fn, args, kwargs), needs)
        return count_costs(survey, selection.select(survey)[0], LoopSteps(options, survey))

    return count
