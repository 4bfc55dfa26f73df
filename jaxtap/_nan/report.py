"""`find_nan`: where the NaN in a function's result began."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.extend.core import Literal

from jaxtap._api.headroom import with_headroom
from jaxtap._api.invocation import Invocation
from jaxtap._api.pipeline import survey_call
from jaxtap._api.wrapping import wraps
from jaxtap._frontends.values import is_stateful
from jaxtap._jax import compat
from jaxtap._jaxpr.constructs import construct_of
from jaxtap._jaxpr.dispatch import Executable
from jaxtap._jaxpr.interpreter import Frame, Staged, stage
from jaxtap._marking import session
from jaxtap._nan.descriptions import Descriptions
from jaxtap._nan.flow import holds, is_finite, is_not_finite, is_ref
from jaxtap._nan.nan_outputs import with_nan_outputs
from jaxtap._nan.search import Onset, Search, Silent, Step, first_label
from jaxtap._sites.selection import Selection, Where
from jaxtap._sites.survey import Survey
from jaxtap._trees import is_array

P = ParamSpec("P")

_TRANSFORMED = (
    "jaxtap.find_nan needs real values, so it cannot run under jit, grad, vmap or another transformation. "
    "Put it outermost: find_nan(jax.jit(fn)), not jax.jit(find_nan(fn))."
)
_WHERE_HINT = (
    "A where or select hides it in the forward pass, but a zero gradient times NaN is still NaN: "
    "mask that operation's input as well."
)
_COMPILED_ONLY = (
    "The result is not finite, but it is when its operations run one at a time. It depends on the rounding of "
    "fused operations, or on a callback that answers differently at each call."
)


@dataclasses.dataclass(frozen=True)
class NanReport:
    """Where a NaN or an infinity began. It prints as a few sentences.

    Attributes:
        direction: `"backward"` if it was computed for a gradient, otherwise `"forward"`.
        path: The innermost module or scope around it. Empty if there is none.
        step: The index in each enclosing loop, outermost first. In a scan it is the row of `xs`.
        operation: The function or primitive that made it, or whose derivative did. `"argument"` or `"constant"` if
            the function was given it, and `"unknown"` if it appears only in the compiled program.
        source: The file, line and function of that operation. Empty if there is none.
        argument: The argument and leaf that held it, such as `"params['w']"`, or `None`.
        infinity: If it was computed from an infinity, the same report on where that began.
        index: That of its first element in the result of the operation, after one axis for each `vmap` that batches
            it. For an argument or a constant, the index in that array.
    """

    direction: str
    path: str
    step: tuple[int, ...]
    operation: str
    source: str
    argument: str | None = None
    infinity: NanReport | None = None
    index: tuple[int, ...] = ()
    _text: str = dataclasses.field(default="", repr=False, compare=False)

    def __str__(self) -> str:
        return self._text


def find_nan(fn: Callable[P, Any], *, inf: bool = False, where: Where = None) -> Callable[P, NanReport | None]:
    """Finds where the NaN in a function's result began, in the forward or the backward pass.

    A NaN that is masked and never reaches the result is not blamed. Of several that do, the earliest is. New values
    of NNX variables count as results, but are not applied: all arguments stay as they were, donated ones too.

    Args:
        fn: Any JAX function, or an NNX or Equinox module. It may be `jax.grad(loss)` or a whole training step.
        inf: Whether an infinity counts as well, as an overflow in half precision gives.
        where: Sites, as for `transform`, whose values, adjoints and weight adjoints count as results too. That finds a
            NaN which the function swallows, as `optax.apply_if_finite` does.

    Returns:
        A function with the same arguments as `fn`. It returns `None` if the result holds no NaN, and otherwise a
        `NanReport`.

    Raises:
        NoMatchError: At the call, if an entry of `where` matches no site.
        TypeError: At the call, under `jax.jit` or another transformation.

    Example:
        >>> import jax, jax.numpy as jnp, jaxtap
        >>> def length(x):
        ...     with jax.named_scope("root"):
        ...         return jnp.sqrt(jnp.sum(x * x))
        >>> jaxtap.find_nan(length)(jnp.zeros(3)) is None
        True
        >>> report = jaxtap.find_nan(jax.grad(length))(jnp.zeros(3))
        >>> report.direction, report.path, report.infinity.operation
        ('backward', 'root', 'sqrt')
    """
    decorate, selection = wraps(fn, "find_nan"), None if where is None else Selection(where)

    @decorate
    def finder(*args: Any, **kwargs: Any) -> NanReport | None:
        invocation = Invocation(fn, args, kwargs)
        if compat.staging_trace() is not None or any(map(_is_tracer, invocation.leaves)):
            raise TypeError(_TRANSFORMED)
        with jax.debug_nans(False), jax.debug_infs(False):
            return _find(invocation, selection, inf=inf)

    return finder


def _is_tracer(value: Any) -> bool:
    return isinstance(value, Tracer)


@with_headroom
def _find(invocation: Invocation, selection: Selection | None, *, inf: bool) -> NanReport | None:
    test = is_not_finite if inf else np.isnan
    # As inputs they can be told from constants. An infinite Python number may be an option that `fn` tests.
    suspects = [
        i
        for i, leaf in enumerate(invocation.leaves)
        if (not is_finite(leaf) if is_array(leaf) else holds(np.isnan, leaf))
    ]
    invocation.also_trace(suspects)
    needs = session.Needs(weights=True) | selection.needs if selection else session.Needs()
    staged, survey = survey_call(invocation, needs | session.Needs(batch_dims_first=True))
    if selection is not None:
        staged = with_nan_outputs(staged, survey, selection.select(survey)[0], inf=inf)
    if any(map(_is_tracer, staged.consts)):
        raise TypeError(_TRANSFORMED)
    inputs = [*staged.consts, *invocation.arrays]
    if not any(holds(test, result) for result in _results(staged, inputs)):
        packed = staged.avals[1]
        untraced = [leaf for leaf in packed.static_leaves if holds(test, leaf)]
        return _given_report(_subject(holds(np.isnan, untraced[0])), Onset("constant")) if untraced else None

    names = dict(_leaf_names(invocation))
    given = [Onset("constant")] * len(staged.consts)
    given += [Onset("argument", argument=names.get(id(array))) for array in invocation.arrays]
    search, required = Search(), set[Step]()
    while True:
        results = search.run(staged.jaxpr, _with_own_refs(inputs), given, required)
        label = first_label(results, test)
        if label is None:
            return NanReport("forward", "", (), "unknown", "", _text=_COMPILED_ONLY)
        nan = search.onsets[label]
        infinity = None if nan.infinity is None else search.onsets[nan.infinity]
        if (step := nan.unexamined or (infinity and infinity.unexamined)) is None:
            return _report(_subject(label == first_label(results)), nan, search, survey.of(staged.jaxpr))
        required.add(step)


def _subject(is_nan: bool) -> str:
    return "The NaN" if is_nan else "The infinity"


def _with_own_refs(inputs: Sequence[Any]) -> list[Any]:
    return [jax.new_ref(value[...]) if is_ref(value) else value for value in inputs]


def _results(staged: Staged, inputs: Sequence[Any]) -> list[Any]:
    """Runs the program as the function itself would run, but on copies of whatever it would donate or write to."""
    avals = [var.aval for var in staged.jaxpr.invars]
    plain = stage(lambda *values: Silent().run(staged.jaxpr, values, Frame()), avals, staged.jaxpr)
    donated = {
        atom
        for eqn in plain.jaxpr.eqns
        for atom, is_donated in zip(eqn.invars, construct_of(eqn).donated, strict=False)
        if is_donated and not isinstance(atom, Literal)
    }
    own = _with_own_refs(inputs)
    pairs = zip(plain.jaxpr.invars[len(plain.consts) :], own, strict=True)
    values = [jnp.copy(value) if var in donated and isinstance(value, jax.Array) else value for var, value in pairs]
    results = Executable(plain)(plain.consts, values)
    return [*results, *(ref[...] for ref in own if is_ref(ref))]


def _leaf_names(invocation: Invocation) -> Iterator[tuple[int, str]]:
    """The identity of each leaf of the arguments, and the expression that reaches it."""
    fn, *args = invocation.parts[: len(invocation.parts) - len(invocation.keywords)]
    try:
        parameters = inspect.signature(fn).parameters.values()
    except (TypeError, ValueError):
        parameters = ()
    named = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)][: len(args)]
    names = ["self", *named, *(f"args[{index}]" for index in range(len(named), len(args))), *invocation.keywords]
    for name, part in reversed(list(zip(names, invocation.parts, strict=True))):
        for keys, leaf in jax.tree.leaves_with_path(part, is_stateful):
            prefix = name + jax.tree_util.keystr(keys)
            for suffix, array in invocation.objects.named_arrays(leaf):
                yield id(array), prefix + suffix


def _given_report(subject: str, onset: Onset) -> NanReport:
    where = f"the argument {onset.argument}" if onset.argument else "an argument"
    where = where if onset.kind == "argument" else "a constant that the function closes over or spells out"
    text = f"{subject} was already in {where}{_at_index(onset)}."
    return NanReport("forward", "", (), onset.kind, "", onset.argument, index=onset.index, _text=text)


def _at_index(onset: Onset) -> str:
    return f", at index {list(onset.index)}" if onset.index else ""


def _onset_report(subject: str, onset: Onset, descriptions: Descriptions, survey: Survey) -> NanReport:
    if not onset.position:
        return _given_report(subject, onset)
    position, step = onset.position, onset.step
    direction = "backward" if descriptions.is_backward(position) else "forward"
    path, source = survey.path_at(descriptions.eqn_context(position)), descriptions.source(position)
    operation, is_derivative = descriptions.operation(position)
    where = [f"{subject} began in the {direction} pass"]
    if path:
        where.append(f"in {path!r}")
    if step:
        where.append(f"at loop step {', '.join(map(str, step))}")
    maker = f"the derivative of {operation}" if is_derivative else operation
    how = [f"It is a constant in {maker}" if onset.kind == "constant" else f"It was made by {maker}"]
    if source:
        how.append(f"at {source}")
    text = f"{', '.join(where)}{_at_index(onset)}. {', '.join(how)}."
    return NanReport(direction, path, step, operation, source, index=onset.index, _text=text)


def _is_hidden(nan: Onset, search: Search, descriptions: Descriptions) -> bool:
    """Whether the last that the forward pass did with a NaN was to discard it."""
    # A recomputation stops short of the `select`, so follow the NaN that the first computation made.
    label = next(
        label
        for label, onset in enumerate(search.onsets)
        if (onset.kind, onset.step, onset.index) == (nan.kind, nan.step, nan.index)
        and descriptions.is_same_computation(onset.position, nan.position)
    )
    trail = search.trails.get(label, {})
    discards = [is_discarded for position, is_discarded in trail.items() if descriptions.is_primal(position)]
    return bool(discards) and discards[-1]


def _report(subject: str, nan: Onset, search: Search, survey: Survey) -> NanReport:
    descriptions = Descriptions(survey.jaxpr)
    infinity = None if nan.infinity is None else search.onsets[nan.infinity]
    report = _onset_report(subject, nan, descriptions, survey)
    cause = infinity and _onset_report("It came from an infinity that", infinity, descriptions, survey)
    lines = [str(report), str(cause)] if cause else [str(report)]
    may_be_hidden = nan.kind == "computed" and descriptions.differentiates and report.direction == "forward"
    if may_be_hidden and _is_hidden(nan, search, descriptions):
        lines.append(_WHERE_HINT)
    return dataclasses.replace(report, infinity=cause, _text="\n".join(lines))
