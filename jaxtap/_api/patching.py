"""`patch`: edits to a function's values and gradients, from outside."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import jax

from jaxtap._api.invocation import Invocation
from jaxtap._api.running import Job, Marked, run
from jaxtap._api.wrapping import wraps
from jaxtap._lowering.base import Lowering
from jaxtap._lowering.extras import asked_by, check_names
from jaxtap._lowering.options import Options
from jaxtap._lowering.patch.backward_rules import BackwardRule
from jaxtap._lowering.patch.patcher import Patcher, find_targets
from jaxtap._marking.session import Needs
from jaxtap._sites.selection import Matcher, needs_of
from jaxtap._trees import is_array, is_number

P = ParamSpec("P")
R = TypeVar("R")


class _Patch(Job):
    def __init__(self, entries: Sequence[tuple[str, Matcher, Any]], needs: Needs) -> None:
        self.entries = [(keyword, matcher) for keyword, matcher, _ in entries]
        self.options = [edit for _, _, edit in entries]
        self.asked_by_each = tuple(asked_by([edit], _values_for(keyword)) for keyword, _, edit in entries)
        self.asked = tuple(name for names in self.asked_by_each for name in names)
        self.needs = needs | needs_of(matcher for _, matcher in self.entries)

    def key(self, marked: Marked) -> Hashable:
        return find_targets(marked.survey, self.entries), tuple(map(callable, self.options)), self.asked_by_each

    def lower(self, marked: Marked, options: Options) -> Lowering:
        return Patcher(marked.survey, find_targets(marked.survey, self.entries), self.asked_by_each, options)


def _values_for(keyword: str) -> int:
    """How many positional arguments an edit gets."""
    return 2 if keyword == "backward" else 1


def _checked(keyword: str, edits: Mapping[Any, Any] | None) -> list[tuple[str, Matcher, Any]]:
    if edits is not None and not isinstance(edits, Mapping):
        raise TypeError(f"`{keyword}` must map patterns to edits, as in {{'blocks/0': edit}}, and is {edits!r}.")
    entries = [(keyword, Matcher(entry), edit) for entry, edit in (edits or {}).items()]
    for _, matcher, edit in entries:
        if edit is None or (keyword == "backward" and not callable(edit)):
            wanted = "rule(call, adjoint)" if keyword == "backward" else "a function or a replacement value"
            raise TypeError(f"`{keyword}` must map {matcher} to {wanted}, not to {type(edit).__name__}.")
        if not callable(edit) and not all(is_array(leaf) or is_number(leaf) for leaf in jax.tree.leaves(edit)):
            raise TypeError(f"`{keyword}` maps {matcher} to {edit!r}. A replacement must be made of arrays.")
        check_names(edit, f"The `{keyword}` edit for {matcher}", _values_for(keyword))
    return entries


def patch(
    fn: Callable[P, R],
    *,
    intermediates: Mapping[Any, Any] | None = None,
    inputs: Mapping[Any, Any] | None = None,
    carries: Mapping[Any, Any] | None = None,
    adjoints: Mapping[Any, Any] | None = None,
    backward: Mapping[Any, BackwardRule] | None = None,
) -> Callable[P, R]:
    """Edits the values or the gradients inside a function.

    Each keyword maps patterns, or any other entries of `where`, to edits. An edit is a function of the value, or a
    replacement that broadcasts to the shape that `Taps` would hold. A function may ask for `site`, `attribute`, `step`
    and `args` by having parameters of those names. Edits of one site apply in dict order.

    Args:
        fn: Any JAX function, or an NNX or Equinox module.
        intermediates: Edits of what modules, scopes, tags, ops and calls return. Gradients flow through them.
        inputs: Edits of what modules, scopes, ops and calls take.
        carries: Edits of a loop's carry after each step.
        adjoints: Edits of the adjoint of an intermediate or a carry. They change only the backward pass.
        backward: Rules that replace the derivative of a module, scope, op or call. `rule(call, adjoint)` returns
            `(input_adjoints, weight_adjoints)`. `call` has `inputs`, `weights`, `output` and `pullback(adjoint)`,
            which gives the default pair.

    Returns:
        A function with the same arguments as `fn`, that returns its result with the edits applied.

    Raises:
        NoMatchError: At the call, if a pattern matches no site.
        ValueError: At the call, if an edit changes a shape or dtype, or cannot take effect. It names the site.

    Example:
        >>> import jaxtap
        >>> def net(x):
        ...     return jaxtap.tap(2 * x, "hidden") + 1
        >>> float(jaxtap.patch(net, intermediates={"hidden": lambda h: -h})(3.0))
        -5.0
    """
    decorate = wraps(fn, "patch")
    given = {"inputs": inputs, "intermediates": intermediates, "carries": carries, "adjoints": adjoints}
    entries = [
        entry for keyword, edits in (given | {"backward": backward}).items() for entry in _checked(keyword, edits)
    ]
    job = _Patch(entries, Needs(inputs=bool(inputs or backward), variables=bool(backward), edits=True))

    @decorate
    def patched(*args: Any, **kwargs: Any) -> Any:
        return run(job, Invocation(fn, args, kwargs))[0]

    return patched
