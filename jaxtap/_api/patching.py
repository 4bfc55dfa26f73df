"""`patch`: edits to a function's values and gradients, from outside."""

import contextlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

from jaxtap._api.invocation import Invocation
from jaxtap._api.pipeline import survey_call
from jaxtap._api.running import Job, Marked, run
from jaxtap._api.wrapping import wraps
from jaxtap._jaxpr.interpreter import Value
from jaxtap._lowering.extras import asked_by, check_names
from jaxtap._lowering.loop_steps import StepOptions, Steps
from jaxtap._lowering.options import Options
from jaxtap._lowering.patch.backward_rules import BackwardRule
from jaxtap._lowering.patch.early import holding_constant, trace_edited
from jaxtap._lowering.patch.edits import EDIT_NAMES
from jaxtap._lowering.patch.patcher import Patcher
from jaxtap._lowering.patch.places import places_in_program
from jaxtap._lowering.patch.plan import EditQuery, Entry, make_edit_plan
from jaxtap._lowering.patch.supplying import Edits
from jaxtap._sites.selection import Matcher, Selection, Where
from jaxtap._trees import is_array, is_number

P = ParamSpec("P")
R = TypeVar("R")


class _Patch(Job):
    def __init__(self, query: EditQuery, edits: Sequence[Any]) -> None:
        self.query, self.options, self.needs = query, edits, query.needs
        self.asked = tuple(name for entry in query.entries for name in entry.asked)
        self.leaves_dead_code = any(entry.reads for entry in query.entries)  # What an edit could read, and does not.

    def mark(self, invocation: Invocation) -> Marked:
        marked = self._mark(invocation)
        # NumPy computes with its own arrays out of JAX's sight, so such a weight is traced, as `jit` would trace it.
        unfollowed = self.query.unfollowed_weights(marked.survey)
        untraced = set(range(len(invocation.leaves))).difference(invocation.traced)
        if weights := [index for index in untraced if _numpy_type(invocation.leaves[index]) in unfollowed]:
            invocation.also_trace(weights)
            return self._mark(invocation)
        return marked

    def _mark(self, invocation: Invocation) -> Marked:
        try:
            return super().mark(invocation)
        except Exception as error:
            if not self.needs.variables:
                raise
            # A `backward` rule may be there because JAX cannot differentiate its site. Without tangents it need not.
            with contextlib.suppress(Exception):
                return Marked(*survey_call(invocation, self.needs, layer=holding_constant), is_outline=True)
            raise error

    def key(self, marked: Marked) -> Hashable:
        return self.query.key(marked.survey)

    def evaluate(
        self, marked: Marked, invocation: Invocation, options: Options, arrays: Sequence[Value]
    ) -> tuple[Any, ...]:
        program, survey = marked.program, marked.survey
        edits = Edits(make_edit_plan(survey, self.query), options, self.args(invocation, arrays))
        nodes = {node: node for node in edits.plan.nodes}
        if edits.plan.early or marked.is_outline:
            program, survey, nodes = trace_edited(edits, lambda layer: survey_call(invocation, self.needs, layer=layer))
        patcher = Patcher(edits, places_in_program(edits.plan, survey, nodes))
        outputs, packed, _ = patcher(program, arrays, edits.args)
        return outputs, packed


def _numpy_type(leaf: Any) -> Hashable:
    return (leaf.shape, jax.dtypes.canonicalize_dtype(leaf.dtype)) if isinstance(leaf, np.ndarray) else None


def _checked(keyword: str, edits: Mapping[Any, Any] | None) -> list[tuple[Entry, Any]]:
    if edits is not None and not isinstance(edits, Mapping):
        raise TypeError(f"`{keyword}` must map patterns to edits, as in {{'blocks/0': edit}}, and is {edits!r}.")
    values = 2 if keyword == "backward" else 1  # How many positional arguments an edit gets.
    entries = []
    for pattern, edit in (edits or {}).items():
        matcher = Matcher(pattern)
        if edit is None or (keyword == "backward" and not callable(edit)):
            wanted = "rule(call, adjoint)" if keyword == "backward" else "a function or a replacement value"
            raise TypeError(f"`{keyword}` must map {matcher} to {wanted}, not to {type(edit).__name__}.")
        if not callable(edit) and not all(is_array(leaf) or is_number(leaf) for leaf in jax.tree.leaves(edit)):
            raise TypeError(f"`{keyword}` maps {matcher} to {edit!r}. A replacement must be made of arrays.")
        check_names(edit, f"The `{keyword}` edit for {matcher}", values, EDIT_NAMES)
        entries.append((Entry(keyword, matcher, callable(edit), asked_by([edit], values, EDIT_NAMES)), edit))
    return entries


def patch(
    fn: Callable[P, R],
    *,
    intermediates: Mapping[Any, Any] | None = None,
    inputs: Mapping[Any, Any] | None = None,
    carries: Mapping[Any, Any] | None = None,
    weights: Mapping[Any, Any] | None = None,
    adjoints: Mapping[Any, Any] | None = None,
    backward: Mapping[Any, BackwardRule] | None = None,
    read: Where = None,
    steps: Steps = None,
) -> Callable[P, R]:
    """Edits the values, the weights or the gradients inside a function, also under a derivative that it takes itself.

    Each keyword maps patterns, or any other entries of `where`, to edits. An edit is a function of the value, or a
    replacement that broadcasts to the shape that `Taps` would hold. A function may ask for `site`, `attribute`, `step`,
    `args`, its site's `inputs` and the `taps` of `read`, by having parameters of those names. Edits of one site apply
    in dict order.

    Args:
        fn: Any JAX function, or an NNX or Equinox module.
        intermediates: Edits of what modules, scopes, tags, ops and calls return. Gradients flow through them.
        inputs: Edits of what modules, scopes, ops and calls take.
        carries: Edits of a loop's carry after each step.
        weights: Edits of the dict of a module's own trainable arrays, for that call. The stored weights stay, and get
            their gradient through the edit.
        adjoints: Edits of the adjoint of an intermediate or a carry. They change only the backward pass.
        backward: Rules that replace the derivative of a module, scope, op or call. `rule(call, adjoint)` returns
            `(input_adjoints, weight_adjoints)`. `call` has `inputs`, `weights`, `output` and `pullback(adjoint)`,
            which gives the default pair.
        read: Entries of `where`. An edit that asks for `taps` gets the edited values of those that have run.
        steps: Indices or a slice, to edit only those steps of each site's innermost loop, or a dict from patterns of
            loops to such. A replacement then has a row for each.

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
    given = {"inputs": inputs, "weights": weights, "intermediates": intermediates, "carries": carries}
    given |= {"adjoints": adjoints, "backward": backward}
    checked = [pair for keyword, edits in given.items() for pair in _checked(keyword, edits)]
    for entry, _ in checked:
        if "taps" in entry.asked and read is None:
            raise ValueError(
                f"The `{entry.keyword}` edit for {entry.matcher} asks for `taps`. Name its sites in `read`."
            )
    selection = None if read is None else Selection(read)
    query = EditQuery(tuple(entry for entry, _ in checked), selection, StepOptions.checked(steps))
    job = _Patch(query, [edit for _, edit in checked])

    @decorate
    def patched(*args: Any, **kwargs: Any) -> Any:
        return run(job, Invocation(fn, args, kwargs))[0]

    return patched
