"""`transform` and `sites`: the values of a function as it is."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ParamSpec, TypeVar, overload

from jaxtap._api.invocation import Invocation
from jaxtap._api.pipeline import survey_call
from jaxtap._api.running import Job, Marked, run
from jaxtap._api.wrapping import wraps
from jaxtap._lowering.base import Lowering
from jaxtap._lowering.capture.outputs import Capturer
from jaxtap._lowering.loop_steps import MaxSteps, Steps
from jaxtap._lowering.options import Options
from jaxtap._lowering.plan import make_plan
from jaxtap._lowering.query import DEFAULT_MAX_BYTES, Query
from jaxtap._lowering.values import Reduce
from jaxtap._sites.parents import find_parents, may_differ_without_aliases
from jaxtap._sites.selection import Selection, Where, describe
from jaxtap._taps.site_list import SiteList
from jaxtap._taps.taps import Taps

P = ParamSpec("P")
R = TypeVar("R")


@overload
def transform(
    fn: Callable[P, R],
    *,
    where: Where = None,
    capture: str | Sequence[str] | None = None,
    reduce: Reduce = None,
    max_steps: MaxSteps = None,
    max_bytes: float | None = DEFAULT_MAX_BYTES,
    steps: Steps = None,
) -> Callable[P, tuple[R, Taps]]: ...
@overload
def transform(
    *,
    where: Where = None,
    capture: str | Sequence[str] | None = None,
    reduce: Reduce = None,
    max_steps: MaxSteps = None,
    max_bytes: float | None = DEFAULT_MAX_BYTES,
    steps: Steps = None,
) -> Callable[[Callable[P, R]], Callable[P, tuple[R, Taps]]]: ...
def transform(
    fn: Any = None,
    *,
    where: Where = None,
    capture: str | Sequence[str] | None = None,
    reduce: Reduce = None,
    max_steps: MaxSteps = None,
    max_bytes: float | None = DEFAULT_MAX_BYTES,
    steps: Steps = None,
) -> Any:
    """Makes a function also return the values inside it. Works as a decorator too, with or without options.

    If `fn` differentiates something itself, as a training step does, the adjoints of that are captured as well.

    Args:
        fn: Any JAX function, or an NNX or Equinox module.
        where: Which sites: a pattern, a compiled regular expression, a module class, a `Site`, a predicate on
            `Site`, or an iterable of these. By default, every site but ops and calls.
        capture: Which attributes of `Taps` to fill. By default, all but `tangents` and those about inputs and weights.
        reduce: A function of one array, or a dict of such. It runs at the site, for each loop step and `vmap`
            example, so the whole value is never stored. It may ask for `site`, `attribute`, `step` and `args` by
            having parameters of those names. One that asks for `adjoint` runs only in the backward pass, on a value
            and its adjoint, and its result stands under the adjoint's attribute.
        max_steps: How many rows to keep of each `while` loop. Without it, their sites are skipped. A dict
            from patterns of loops to numbers gives each its own.
        max_bytes: The largest capture to allow, per device, or `None` for any.
        steps: Indices or a slice. Only those rows of each site's innermost loop are kept, in that order. A dict
            from patterns of loops to such cuts those loops instead, and no others.

    Returns:
        A function that takes what `fn` takes, and returns its result and a `Taps`.

    Raises:
        NoMatchError: At the call, if an entry of `where` matches no site.
        ValueError: At the call, if an entry yields nothing, a reducer fails, or the capture is too large.

    Example:
        >>> import jax, jax.numpy as jnp, jaxtap
        >>> def net(x):
        ...     with jax.named_scope("hidden"):
        ...         h = 2 * x
        ...     return h.sum()
        >>> y, taps = jaxtap.transform(net)(jnp.ones(2))
        >>> taps.intermediates["hidden"].tolist()
        [2.0, 2.0]
    """
    query = Query.checked(where, capture, reduce, max_steps, max_bytes, steps)
    return functools.partial(_transform, query=query) if fn is None else _transform(fn, query)


class Capture(Job):
    def __init__(self, query: Query) -> None:
        self.query, self.needs = query, query.needs
        self.options, self.asked = (query.reduce,), query.asked
        self.leaves_dead_code = query.asks_for_adjoint  # The backward pass gets the values of all sites.

    def key(self, marked: Marked) -> Hashable:
        return self.query.key(marked.survey)

    def lower(self, marked: Marked, options: Options) -> Lowering:
        return Capturer(make_plan(marked.survey, self.query, marked.probing), options)


def _transform(fn: Callable[..., Any], query: Query) -> Callable[..., tuple[Any, Taps]]:
    job = Capture(query)

    @wraps(fn, "transform")
    def tapped(*args: Any, **kwargs: Any) -> tuple[Any, Taps]:
        return run(job, Invocation(fn, args, kwargs))

    return tapped


def sites(fn: Callable[P, Any], *, where: Where = None) -> Callable[P, SiteList]:
    """Lists the sites of a function. It only traces, so arguments may be `jax.ShapeDtypeStruct`s.

    Args:
        fn: Any JAX function, or an NNX or Equinox module.
        where: Which sites, as for `transform`. Ops and calls are listed only if a pattern asks: `"@*"`, `"*()"`.

    Returns:
        A function that takes what `fn` takes, and returns a list of `Site` that prints as a table. The list also has
        `parents`, which says which sites feed each, and `graph()`, which draws that.

    Raises:
        NoMatchError: At the call, if an entry of `where` matches no site.

    Example:
        >>> import jax.numpy as jnp, jaxtap
        >>> [site] = jaxtap.sites(lambda x: jaxtap.tap(x + 1, "next"))(jnp.ones(3))
        >>> site.path, site.kind, site.shape
        ('next', 'tag', (3,))
    """
    selection = Selection(where)

    @wraps(fn, "sites")
    def list_sites(*args: Any, **kwargs: Any) -> SiteList:
        _, survey = survey_call(Invocation(fn, args, kwargs), selection.needs._replace(parents=True))
        nodes = selection.select(survey)[0]
        listed = nodes
        if may_differ_without_aliases(survey):
            listed = selection.select(survey_call(Invocation(fn, args, kwargs), selection.needs)[1])[0]
        return SiteList(map(describe, listed), functools.partial(find_parents, survey, nodes, listed))

    return list_sites
